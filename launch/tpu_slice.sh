#!/usr/bin/env bash
# Creates a spot TPU slice, trains on all its hosts, recreates it after a preemption, and deletes
# it at the end. Run it on a machine that has gcloud and stays on.
#
#   launch/tpu_slice.sh [--dry-run] --name=NAME --zone=ZONE --accelerator-type=v5litepod-16 \
#     --config=configs/bnn_densenet.py --workdir=gs://BUCKET/RUN [TRAINER FLAGS]
#
#   --project=ID            default: gcloud's
#   --runtime-version=NAME  default: the image for the accelerator type
#   --max-relaunches=N      default: 20
#   --gcloud=FLAG           passed to `queued-resources create`; may be repeated

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

POLL_SECONDS=60 MAX_RECONNECTIONS=5
# The exit status of once.sh when its command fails. Any other failure is a connection error.
COMMAND_FAILED=3
name="" zone="" project="" accelerator="" runtime="" create_flags=(--spot)
slice_created=false

parse_option() {
  case $1 in
    --name=*) name=${1#*=} ;;
    --zone=*) zone=${1#*=} ;;
    --project=*) project=${1#*=} ;;
    --accelerator-type=*) accelerator=${1#*=} ;;
    --runtime-version=*) runtime=${1#*=} ;;
    --max-relaunches=*) set_max_relaunches "${1#*=}" ;;
    --gcloud=*) create_flags+=("${1#*=}") ;;
    *) false ;;
  esac
}

get_default_runtime() {
  case $accelerator in
    v6e-*) echo v2-alpha-tpuv6e ;;
    v5p-*) echo v2-alpha-tpuv5 ;;
    v5litepod-*) echo v2-alpha-tpuv5-lite ;;
    v[234]-*) echo tpu-ubuntu2204-base ;;
    *) die "no default image for --accelerator-type=$accelerator; pass --runtime-version." ;;
  esac
}

gcloud_tpus() {
  run_or_print gcloud compute tpus "$@" "--zone=$zone" ${project:+"--project=$project"} --quiet
}

run_on_all_hosts() {
  # A preempted host does not close its connections, so ssh needs keepalives to detect it.
  gcloud_tpus tpu-vm ssh "$name" --worker=all --ssh-flag=-oServerAliveInterval=30 "--command=$1"
}

# Polls the queued resource until `state` is ACTIVE, SUSPENDED or FAILED.
wait_for_stable_state() {
  local describe=(gcloud_tpus queued-resources describe "$name" "--format=value(state.state)")
  local errors=0
  if $dry_run; then "${describe[@]}" && state=ACTIVE && return; fi
  while true; do
    if state=$("${describe[@]}"); then
      case $state in ACTIVE | SUSPENDED | FAILED) return ;; esac
      echo "$name is $state." >&2
      errors=0
    elif ((++errors == 10)); then
      die "gcloud cannot describe $name."
    fi
    sleep "$POLL_SECONDS"
  done
}

create_slice() {
  gcloud_tpus queued-resources create "$name" "--node-id=$name" "--accelerator-type=$accelerator" \
    "--runtime-version=$runtime" "${create_flags[@]}"
  # Set only after creation succeeds, so that an existing slice with this name is never deleted.
  slice_created=true
  wait_for_stable_state
  [[ $state != FAILED ]] || die "the request for $name failed. Check the quota and the zone."
}

delete_slice() {
  $slice_created || return 0
  slice_created=false
  gcloud_tpus queued-resources delete "$name" --force ||
    die "$name may still be billed. Delete it:" \
      "$(dry_run=true gcloud_tpus queued-resources delete "$name" --force)"
}

# Idempotent on one slice, because gcloud repeats a command whenever SSH drops.
# Installation is a separate step, so that a failure on one host does not block the others.
train_on_slice() {
  local job=$$-$relaunches
  local unpack="mkdir -p sevjax && tar -xzf sevjax.tar.gz -C sevjax && mkdir sevjax/.$job"
  local once="cd sevjax && launch/once.sh $job"
  local install="$once-install $trainer --install-only"
  gcloud_tpus tpu-vm scp "$archive" "$name:sevjax.tar.gz" --worker=all &&
    run_on_all_hosts "[ -d sevjax/.$job ] || { $unpack; } && $install" &&
    run_on_all_hosts "$once-train $trainer" &&
    # gcloud can exit with 0 after losing its connections, so also check the state and the report.
    wait_for_stable_state && [[ $state == ACTIVE ]] &&
    run_or_print gcloud storage ls "${workdir%/}/report.json" ${project:+"--project=$project"}
}

parse_flags "$@"
[[ $name && $zone && $accelerator ]] || die "--name, --zone and --accelerator-type are required."
runtime=${runtime:-$(get_default_runtime)}
workdir=$(get_flag_value --workdir) config=$(get_flag_value --config)
data=$(get_flag_value --config.data.dir)
[[ $workdir == gs://?* ]] || die "--workdir=gs://BUCKET/RUN is required: local disks are deleted."
[[ -z $data || $data == gs://?* ]] || die "the hosts cannot read $data; copy it to gs://."
[[ $config == gs://?* || ($config == configs/* && -f $root/$config) ]] ||
  die "the hosts cannot read $config; pass configs/NAME.py or a gs:// path."

flags+=(--distributed)
trainer=$(quote_arguments launch/tpu_vm.sh "${flags[@]}")
# Packed once, so that every relaunch runs the same code.
staging_directory=${TMPDIR:-/tmp}/sevjax-launch-$$
archive=$staging_directory/sevjax.tar.gz
run_or_print mkdir -m 700 "$staging_directory"
trap 'run_or_print rm -rf "$staging_directory"; delete_slice' EXIT
trap 'exit 130' INT TERM HUP
run_or_print tar -czf "$archive" --exclude=__pycache__ -C "$root" \
  sevjax configs launch pyproject.toml .python-version README.md LICENSE

for ((relaunches = 0; ; relaunches++)); do
  create_slice
  reconnections=0
  while [[ $state == ACTIVE ]]; do
    status=0
    train_on_slice || status=$?
    if ((status == 0)); then
      if $dry_run; then
        echo "# On each host, launch/tpu_vm.sh runs these, with that host's paths:"
        "$root/launch/tpu_vm.sh" --dry-run "${flags[@]}" | sed 's/^/#   /'
      fi
      exit 0
    fi
    # The reported state can lag behind a preemption.
    sleep $((3 * POLL_SECONDS))
    wait_for_stable_state
    [[ $state == ACTIVE ]] || break
    ((status != COMMAND_FAILED && reconnections++ < MAX_RECONNECTIONS)) ||
      die "the run failed without a preemption; see the messages above."
    echo "The connection to $name was lost. Reconnecting." >&2
  done
  echo "$name was preempted." >&2
  delete_slice
  check_relaunch_limit "$relaunches"
done

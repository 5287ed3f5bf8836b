# shellcheck shell=bash
# Shared by the accelerator scripts: flag parsing, dry runs, bucket mounts and starting the trainer.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
dry_run=false
flags=()
max_relaunches=20

die() {
  printf '%s\n' "${0##*/}: $*" >&2
  exit 1
}

# Prints its arguments as one line that any POSIX shell splits into the same words.
quote_arguments() {
  local word line="" apostrophe="'\"'\"'"
  for word; do
    [[ $word =~ ^[A-Za-z0-9_./:=@,+-]+$ ]] || word="'${word//\'/$apostrophe}'"
    line+=" $word"
  done
  printf '%s\n' "${line# }"
}

run_or_print() { if $dry_run; then quote_arguments "$@"; else "$@"; fi; }

# Runs a check silently. In a dry run every check fails, so that all setup steps are printed.
check_quietly() { ! $dry_run && "$@" >/dev/null 2>&1; }

# Scripts override this to parse their options. It must fail for an unrecognized argument.
parse_option() { false; }

# Passes each argument to parse_option, and collects the rest in `flags` for the trainer.
parse_flags() {
  while (($#)); do
    case $1 in
      -h | --help) sed -n '2,/^$/s/^# \{0,1\}//p' "$0" && exit ;;
      --dry-run) dry_run=true ;;
      *)
        local word=$1
        if [[ $word == --* && $word != *=* && $# -gt 1 && $2 != -* ]]; then
          word+="=$2"
          shift
        fi
        parse_option "$word" || flags+=("$word")
        ;;
    esac
    shift
  done
  [[ $(get_flag_value --config) ]] ||
    die "--config is required, e.g. --config=configs/bnn_densenet.py."
}

get_flag_value() {
  local word value=""
  for word in ${flags[@]+"${flags[@]}"}; do
    [[ $word != "$1="* ]] || value=${word#*=}
  done
  printf '%s' "$value"
}

set_max_relaunches() {
  [[ $1 =~ ^(0|[1-9][0-9]*)$ ]] || die "--max-relaunches must be a non-negative integer, not '$1'."
  max_relaunches=$1
}

check_relaunch_limit() {
  (($1 < max_relaunches)) || die "stopped after $1 relaunches. Repeat the command to resume."
}

uses_buckets() { [[ ${flags[*]} == *=gs://* ]]; }

mount_bucket() {
  local bucket=$1 directory=$2
  shift 2
  $dry_run || check_quietly command -v gcsfuse ||
    die "a gs:// path requires Cloud Storage FUSE; install gcsfuse."
  # Unmount first: an existing mount may be disconnected or have a stale metadata cache.
  run_or_print fusermount -uz "$directory" 2>/dev/null || true
  run_or_print mkdir -p "$directory"
  run_or_print gcsfuse "$@" "$bucket" "$directory"
}

# Orbax commits a checkpoint by renaming its directory. Check that before training starts.
check_directory_renames() {
  local probe=$1/.rename-$HOSTNAME-$$ renamed=true
  run_or_print mkdir -p "$probe/inner"
  run_or_print mv "$probe" "$probe-done" || renamed=false
  run_or_print rm -rf "$probe" "$probe-done"
  $renamed || die "the bucket of --workdir cannot rename directories, which checkpoints require." \
    "Use one created by: gcloud storage buckets create gs://NAME" \
    "--uniform-bucket-level-access --enable-hierarchical-namespace"
}

# Mounts each bucket in `flags`, and replaces its URL with the local path.
mount_buckets() {
  local index name path bucket mounts remounted=" "
  for index in "${!flags[@]}"; do
    [[ ${flags[index]#*=} == gs://* ]] || continue
    name=${flags[index]%%=*} path=${flags[index]#*gs://}
    bucket=${path%%/*}
    [[ $bucket =~ ^[a-z0-9][a-z0-9._-]+$ ]] || die "$name: gs://$path names no valid bucket."
    if [[ $name == --workdir ]]; then
      mounts=$HOME/gcs/write
      # Without caches, each host immediately sees the other hosts' writes.
      check_quietly mountpoint -q "$mounts/$bucket" ||
        mount_bucket "$bucket" "$mounts/$bucket" --rename-dir-limit=0 \
          --metadata-cache-ttl-secs=0 --metadata-cache-negative-ttl-secs=0
      check_directory_renames "$mounts/$path"
    else
      mounts=$HOME/gcs/read
      [[ $remounted == *" $bucket "* ]] ||
        mount_bucket "$bucket" "$mounts/$bucket" -o ro --implicit-dirs \
          --metadata-cache-ttl-secs=-1 --stat-cache-max-size-mb=-1 --type-cache-max-size-mb=-1
      remounted+="$bucket "
      # Warm the metadata cache with a paged listing, instead of one request per image.
      run_or_print find "$mounts/$path" -false || true
    fi
    flags[index]=$name=$mounts/$path
  done
}

# Here and in exec_trainer, $1 is the platform, "tpu" or "cuda". SEVJAX_EXTRAS overrides its extra.
install_project() {
  run_or_print env "SEVJAX_EXTRAS=${SEVJAX_EXTRAS:-$1}" "$root/launch/local.sh" true
}

# Replaces this shell with the trainer, so that the trainer receives signals directly.
exec_trainer() {
  mount_buckets
  # An explicit platform makes a broken driver an error, instead of a fallback to the CPU.
  # JAX's preemption service would intercept the trainer's SIGTERM.
  run_or_print exec env "SEVJAX_EXTRAS=${SEVJAX_EXTRAS:-$1}" "JAX_PLATFORMS=$1,cpu" \
    JAX_ENABLE_PREEMPTION_SERVICE=false "$root/launch/local.sh" python -m sevjax.main "${flags[@]}"
}

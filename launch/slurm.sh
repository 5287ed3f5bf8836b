#!/usr/bin/env bash
# Submits a Slurm job that trains on GPUs, and requeues itself at a preemption or its time limit.
# The checkout, the data and the run directory must be on a file system that all nodes share.
#
#   launch/slurm.sh [--dry-run] --config=configs/bnn_densenet.py [TRAINER FLAGS]
#
#   --nodes=N            default: 1
#   --gpus-per-node=N    default: 1
#   --cpus-per-task=N    cores on each node; default: 8
#   --max-relaunches=N   default: 20
#   --sbatch=FLAG        passed to sbatch, e.g. --sbatch=--time=4:00:00; may be repeated

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

nodes=1 gpus=1 cpus=8 in_job=false
sbatch_flags=(--job-name=sevjax --requeue --open-mode=append --signal=TERM@180 --export=ALL)

parse_option() {
  case $1 in
    --nodes=*) nodes=${1#*=} ;;
    --gpus-per-node=*) gpus=${1#*=} ;;
    --cpus-per-task=*) cpus=${1#*=} ;;
    --max-relaunches=*) set_max_relaunches "${1#*=}" ;;
    --sbatch=*) sbatch_flags+=("${1#*=}") ;;
    --in-job) in_job=true ;;
    *) false ;;
  esac
}

submit_job() {
  local job=("$root/launch/slurm.sh" --in-job "--gpus-per-node=$gpus" "--cpus-per-task=$cpus"
    "--max-relaunches=$max_relaunches" "${flags[@]}")
  # Install before submitting: concurrent installs from several nodes would corrupt the environment.
  install_project cuda
  run_or_print sbatch "--nodes=$nodes" --ntasks-per-node=1 "--gpus-per-node=$gpus" \
    "--cpus-per-task=$cpus" "${sbatch_flags[@]}" "--wrap=exec $(quote_arguments "${job[@]}")"
  if $dry_run; then
    echo "# The job, and launch/gpu.sh on each of its nodes, run these:"
    { "${job[@]}" --dry-run && "$root/launch/gpu.sh" --dry-run "${flags[@]}"; } | sed 's/^/#   /'
  fi
}

# --signal goes only to the trainers. scancel also kills this shell, which prevents a requeue.
supervise_job() {
  local status=0
  # One process drives all GPUs of a node; under Slurm, JAX would give it only the first.
  run_or_print env "JAX_LOCAL_DEVICE_IDS=$(seq -s , 0 $((gpus - 1)))" \
    srun "--cpus-per-task=$cpus" --kill-on-bad-exit=0 "$root/launch/gpu.sh" "${flags[@]}" ||
    status=$?
  # 130 is the trainer's exit status after saving a checkpoint; 143 is a SIGTERM during start-up.
  if $dry_run; then
    echo "and after exit status 130 or 143: scontrol requeue JOB_ID"
  elif ((status == 130 || status == 143)); then
    check_relaunch_limit "${SLURM_RESTART_COUNT:-0}"
    scontrol requeue "$SLURM_JOB_ID"
  fi
  exit "$status"
}

parse_flags "$@"
for count in "$nodes" "$gpus" "$cpus"; do
  [[ $count =~ ^[1-9][0-9]*$ ]] ||
    die "--nodes, --gpus-per-node and --cpus-per-task must be positive integers, not '$count'."
done
if ((nodes > 1)); then flags+=(--distributed); fi
if $in_job; then supervise_job; else submit_job; fi

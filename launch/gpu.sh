#!/usr/bin/env bash
# Trains on all NVIDIA GPUs of this machine. Run it on the GPU machine.
#
#   launch/gpu.sh [--dry-run] --config=configs/bnn_densenet.py [TRAINER FLAGS]
#
# A flag's value may be a gs:// directory, which is mounted with gcsfuse.
# It installs CUDA 13. For an older card or driver, set SEVJAX_EXTRAS=cuda12.

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

parse_flags "$@"
# Without a visible GPU, JAX falls back to the CPU regardless of JAX_PLATFORMS.
run_or_print nvidia-smi -L ||
  die "no NVIDIA GPU was detected. To train on the CPU, use launch/local.sh."
exec_trainer cuda

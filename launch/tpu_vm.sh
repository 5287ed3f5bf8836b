#!/usr/bin/env bash
# Trains on all chips of this Cloud TPU VM. Run it on the VM.
#
#   launch/tpu_vm.sh [--dry-run] --config=configs/bnn_densenet.py [TRAINER FLAGS]
#
# A flag's value may be a gs:// directory, which is mounted; gcsfuse is installed if missing.
# --install-only stops once everything is installed.

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

GCSFUSE_VERSION=3.8.0
install_only=false

parse_option() { [[ $1 == --install-only ]] && install_only=true; }

# Older releases cannot disable their negative metadata cache.
has_recent_gcsfuse() { [[ $(gcsfuse --help 2>&1) == *metadata-cache-negative-ttl-secs* ]]; }

install_gcsfuse() {
  local package=gcsfuse_${GCSFUSE_VERSION}_amd64.deb
  run_or_print curl --fail --silent --show-error --location --retry 3 --output "$HOME/$package" \
    "https://github.com/GoogleCloudPlatform/gcsfuse/releases/download/v$GCSFUSE_VERSION/$package"
  # A new VM's automatic upgrades hold the package lock for some minutes.
  run_or_print sudo apt-get install --yes -o DPkg::Lock::Timeout=900 "$HOME/$package"
  run_or_print rm "$HOME/$package"
}

parse_flags "$@"
if uses_buckets && ! check_quietly has_recent_gcsfuse; then install_gcsfuse; fi
if $install_only; then install_project tpu; else exec_trainer tpu; fi

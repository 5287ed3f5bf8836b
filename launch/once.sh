#!/usr/bin/env bash
# Runs a command once, detached from the SSH session, and follows its output.
#
#   launch/once.sh NAME COMMAND [ARGUMENTS]
#
# gcloud repeats its --command whenever SSH drops. A retry with the same NAME attaches to the
# running command, or reports its result. The exit status is 0, or 3 if the command failed.
set -euo pipefail
job=$HOME/.sevjax-jobs/$1
shift
mkdir -p "$job"
: >>"$job/log"

# --close stops the command's daemons, such as gcsfuse, from inheriting the lock.
# shellcheck disable=SC2016
setsid flock --close "$job/lock" sh -c '[ -s "$0/status" ] || { "$@"; echo $? >"$0/status"; }' \
  "$job" "$@" </dev/null >>"$job/log" 2>&1 &
tail --lines=+1 --follow --sleep-interval=0.1 "--pid=$!" "$job/log"
if read -r status <"$job/status" && ((status == 0)); then exit 0; fi
exit 3

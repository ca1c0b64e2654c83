#!/usr/bin/env bash
# The remote side of tpu.sh, run in each worker's home directory:
#   tpu-worker.sh install PYTHON_VERSION | start SVCIL_ARGUMENT ... | follow
set -euo pipefail

# Child processes inherit the lock, so a run holds it until it exits.
acquire_lock() {
  exec 9>svcil.lock
  if ! flock --nonblock 9; then
    rm -rf svcil-upload
    echo "svcil is already running on $HOSTNAME. Follow it with tpu.sh TPU_NAME ZONE," \
      "or stop it there with: kill \$(cat svcil-launch/pid)" >&2
    exit 2
  fi
}

install_package() {
  acquire_lock
  rm -rf svcil-launch
  mv svcil-upload svcil-launch
  # The system Python of a TPU VM is too old. uv downloads the required version.
  python3 -m pip install --quiet --target svcil-launch/uv uv
  local uv=svcil-launch/uv/bin/uv wheels=(./svcil-launch/*.whl)
  "$uv" venv --quiet --allow-existing --python "$1" svcil-env
  "$uv" pip install --quiet --python svcil-env --reinstall-package svcil-jax "${wheels[0]}[tpu]"
}

start_run() {
  acquire_lock
  # With its own session and no stream of the SSH connection, the run outlives that connection.
  # shellcheck disable=SC2016
  PYTHONPATH=$PWD/svcil-launch/modules PYTHONUNBUFFERED=1 nohup setsid --fork bash -c '
    svcil-env/bin/svcil "$@" &
    echo $! >svcil-launch/pid
    wait $!
    echo $? >svcil-launch/status' svcil "$@" </dev/null >svcil-launch/log 2>&1
}

follow_log() {
  flock --shared svcil.lock true &
  tail --lines=+1 --follow --sleep-interval=0.1 --pid=$! svcil-launch/log
  local status
  status=$(cat svcil-launch/status)
  exit "$status"
}

case ${1:-} in
  install) install_package "$2" ;;
  start) start_run "${@:2}" ;;
  follow) follow_log ;;
  *) echo "The command must be install, start or follow, got '${1:-}'." >&2 && exit 2 ;;
esac

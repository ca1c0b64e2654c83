#!/usr/bin/env bash
# Runs svcil as a cluster of several processes on the local host.
#   launch/local.sh 2 --config digits --output runs/two
# With GPUS=1, process I gets GPU I. PORT is the coordinator's port on 127.0.0.1.
set -euo pipefail

process_count=${1:?Usage: local.sh PROCESS_COUNT [SVCIL_ARGUMENT ...]}
shift
pids=()
trap 'kill -TERM "${pids[@]}" 2>/dev/null || true' TERM INT

for ((i = 0; i < process_count; i++)); do
  [[ -z ${GPUS:-} ]] || export JAX_LOCAL_DEVICE_IDS=$i
  python -m svcil_jax.main "$@" \
    --cluster "127.0.0.1:${PORT:-29611}" --processes "$process_count" --process "$i" &
  pids+=($!)
done

status=0
for pid in "${pids[@]}"; do
  wait "$pid" || status=$?
done
wait  # A signal interrupts the waits above while the processes are still saving checkpoints.
exit "$status"

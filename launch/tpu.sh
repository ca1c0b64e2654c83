#!/usr/bin/env bash
# Installs this clone on every worker of an existing TPU VM or pod, starts one run, and follows its
# log. Local --config files, and the local module of a method such as mine:Name, are uploaded.
#   launch/tpu.sh my-tpu us-central2-b --config cifar100/t10 --output runs/t10
# The run continues if the connection closes. To follow its log again, omit svcil's arguments:
#   launch/tpu.sh my-tpu us-central2-b
# --output is on the worker that is JAX's process 0. docs/cluster.md describes durable storage.
set -euo pipefail

tpu_name=${1:?Usage: tpu.sh TPU_NAME ZONE [SVCIL_ARGUMENT ...]}
worker_flags=("--zone=${2:?Usage: tpu.sh TPU_NAME ZONE [SVCIL_ARGUMENT ...]}" --worker=all)
shift 2
repository=$(dirname "$0")/..

run_on_workers() {
  gcloud compute tpus tpu-vm ssh "$tpu_name" "${worker_flags[@]}" --command="$(printf '%q ' "$@")"
}

# Copies the local files that the arguments name to upload_directory, and sets remote_arguments.
stage_local_files() {
  local argument path module previous=
  remote_arguments=()
  for argument; do
    if [[ $argument == --config=* ]]; then
      previous=--config argument=${argument#*=}
      remote_arguments+=(--config)
    fi
    path=${argument/#\~\//$HOME/}
    if [[ $previous == --config && -f $path ]]; then
      # The base name determines the default --output, and two configs may share it.
      argument=configs/${#remote_arguments[@]}/$(basename "$path")
      mkdir -p "$upload_directory/${argument%/*}"
      cp "$path" "$upload_directory/$argument"
      argument=svcil-launch/$argument
    fi
    remote_arguments+=("$argument")
    previous=$argument
  done
  for module in $({ echo "$@" && find "$upload_directory/configs" -type f -exec cat {} +; } |
    grep -oE '[[:alnum:]_]+:[[:alpha:]_]' | cut -d: -f1); do
    [[ ! -f $module.py ]] || cp "$module.py" "$upload_directory/modules"
  done
}

if (($#)); then
  temporary_directory=$(mktemp -d)
  trap 'rm -rf "$temporary_directory"' EXIT
  upload_directory=$temporary_directory/svcil-upload
  mkdir -p "$upload_directory"/{configs,modules}
  stage_local_files "$@"
  cp "$repository/launch/tpu-worker.sh" "$upload_directory"
  python -m pip wheel --quiet --no-deps --wheel-dir "$upload_directory" "$repository"

  gcloud compute tpus tpu-vm scp --recurse "$upload_directory" "$tpu_name:" "${worker_flags[@]}"
  # Two calls, so that no worker starts unless all have installed.
  run_on_workers bash svcil-upload/tpu-worker.sh install "$(<"$repository/.python-version")"
  run_on_workers bash svcil-launch/tpu-worker.sh start "${remote_arguments[@]}" --cluster auto
fi
run_on_workers bash svcil-launch/tpu-worker.sh follow

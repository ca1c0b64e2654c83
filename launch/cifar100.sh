#!/usr/bin/env bash
# The first paper's CIFAR-100 protocols t5 and t10 on this machine's GPU, with the published method
# svcil_paper and with svcil. They share one base task. Run it again to resume.
# Arguments are passed to svcil, such as --data.root DIR, or --svm.backend jax if cuML is missing.
set -euo pipefail

# svcil rejects an option with two values, so the defaults are in a config, which options override.
[[ " $*" == *" --output"* ]] || set -- --output runs/cifar100 "$@"
exec python -m svcil_jax.main --config cifar100/t5 --config recipe/paper \
  --config "$(dirname "$0")/cifar100.yaml" "$@"

#!/usr/bin/env bash
# One run over all the tasks of a SLURM job, with one task for each GPU. Submit it from an active
# environment, and give the resources to sbatch:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 launch/slurm.sh \
#     --config cifar100/t10 --svm.backend cuml --output runs/t10
# In a job array, each job runs one part of a sweep:
#   sbatch --array=1-3 --gpus-per-node=1 --cpus-per-task=8 launch/slurm.sh \
#     --config cifar100/t10 --sweep.seed '[0, 1, 2]' --output runs/seeds
# To run only some parts, set PARTS to the total part count: PARTS=3 sbatch --array=1,3 ...
# The job is requeued when it is pre-empted or nears its time limit. Never pass --fresh.
#SBATCH --job-name=svcil
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120
set -uo pipefail

# Prints INDEX/COUNT for this array task. Consecutive integers cover every residue, whichever the
# first is. A task cannot determine its rank in an arbitrary list of IDs.
get_sweep_part() {
  local id=$SLURM_ARRAY_TASK_ID count=$SLURM_ARRAY_TASK_COUNT step=${SLURM_ARRAY_TASK_STEP:-1}
  local min=${SLURM_ARRAY_TASK_MIN:?} max=${SLURM_ARRAY_TASK_MAX:?}
  if [[ -n ${PARTS:-} ]]; then
    if [[ ! $PARTS =~ ^[1-9][0-9]*$ ]] || ((PARTS <= max - min)); then
      echo "PARTS must be an integer above $((max - min)) for task IDs $min to $max," \
        "got PARTS=$PARTS. Set it to the total part count." >&2
      return 2
    fi
    echo "$((id % PARTS))/$PARTS"
  elif ((max - min == (count - 1) * step && (id - min) % step == 0)); then
    echo "$((id / step % count))/$count"
  else
    echo "--array must be a range such as 1-3 or 0-6:2, got a list of $count task IDs from" \
      "$min to $max. To run only these parts, set PARTS to the total part count." >&2
    return 2
  fi
}

job_id=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  part=$(get_sweep_part) || exit
  set -- "$@" --part "$part"
  # One task's SLURM_JOB_ID also denotes the whole array.
  job_id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

# In SLURM 22.05 and 23.02, srun does not inherit --cpus-per-task. It has no default here, because
# any value implies --exact, which withholds the job's other CPUs.
srun_command=(srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"})
# JAX uses GPU number SLURM_LOCALID, and NCCL needs access to its peers, so each task must see all
# of the job's GPUs on its node. --gpus-per-task and --ntasks-per-gpu would expose only one.
if [[ -n ${SLURM_GPUS_PER_TASK:-}${SLURM_NTASKS_PER_GPU:-} ]]; then
  srun_command+=(--gpu-bind=none)
  # SLURM 22.05 then unsets CUDA_VISIBLE_DEVICES. Its value here is valid only for this node.
  if ((SLURM_JOB_NUM_NODES == 1)) && [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then
    srun_command+=(env "CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES")
  fi
fi

# sbatch does not always set SLURM_NTASKS, so each task reads srun's value.
# shellcheck disable=SC2016
"${srun_command[@]}" bash -c '
  ((SLURM_NTASKS == 1)) || set -- "$@" --cluster slurm
  exec python -m svcil_jax.main "$@"' svcil "$@"
status=$?

# 143 means stopped by SIGTERM. A job that was cancelled or pre-empted is no longer running.
if ((status == 143)) && [[ $(squeue --noheader --jobs="$job_id" --format=%T) == *RUNNING* ]]; then
  scontrol requeue "$job_id"
fi
exit "$status"

#!/usr/bin/env bash
# Trains under Slurm, and goes on after a time limit, a preemption or a lost worker:
#
#   sbatch --nodes 2 --ntasks-per-node 4 --gpus-per-node 4 utils/train.sbatch official.resnet --data_dir DIR
#
# Submit it from the Python environment that has Samestep. A task is a worker with one device.
#SBATCH --job-name=samestep
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit, the workers are told to stop and save.
#SBATCH --signal=TERM@120
set -u

MAX_REQUEUES=${MAX_REQUEUES:-10}

# A requeued job keeps its id, and so finds its run. A --model_dir among the arguments wins.
srun python -m "$1" --model_dir "runs/slurm-$SLURM_JOB_ID" "${@:2}"
status=$?

# 0 is done, and 2 is a mistake that another try would repeat.
if ((status != 0 && status != 2 && ${SLURM_RESTART_COUNT:-0} < MAX_REQUEUES)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

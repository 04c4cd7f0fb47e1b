#!/usr/bin/env bash
# Trains under Slurm, and resumes after a time limit, a preemption or a lost worker:
#
#   sbatch --nodes 2 --ntasks-per-node 4 --gpus-per-node 4 --mem-per-cpu 4G \
#     utils/train.sbatch official.resnet --data_dir DIR
#
# Submit it from the Python environment that has Samestep. A task is a worker with one device.
#SBATCH --job-name=samestep
# The cores that decode one GPU's input. Slurm's default is a single one.
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit, the workers are told to stop and save.
#SBATCH --signal=TERM@120
set -u

MAX_REQUEUES=${MAX_REQUEUES:-10}

# In some versions of Slurm, srun does not inherit the job's cores per task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# A requeued job keeps its id, and so finds its run. A --model_dir among the arguments wins.
# The workers end each other. If Slurm killed them, its signal would hide their status.
srun --kill-on-bad-exit=0 python -m "$1" --model_dir "runs/slurm-$SLURM_JOB_ID" "${@:2}"
status=$?

# 0 is done, and 2 is a mistake that another try would repeat.
if ((status != 0 && status != 2 && ${SLURM_RESTART_COUNT:-0} < MAX_REQUEUES)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

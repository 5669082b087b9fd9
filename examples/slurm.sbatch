#!/bin/bash
# Usage: sbatch --nodes 4 examples/slurm.sbatch RECIPE [KEY=VALUE...]
#SBATCH --job-name=plait
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the limit, the tasks are told to save and stop.
#SBATCH --signal=TERM@600

# The ranks end by themselves when one fails. --wait is for one that is frozen.
srun --wait=60 --cpus-per-task="$SLURM_CPUS_PER_TASK" plait train "$@"
status=$?

# Stopped by that signal, or failed, but not for a mistake (2) that the next attempt would only repeat.
if [[ $status -ne 0 && $status -ne 2 && ${SLURM_RESTART_COUNT:-0} -lt 100 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status

#!/bin/bash
# Submit from a shared folder, with the environment active:
#   sbatch examples/train.sbatch reviews.py:Reviews --layout zero=3 --output-dir run
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
# For the node, not --gpus-per-task: NCCL needs the ranks of a node to see each other's GPUs.
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# Five minutes before the limit, the ranks finish their step and save. Submit it again to go on.
#SBATCH --signal=USR1@300

# Since Slurm 22.05, srun may not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# If one rank is killed, the others would otherwise hold their GPUs until --timeout.
srun --kill-on-bad-exit=1 oarlock train "$@" --resume

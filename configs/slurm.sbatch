#!/usr/bin/env bash
# Sixteen replicas on two machines:  sbatch configs/slurm.sbatch lora.toml
# It needs a build with `--features mpi`, and an output folder that all machines share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
# Five minutes before the end, the ranks finish their step and save.
#SBATCH --signal=TERM@300

# --resume starts afresh where there is no checkpoint, so a requeued job needs no other command.
srun --mpi=pmix --kill-on-bad-exit peft train --resume "$@"

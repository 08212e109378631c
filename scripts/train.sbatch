#!/usr/bin/env bash
#SBATCH --job-name=rljax
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
# sbatch [--nodes=N --gpus-per-node=G ...] scripts/train.sbatch --config=C --workdir=DIR [FLAG ...]
# DIR is on a shared disk or in a bucket. A requeued job goes on from its newest checkpoint.
# RLJAX is the command's path, if it is not on the PATH.
set -euo pipefail
exec srun --kill-on-bad-exit=1 "${RLJAX:-rljax}" train --cluster=slurm "$@"

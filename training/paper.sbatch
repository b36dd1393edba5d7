#!/bin/bash
# The paper's runs. From the repository's root, with its environment active:
#   sbatch training/paper.sbatch paper-32 /data/3diebench-pack
#   sbatch --nodes 2 training/paper.sbatch paper-64 /data/3diebench-pack
# Further arguments go to pretrain.py. Add your cluster's --partition and --account.
#SBATCH --job-name=capsie
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=3
#SBATCH --gres=gpu:3
#SBATCH --cpus-per-task=12
#SBATCH --mem-per-cpu=4G
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

recipe=${1:?give a recipe, such as paper-32}
data=${2:?give the folder of 3DIEBench or of its pack}

out=(--out "runs/$recipe")
[[ " ${*:3}" =~ " --out"[\ =] ]] && out=()  # a flag may be given only once

unset SLURM_PTY_PORT  # left over if the job was submitted from an interactive shell

# --wait frees the GPUs if one rank fails and the others go on waiting for it.
# Where KillOnBadExit is set, the first status 75 would kill the other ranks, and their status would hide it.
srun --wait=600 --kill-on-bad-exit=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  python training/pretrain.py "$recipe" --data "$data" "${out[@]}" "${@:3}"
status=$?

# 75: the warning of the time limit arrived and the state is saved, so go on in a new allocation.
if [ "$status" -eq 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

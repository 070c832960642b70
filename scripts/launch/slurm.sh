#!/usr/bin/env bash
# Submit it again, or let Slurm requeue it, and the run resumes.
#   sbatch scripts/launch/slurm.sh sft runs/big --model.name Qwen/Qwen3-8B --data.path chats.jsonl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --requeue
# Fifteen minutes before the limit, each rank finishes its step and saves.
#SBATCH --signal=TERM@900
set -euo pipefail
recipe=$1 run_dir=$2
shift 2

if [ -f "$run_dir/config.yaml" ]; then
  set -- "$@" --ckpt_path last
fi
exec srun --kill-on-bad-exit=1 python -m "recipes.$recipe" fit --run_dir "$run_dir" \
  --trainer.strategy deepspeed_stage_3 "$@"

#!/usr/bin/env bash
# Run this on every node. The run folder must be one that all nodes share.
#   NODES=2 NODE_RANK=0 MASTER_ADDR=first-node scripts/launch/torchrun.sh sft fit --run_dir runs/big
set -euo pipefail
recipe=$1 subcommand=$2
shift 2

# After SIGTERM the ranks finish their step and save. torchrun would kill them after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900}
exec torchrun --nnodes "${NODES:-1}" --node-rank "${NODE_RANK:-0}" --nproc-per-node "${DEVICES:-gpu}" \
  --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" \
  -m "recipes.$recipe" "$subcommand" --trainer.strategy deepspeed_stage_2 "$@"

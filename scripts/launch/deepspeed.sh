#!/usr/bin/env bash
# Run this once. With HOSTFILE, whose lines read "node slots=8", it starts the other nodes over ssh.
#   HOSTFILE=hosts scripts/launch/deepspeed.sh sft fit --run_dir runs/big
# This launcher kills its ranks 30 seconds after SIGTERM, whether or not they have saved. torchrun.sh waits longer.
set -euo pipefail
recipe=$1 subcommand=$2
shift 2

exec deepspeed ${HOSTFILE:+--hostfile "$HOSTFILE"} ${DEVICES:+--num_gpus "$DEVICES"} \
  --master_port "${MASTER_PORT:-29500}" --no_local_rank \
  --module "recipes.$recipe" "$subcommand" --trainer.strategy "$(dirname "$0")/zero3.json" "$@"

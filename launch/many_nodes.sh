#!/usr/bin/env bash
# One layer across several machines. Run the same line on each, with its own NODE from 0.
# HOST:PORT is a free port of node 0.
#
#   launch/many_nodes.sh NODES NODE HOST:PORT RANKS_PER_NODE [arguments of `epmoe run`]
set -euo pipefail
: "${4:?usage: many_nodes.sh NODES NODE HOST:PORT RANKS_PER_NODE [arguments of epmoe run]}"
exec python -m torch.distributed.run --nnodes "$1" --node-rank "$2" \
    --master-addr "${3%:*}" --master-port "${3##*:}" --nproc-per-node "$4" \
    -m -- epmoe run "${@:5}"

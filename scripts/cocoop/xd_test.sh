#!/usr/bin/env bash
# xd_train.sh's model, tested on another dataset.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol CoCoOp transfer "DATASET SEED" "$@"

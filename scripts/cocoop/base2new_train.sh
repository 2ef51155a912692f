#!/usr/bin/env bash
# CoCoOp trained on the base classes.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol CoCoOp base2new_train "DATASET SEED" "$@"

#!/usr/bin/env bash
# main.sh's models from ImageNet, or from $SOURCE, tested on another dataset.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol CoOp transfer "DATASET CFG" "$@"

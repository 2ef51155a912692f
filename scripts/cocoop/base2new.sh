#!/usr/bin/env bash
# CoCoOp trained on the base classes and tested on the new ones, over several seeds.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol CoCoOp base2new "DATASET" "$@"

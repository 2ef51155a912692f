#!/usr/bin/env bash
# CoCoOp on one dataset, over several seeds.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol CoCoOp fewshot "DATASET SHOTS" "$@"

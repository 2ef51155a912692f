#!/usr/bin/env bash
# CoOp on one dataset, over several seeds.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol CoOp fewshot "DATASET CFG CTP NCTX SHOTS CSC" "$@"

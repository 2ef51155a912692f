#!/usr/bin/env bash
# Zero-shot CLIP on one dataset.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol ZeroshotCLIP fewshot "DATASET CFG" "$@"

#!/usr/bin/env bash
# VPT on one dataset, over several seeds.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol VPT fewshot "DATASET SHOTS" "$@"

#!/usr/bin/env bash
# APT on one dataset, over several seeds.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol APT fewshot "DATASET SHOTS" "$@"

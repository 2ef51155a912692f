#!/usr/bin/env bash
# APA on one dataset, over several seeds.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol APA fewshot "DATASET SHOTS" "$@"

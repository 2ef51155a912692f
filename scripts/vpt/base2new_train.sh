#!/usr/bin/env bash
# VPT trained on the base classes.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol VPT base2new_train "DATASET SEED" "$@"

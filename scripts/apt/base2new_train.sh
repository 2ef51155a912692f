#!/usr/bin/env bash
# APT trained on the base classes.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol APT base2new_train "DATASET SEED" "$@"

#!/usr/bin/env bash
# APA trained on the base classes.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol APA base2new_train "DATASET SEED" "$@"

#!/usr/bin/env bash
# base2new_train.sh's model, tested on the new classes and on all together.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol APA base2new_test "DATASET SEED" "$@"

#!/usr/bin/env bash
# The models of several seeds from ImageNet, or from $SOURCE, tested on another dataset.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol APT transfer "DATASET" "$@"

#!/usr/bin/env bash
# APT trained on the base classes and tested on the new ones, over several seeds.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol APT base2new "DATASET" "$@"

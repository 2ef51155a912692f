#!/usr/bin/env bash
# VPT trained on the base classes and tested on the new ones, over several seeds.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol VPT base2new "DATASET" "$@"

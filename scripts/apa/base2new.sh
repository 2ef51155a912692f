#!/usr/bin/env bash
# APA trained on the base classes and tested on the new ones, over several seeds.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol APA base2new "DATASET" "$@"

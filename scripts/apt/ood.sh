#!/usr/bin/env bash
# APT trained on one dataset and shown another: Caltech101, unless --against says otherwise.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol APT ood "DATASET" "$@"

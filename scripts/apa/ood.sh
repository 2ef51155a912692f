#!/usr/bin/env bash
# APA trained on one dataset, with OOD detection against --against (default: Caltech101).
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol APA ood "DATASET" "$@"

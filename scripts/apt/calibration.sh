#!/usr/bin/env bash
# APT's ECE against shots: raw, with MC dropout and scaled, as a table and a report.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol APT calibration "DATASET" "$@"

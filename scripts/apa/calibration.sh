#!/usr/bin/env bash
# APA's ECE against shots: raw, with MC dropout and scaled, as a table and a report.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol APA calibration "DATASET" "$@"

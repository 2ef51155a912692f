#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest.
source "$(dirname -- "${BASH_SOURCE[0]}")/prelude.sh"

use_python "[dev]" aptune pytest hypothesis psutil torchmetrics transformers
cd "$ROOT"
"$PYTHON" -m pytest "$@"

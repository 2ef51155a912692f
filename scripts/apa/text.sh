#!/usr/bin/env bash
# APA on a few-shot text task, over several seeds. A recipe, and flags of `aptune text run`, may follow.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

(($# >= 3)) || die "usage: bash $0 DATASET WAYS SHOTS [paper | best] [FLAG ...]"
arguments=("$1" --ways "$2" --shots "$3")
shift 3
if (($#)) && [[ $1 != -* ]]; then
    arguments+=(--recipe "$1")
    shift
fi
use_python "[text]" aptune transformers
run_aptune text run "${arguments[@]}" "$@"

#!/usr/bin/env bash
# CoCoOp trained on ImageNet, or on $SOURCE.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol CoCoOp fewshot "SOURCE SEED" "${SOURCE:-imagenet}" "$@"

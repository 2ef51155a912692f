#!/usr/bin/env bash
# VPT trained on ImageNet, or on $SOURCE.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol VPT fewshot "SOURCE SEED" "${SOURCE:-imagenet}" "$@"

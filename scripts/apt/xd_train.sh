#!/usr/bin/env bash
# APT trained on ImageNet, or on $SOURCE.
source "$(dirname -- "${BASH_SOURCE[0]}")/../prelude.sh"

protocol APT fewshot "SOURCE SEED" "${SOURCE:-imagenet}" "$@"

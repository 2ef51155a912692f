# Sourced by every script of aptune. Scripts read DATA, OUTPUT, SEEDS and PYTHON.
set -euo pipefail

ROOT=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
export DATA=${DATA:-$ROOT/data} OUTPUT=${OUTPUT:-$ROOT/output}
# `aptune host init` copies these scripts into CoOp checkouts.
HOST=$([[ -d $ROOT/src/aptune ]] || echo "$ROOT")

die() {
    echo "$1" >&2
    exit 2
}

is_supported_python() {
    "$1" -S -c 'import sys; sys.exit(sys.version_info < (3, 15))' &>/dev/null
}

# has_modules PYTHON MODULE...: checks without importing them, which would take seconds.
has_modules() {
    "$1" -P -c 'import importlib.util, sys
found = map(importlib.util.find_spec, sys.argv[1:])
sys.exit(not all(spec and spec.origin for spec in found))' "${@:2}" 2>/dev/null
}

# select_python: sets PYTHON, unless the user did, to the first Python 3.15 or later on the PATH.
select_python() {
    local candidate candidates=(python3 python3.15 python)
    [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
    for candidate in "${candidates[@]}"; do
        if is_supported_python "$candidate"; then
            PYTHON=$candidate
            return
        fi
    done
    die "aptune needs Python 3.15 or later (tried: ${candidates[*]}): install it, or set PYTHON to it"
}

# use_python EXTRAS MODULE...: sets PYTHON to the user's own if it has the modules, and otherwise
# to that of .venv, installing aptune with EXTRAS there. The user's environment is never changed.
use_python() {
    local extras=$1 venv=$ROOT/.venv
    shift
    [[ -n ${PYTHON:-} ]] && has_modules "$PYTHON" "$@" && return
    select_python
    has_modules "$PYTHON" "$@" && return
    [[ -z $HOST ]] || die "$PYTHON cannot import aptune: activate its environment, or set PYTHON"

    # The stamp is written last, so an interrupted or outdated installation is repeated.
    local stamp
    stamp="$ROOT $(cat "$ROOT/pyproject.toml" "$ROOT/setup.py" | cksum)"
    if [[ $(cat "$venv/.installed" 2>/dev/null) != "$stamp" ]] || ! has_modules "$venv/bin/python" "$@"; then
        echo "Installing aptune into $venv" >&2
        # Replace an environment that an earlier release created for an older Python.
        [[ ! -f $venv/.installed ]] || is_supported_python "$venv/bin/python" || rm -r "$venv"
        has_modules "$venv/bin/python" pip || "$PYTHON" -m venv "$venv" ||
            die "could not create $venv; on Debian and Ubuntu, install python3-venv"
        (cd "$ROOT" && "$venv/bin/python" -m pip install --editable ".$extras") >&2 ||
            die "could not install aptune into $venv"
        echo "$stamp" >"$venv/.installed"
    fi
    PYTHON=$venv/bin/python
}

# -P keeps the working directory, where a checkout named aptune hides the package, off sys.path.
run_aptune() {
    exec "$PYTHON" -P -m aptune "$@"
}

# protocol TRAINER PROTOCOL NAMES ARGUMENT...: calls `aptune run`. The first arguments are those
# that NAMES lists; a config, if NAMES has none, and KEY VALUE pairs may follow.
protocol() {
    local names=$3 name arguments=(--trainer "$1" --protocol "$2") pairs=()
    local usage="usage: bash $0 ${names#SOURCE }"
    [[ $names == *CFG* ]] || usage+=" [CFG]"
    shift 3
    for name in $names; do
        (($#)) || die "$usage [KEY VALUE ...]"
        case $name in
            DATASET | SOURCE) arguments=("$1" "${arguments[@]}") ;;
            SHOTS) arguments+=(--shots "$1") ;;
            SEED) arguments+=(--seeds "$1") ;;
            CFG) arguments+=(--config "$1") ;;
            CTP) pairs+=(TRAINER.COOP.CLASS_TOKEN_POSITION "$1") ;;
            NCTX) pairs+=(TRAINER.COOP.N_CTX "$1") ;;
            CSC) pairs+=(TRAINER.COOP.CSC "$1") ;;
        esac
        shift
    done
    # Keys are in capitals; a config's name or file is not.
    if [[ $names != *CFG* ]] && (($#)) && [[ $1 =~ [[:lower:]] && $1 != -* ]]; then
        arguments+=(--config "$1")
        shift
    fi
    [[ -z $HOST ]] || arguments+=(--host "$HOST")
    use_python "" aptune
    run_aptune run "${arguments[@]}" ${pairs[@]+"${pairs[@]}"} "$@"
}

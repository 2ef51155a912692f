"""The Arguments and Config blocks at the top of a log, and which of their values are settings."""

import re
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from aptune.runs.naming import INCIDENTAL_KEYS, strip_alias_prefix

type Settings = frozenset[tuple[str, str]]

UNSET = "(unset)"
#: Distinguishes our APT from the unrelated one of the TreeLLi/APT fork, whose keys are under COOP.
OUR_APT_KEY = "TRAINER.APT.NORM"
_COLUMN_KEYS = {
    *("DATASET.NAME", "DATASET.NUM_SHOTS", "DATASET.SUBSAMPLE_CLASSES"),
    *("MODEL.BACKBONE.NAME", "TRAINER.NAME"),
}
# The config reflects CoOp's own flags. A fork's flags may bypass it.
_COOP_FLAGS = {
    *("backbone", "config_file", "dataset_config_file", "eval_only", "head", "load_epoch"),
    *("model_dir", "no_train", "opts", "output_dir", "resume", "root", "seed", "source_domains"),
    *("target_domains", "trainer", "transforms"),
}
_INCIDENTAL_KEY = re.compile(
    r"(^|[._])(gpus?(_?ids?)?|devices?|port|workers|wandb.*|timestamp|(exp|run|job)_?(name|id)"
    r"|(local|global|node)_rank|(log|save|out|output|work)_?(dir|path|file))$",
    re.IGNORECASE,
)
# Dassl prints these nodes for every trainer, and no prompt learner reads them.
_DASSL_NODES = {
    *("CDAC", "CG", "CROSSGRAD", "DAEL", "DAELDG", "DDAIG", "DOMAINMIX", "ENTMIN", "FIXMATCH"),
    *("M3SDA", "MCD", "MEANTEA", "MEANTEACHER", "MIXMATCH", "MME", "SE"),
}
# These trainers read only their own node. Others may not: KgCoOp's weight is under COOP.
_SELF_CONTAINED = {
    *("APA", "APT", "APTPLUS", "COCOOP", "COOP", "GDA", "IVLP", "LINEARPROBE", "MAPLE"),
    *("PROMPTSRC", "VPT", "ZEROSHOTCLIP", "ZEROSHOTCLIP2"),
}
_SEED_IN_PATH = re.compile(r"seed[_-]?\d*(?![a-zA-Z])")
_FLAG = re.compile(r"\n([\w-]+):(.*)")
_TOP_LEVEL_KEY = re.compile(r"\n(?=\S)")
_CONFIG_END = re.compile(r"\n(?![\s*]|\w+:)")
_INDENT = re.compile(r"([ \t]+)\S")


class Values(NamedTuple):
    """The values of a header, or of a part of one."""

    #: Values that are not settings: the table's columns, the seed and the run's directories.
    fields: dict[str, str]
    settings: Settings
    #: Keys that hold a seed. In a whole header, only those that equal `SEED`.
    seeds: Settings


@lru_cache(maxsize=8192)
def mask_seed(path: str) -> str:
    """Return `path` with `seed*` for `seed1`, so that it is equal for all seeds."""
    return _SEED_IN_PATH.sub("seed*", path)


def parse_header(text: str, start: int, config_start: int, stop: int) -> tuple[Values, int]:
    """Return the values of the header in `text[start:stop]`, and the index of its end."""
    # Keys are sorted: SEED comes soon after OUTPUT_DIR, and the block's end soon after USE_CUDA.
    middle = max(config_start, text.find("\nOUTPUT_DIR:", config_start, stop))
    near_end = max(config_start, text.find("\nUSE_CUDA:", middle, stop))
    end = match.start() if (match := _CONFIG_END.search(text, near_end, stop)) else stop
    # Without these lines all seeds have the same header, which is then parsed only once.
    config_tail, output_dir = _remove_line(text[middle:end], "\nOUTPUT_DIR:")
    config_tail, seed = _remove_line(config_tail, "\nSEED:")
    flags, output_flag = _remove_line(text[start:config_start], "\noutput_dir:")
    flags, model_dir = _remove_line(_remove_line(flags, "\nseed:")[0], "\nmodel_dir:")
    fields, settings, seeds = _parse_blocks(flags, text[config_start:middle], config_tail)
    fields = dict(fields, seed=seed, output_dir=output_dir or output_flag, model_dir=model_dir)
    if seeds:  # forks copy the seed into keys of their own, which are then not settings
        seed_copies = frozenset(pair for pair in seeds if pair[1] == seed)
        settings, seeds = settings | (seeds - seed_copies), seed_copies
    return Values(fields, settings, seeds), end


def _remove_line(block: str, prefix: str) -> tuple[str, str]:
    """Return `block` without the line that starts with `prefix`, and that line's value."""
    before, _, after = block.partition(prefix)
    value, newline, rest = after.partition("\n")
    return before + newline + rest, value.strip()


@lru_cache(maxsize=256)
def _parse_blocks(flag_block: str, config_head: str, config_tail: str) -> Values:
    head, tail = _parse_nodes(config_head), _parse_nodes(config_tail)
    flags = dict(_FLAG.findall(flag_block))
    fields = head.fields | tail.fields
    fields |= {flag: flags.get(flag, "").strip() for flag in ("eval_only", "load_epoch")}
    settings, seeds = [], []
    for flag in flags.keys() - _COOP_FLAGS:
        value = mask_seed(flags[flag].strip())
        repeats_shots = "shot" in flag and value == fields.get("DATASET.NUM_SHOTS")
        if "seed" in flag:
            seeds.append((f"--{flag}", value))
        elif not (repeats_shots or _is_incidental(flag)):
            settings.append((f"--{flag}", value))
    all_settings = head.settings.union(tail.settings, settings)
    return Values(fields, all_settings, head.seeds.union(tail.seeds, seeds))


# Experiments share most of their nodes, so each level is cached.
@lru_cache(maxsize=256)
def _parse_nodes(block: str) -> Values:
    fields, settings, seeds = zip(*map(_parse_node, _TOP_LEVEL_KEY.split(block)))
    merged_fields = dict(chain.from_iterable(map(dict.items, fields)))
    return Values(merged_fields, frozenset().union(*settings), frozenset().union(*seeds))


@lru_cache(maxsize=1024)
def _is_incidental(key: str) -> bool:
    # A host leaves APTUNE.REVISION unresolved, so only the `Method revision` line counts.
    return key in INCIDENTAL_KEYS or key == "APTUNE.REVISION" or bool(_INCIDENTAL_KEY.search(key))


@lru_cache(maxsize=1024)
def _parse_node(node: str) -> Values:
    values = dict(_flatten_node("", node))
    fields = {key: values.pop(key) for key in _COLUMN_KEYS.intersection(values)}
    if "TRAINER.NAME" in fields:  # all keys are then under TRAINER
        trainer = strip_alias_prefix(fields["TRAINER.NAME"]).upper()
        is_known = trainer in _SELF_CONTAINED and (trainer != "APT" or OUR_APT_KEY in values)
        unused_nodes = _DASSL_NODES | _SELF_CONTAINED if is_known else _DASSL_NODES
        for key in list(values):
            name = key.split(".")[1].upper().replace("_", "")
            if name in unused_nodes and name != trainer:
                del values[key]
    seed_keys = [key for key in values if key.endswith("SEED")] if "SEED" in node else []
    seeds = frozenset((key, values.pop(key)) for key in seed_keys)
    return Values(fields, frozenset(values.items()), seeds)


@lru_cache(maxsize=8192)
def _flatten_node(prefix: str, node: str) -> list[tuple[str, str]]:
    """Return (dotted key, value) pairs. yacs leaves `{}: x` unquoted, so this is not YAML."""
    line, _, body = node.partition("\n")
    name, colon, value = line.partition(":")
    key, value = prefix + name.strip(), value.strip()
    if not value and (indent := _INDENT.search(body)):
        children = re.split(rf"\n{indent[1]}(?=\S)", f"\n{body}")[1:]
        return [leaf for child in children for leaf in _flatten_node(f"{key}.", child)]
    if not colon or _is_incidental(key):
        return []
    return [(key, value if key in _COLUMN_KEYS else mask_seed(value))]

"""Dassl trainers. Importing this package registers one for each method, with its config keys."""

from aptune.configs.defaults import extend_config
from aptune.methods import Method
from aptune.methods.registry import add_listener
from aptune.plugins import load_entry_points
from aptune.runs.naming import ALIAS_PREFIX
from aptune.third_party.seam import cfg_default, register_unless_taken
from aptune.trainers.base import BankTrainer

#: The trainer of each method. Each is also an attribute of this package, for subclassing.
TRAINERS: dict[str, type[BankTrainer]] = {}


def _register_trainer(method: type[Method]) -> None:
    name = method.name
    if name in TRAINERS:  # a redefinition, whose settings may differ
        cfg_default.TRAINER.pop(name.upper(), None)
    else:
        trainer = TRAINERS[name] = type(name, (BankTrainer,), {"method": name})
        register_unless_taken([trainer, type(ALIAS_PREFIX + name, (trainer,), {})])
    extend_config(cfg_default)


def __getattr__(name: str) -> type[BankTrainer]:
    if name not in TRAINERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return TRAINERS[name]


add_listener(_register_trainer)
load_entry_points()

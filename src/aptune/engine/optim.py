"""The optimizer and its learning rate schedule, as Dassl defines them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch

from aptune.errors import check_choice, require
from aptune.runs.config import Config


@dataclass(frozen=True)
class Schedule:
    """The learning rate as a function of the epoch alone, so there is no state to restore."""

    epochs: int
    lr: float
    decay: str = "cosine"
    milestones: tuple[int, ...] = ()
    gamma: float = 0.1
    warmup_epochs: int = 0
    warmup: str = "constant"
    warmup_lr: float = 0.0

    def __post_init__(self) -> None:
        require(self.epochs >= 0, f"OPTIM.MAX_EPOCH cannot be {self.epochs}")
        require(self.lr > 0, f"OPTIM.LR must be above 0, not {self.lr}")
        require(self.warmup_lr >= 0, f"the warm-up rate cannot be {self.warmup_lr}")
        check_choice("OPTIM.LR_SCHEDULER", self.decay, ("cosine", "single_step", "multi_step"))
        check_choice("OPTIM.WARMUP_TYPE", self.warmup, ("constant", "linear"))

    @classmethod
    def from_config(cls, config: Config) -> Self:
        warmup = config["OPTIM.WARMUP_TYPE"]
        return cls(
            config["OPTIM.MAX_EPOCH"],
            config["OPTIM.LR"],
            config["OPTIM.LR_SCHEDULER"],
            tuple(config["OPTIM.STEPSIZE"]),
            config["OPTIM.GAMMA"],
            max(config["OPTIM.WARMUP_EPOCH"], 0),
            warmup,
            config["OPTIM.WARMUP_CONS_LR" if warmup == "constant" else "OPTIM.WARMUP_MIN_LR"],
        )

    def compute_lr(self, epoch: int) -> float:
        """Return the learning rate of the zero-based `epoch`."""
        if epoch < self.warmup_epochs:
            is_ramp = self.warmup == "linear" and epoch > 0
            return self.lr * epoch / self.warmup_epochs if is_ramp else self.warmup_lr
        epoch -= self.warmup_epochs
        if self.decay == "cosine":
            return self.lr * (1 + math.cos(math.pi * epoch / self.epochs)) / 2
        if self.decay == "multi_step":
            return self.lr * self.gamma ** sum(0 <= step <= epoch for step in self.milestones)
        period = self.milestones[-1] if self.milestones else 0
        return self.lr * self.gamma ** (epoch // period if period > 0 else 0)


@dataclass(frozen=True)
class OptimizerSettings:
    name: str
    weight_decay: float
    momentum: float
    dampening: float = 0.0
    nesterov: bool = False
    betas: tuple[float, float] = (0.9, 0.999)

    def __post_init__(self) -> None:
        check_choice("OPTIM.NAME", self.name, ("sgd", "adam", "adamw"))
        require(
            self.weight_decay >= 0 and all(0 <= x < 1 for x in (self.momentum, *self.betas)),
            "OPTIM.WEIGHT_DECAY cannot be negative, and MOMENTUM and the betas lie in [0, 1)",
        )
        require(
            not self.nesterov or (self.momentum > 0 and self.dampening == 0),
            "OPTIM.SGD_NESTEROV needs a MOMENTUM and no SGD_DAMPNING",
        )

    @classmethod
    def from_config(cls, config: Config) -> Self:
        keys = ("NAME", "WEIGHT_DECAY", "MOMENTUM", "SGD_DAMPNING", "SGD_NESTEROV")
        values = [config[f"OPTIM.{key}"] for key in keys]
        values.append((config["OPTIM.ADAM_BETA1"], config["OPTIM.ADAM_BETA2"]))
        return cls(*values)

    def build_optimizer(self, parameters: Iterable[Any], lr: float) -> torch.optim.Optimizer:
        decay = self.weight_decay
        if self.name == "sgd":
            return torch.optim.SGD(
                parameters, lr, self.momentum, self.dampening, decay, self.nesterov, foreach=True
            )
        adam = torch.optim.Adam if self.name == "adam" else torch.optim.AdamW
        return adam(parameters, lr, self.betas, weight_decay=decay, foreach=True)

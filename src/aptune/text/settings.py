"""The settings of a text run. Importing this module does not import PyTorch."""

from dataclasses import dataclass, field, fields
from typing import Any

from aptune.errors import require

_POSITIVE = 1e-12


def _add_flag(default: Any, help_text: str, minimum: float = 0) -> Any:
    return field(default=default, metadata={"help": help_text, "minimum": minimum})


@dataclass(frozen=True)
class TextSettings:
    """Each field is also a flag of `aptune text run`. `layer` holds changes to `APASettings`."""

    encoder: str = _add_flag("sentence-transformers/all-MiniLM-L6-v2", "a model name or directory")
    describe: bool = _add_flag(False, "add each label's description or name to its prototype")
    marks: bool = _add_flag(False, "put markers around a relation's entities for the encoder")
    tune_layers: int = _add_flag(0, "the number of top encoder layers to train too")
    tune_lr: float = _add_flag(1e-4, "the learning rate of those layers", _POSITIVE)
    lr: float = _add_flag(1e-3, "the learning rate of the APA layer", _POSITIVE)
    epochs: int = _add_flag(10, "the maximum number of epochs in stage one")
    epoch_episodes: int = _add_flag(50, "episodes per epoch; an episode is one step", 1)
    train_ways: int = _add_flag(0, "train on 1-shot episodes of this many classes; 0 disables")
    warmup: int = _add_flag(1, "epochs of warm-up")
    patience: int = _add_flag(4, "stop after this many epochs without a gain on val; 0 disables")
    val_episodes: int = _add_flag(50, "validation episodes after each epoch", 1)
    adapt_steps: int = _add_flag(0, "steps of stage two, on each test episode's support set")
    adapt_lr: float = _add_flag(1e-4, "the learning rate of stage two", _POSITIVE)
    episodes: int = _add_flag(500, "test episodes", 1)
    split: int = _add_flag(0, "the seed that divides the classes into train, val and test")
    synonyms: str = _add_flag("", "augment with synonyms from this WordNet directory")
    translator: str = _add_flag("", "augment by back-translation: a T5 model, or two models as A,B")
    language: str = _add_flag("German", "the language that a T5 model translates to")
    augmented: int = _add_flag(500, "the number of training sentences to back-translate", 1)
    linear_head: bool = _add_flag(False, "a fixed linear head in place of prototypes (an ablation)")
    layer: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(self.train_ways != 1, "--train-ways must be 0, or at least 2")
        for spec in fields(self):
            if isinstance(value := getattr(self, spec.name), (int, float)):
                flag, minimum = spec.name.replace("_", "-"), spec.metadata["minimum"]
                bound = "above 0" if minimum == _POSITIVE else f"at least {minimum}"
                require(value >= minimum, f"--{flag} must be {bound}, not {value}")


#: `paper` is a frozen encoder without descriptions, and `best` is what we recommend.
RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "best": {
        **{"describe": True, "marks": True, "tune_layers": 6, "tune_lr": 2e-4},
        **{"train_ways": 12, "epoch_episodes": 20, "val_episodes": 25},
    },
}
#: The paper's schedule.
FULL_SCHEDULE: dict = {"lr": 1e-4, "epochs": 1000, "warmup": 10, "patience": 20, "episodes": 1000}

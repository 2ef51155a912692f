"""Fast few-shot image classification on frozen CLIP."""

__all__ = ["AptuneError", "Classifier"]
__version__ = "0.1.0"

from aptune.errors import AptuneError
lazy from aptune.classifier import Classifier

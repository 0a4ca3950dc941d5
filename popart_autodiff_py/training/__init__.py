"""From a forward-only model to a trained one."""

from .losses import Loss
from .optimizers import SGD, Adam, AdamW
from .trainer import Trainer

__all__ = ["SGD", "Adam", "AdamW", "Loss", "Trainer"]

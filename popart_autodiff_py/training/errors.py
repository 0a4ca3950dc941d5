"""What training raises, and the checks of its numeric settings."""

import math
import numbers
from typing import Any

from ..errors import AutodiffError


class TrainingError(AutodiffError):
    """Settings that cannot be trained with, or a run that cannot go on."""


class DataError(TrainingError):
    """Data that does not fit the model."""


class CheckpointError(TrainingError):
    """A checkpoint that cannot be read, or that belongs to another run."""


def require_number(name: str, value: Any, below: float = math.inf, positive: bool = False) -> None:
    if (
        not isinstance(value, numbers.Real)
        or not 0 <= float(value) < below
        or (positive and not value)
    ):
        bounds = "above 0" if positive else "of at least 0"
        bounds += f" and below {below}" if below < math.inf else ""
        raise TrainingError(f"{name} must be a number {bounds}, not {value!r}")


def require_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise TrainingError(f"{name} must be an integer of at least {least}, not {value!r}")

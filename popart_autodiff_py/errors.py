"""Everything that the package raises or warns of."""

import difflib
import math
import numbers
import sys
import warnings
from typing import Any, Iterable, Optional


class AutodiffError(Exception):
    """The base of every error. `pass_name` is the pass that raised it, if one did."""

    pass_name: Optional[str] = None

    def __str__(self) -> str:
        message = super().__str__()
        return f"[{self.pass_name}] {message}" if self.pass_name else message


class ModelError(AutodiffError):
    """A model that cannot be read, written or understood."""


class SelectionError(AutodiffError):
    """An argument that names the wrong thing, or asks for a derivative that does not exist."""


class UnsupportedError(AutodiffError):
    """A valid model that holds something with no derivative here."""


class RuleError(AutodiffError):
    """A gradient rule that failed or returned the wrong thing."""


class PassError(AutodiffError):
    """A pass that failed, or whose contract was not met."""


class SessionError(AutodiffError):
    """A model or feeds that the device cannot run."""


class TrainingError(AutodiffError):
    """Settings that cannot be trained with, or a run that cannot go on."""


class AutodiffWarning(UserWarning):
    """Something that is allowed, and probably not what was meant."""


def require_number(name: str, value: Any, below: float = math.inf, positive: bool = False) -> None:
    if (
        not isinstance(value, numbers.Real)
        or not 0 <= float(value) < below
        or (positive and not value)
    ):
        bounds = "above 0" if positive else "of at least 0"
        bounds += f" and below {below}" if below < math.inf else ""
        raise TrainingError(f"{name} must be a number {bounds}, not {value!r}")


def counted(count: int, noun: str) -> str:
    """Gives "1 weight" or "2,000 weights"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, after a space, that offers the nearest known names; empty if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def warn_caller(message: str) -> None:
    """Warns at the line that called into the package, however deep the call has gone."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, AutodiffWarning, stacklevel=level)

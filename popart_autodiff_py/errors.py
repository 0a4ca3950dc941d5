"""Everything that the package raises or warns of."""

import difflib
from typing import Iterable, Optional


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


class AutodiffWarning(UserWarning):
    """Something that is allowed, and probably not what was meant."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, after a space, that offers the nearest known names; empty if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""

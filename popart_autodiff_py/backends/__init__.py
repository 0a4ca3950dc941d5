"""Running a model."""

from .session import Session

__all__ = ["Session"]

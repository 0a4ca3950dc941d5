"""What a training step will cost, before anything is compiled."""

from .estimate import explain
from .report import Explanation

__all__ = ["Explanation", "explain"]

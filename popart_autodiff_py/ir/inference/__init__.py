"""The types of one op's outputs: ONNX's inference, then ours for symbols and small contents."""

from . import contents, sequences, shapes, windows  # noqa: F401  (they register themselves)
from .engine import Inference
from .signature import Signature, infers

__all__ = ["Inference", "Signature", "infers"]

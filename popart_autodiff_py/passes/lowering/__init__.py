"""Lowering for PopART, the validator of its rules, and the way back to standard ONNX."""

# Importing these registers their rewrites.
from . import elementwise, indexing, layers, layout, reductions, resize, windows  # noqa: F401
from .limits import why_gradient_cannot_lower
from .pipeline import lower_for_popart
from .portable import portable
from .validation import validate

__all__ = ["lower_for_popart", "portable", "validate", "why_gradient_cannot_lower"]

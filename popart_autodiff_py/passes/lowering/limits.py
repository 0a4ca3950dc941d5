"""Which ops have gradients that PopART cannot run, for the table of operators."""

from typing import Dict, Optional

_REASONS: Dict[str, str] = {}


def why_gradient_cannot_lower(domain: str, op_type: str) -> Optional[str]:
    """The reason, or None if the gradient lowers wherever shapes and settings are static."""
    return _REASONS.get(f"{domain}.{op_type}" if domain else op_type)

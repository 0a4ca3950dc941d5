"""What the core is told about each type of op, apart from its gradient."""

from typing import Optional

import onnx

GRAPHCORE = "ai.graphcore"
DETACH = (GRAPHCORE, "Detach")
#: Begins the doc string of a function that was renamed on export. Its first name follows.
USE_OF = "popart-autodiff: a use of "

_RANDOM = frozenset(
    {
        *("Bernoulli", "Dropout", "Multinomial"),
        *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    }
)
_VIEWS = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})
_CALLS = frozenset({("", "If"), ("", "Loop"), ("", "Scan"), (GRAPHCORE, "Call")})


def is_call(domain: str, op_type: str) -> bool:
    """Whether gradients flow through it as through its graphs. They do for any function too."""
    return (domain, op_type) in _CALLS


def is_standard(domain: str, op_type: str) -> bool:
    return onnx.defs.has(op_type, domain)


def is_random(domain: str, op_type: str) -> bool:
    return op_type in _RANDOM or (bool(domain) and "Dropout" in op_type)


def modified_input(domain: str, op_type: str) -> Optional[int]:
    is_in_place = domain == GRAPHCORE and op_type.endswith(("Inplace", "VarUpdate"))
    return 0 if is_in_place else None


def viewed_input(domain: str, op_type: str) -> Optional[int]:
    return 0 if not domain and op_type in _VIEWS else modified_input(domain, op_type)

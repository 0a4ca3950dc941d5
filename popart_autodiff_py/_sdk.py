"""Finds the Poplar SDK's `popart`, which must be imported before `onnx` is.

This module runs before any other of the package, so it imports none that needs `onnx`.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any, NamedTuple

_SDK_NAMES = ("DataFlow", "DeviceManager", "InferenceSession", "PyStepIO", "SessionOptions")
_ENABLE = "run `source <sdk>/enable` from Graphcore's Poplar SDK"
_ONNX_FIRST = (
    "PopART cannot be imported after onnx; put `import popart_autodiff_py` or `import popart` "
    "above the first import of onnx, or of anything that imports it"
)


class Sdk(NamedTuple):
    """`popart`, or else the `problem` and its remedy."""

    popart: Any = None
    problem: str = ""
    #: Whether the SDK is there, usable or not.
    installed: bool = False


#: Why the SDK's import failed. A second try would only blame the order of imports.
_failure = ""


def find() -> Sdk:
    """Imports the SDK's `popart`. Another package of that name is never run."""
    global _failure
    module = sys.modules.get("popart")
    if module is None:
        spec = importlib.util.find_spec("popart")
        if spec is None or spec.origin is None:  # A bare folder has no origin.
            return Sdk(problem=f"PopART was not found; {_ENABLE}")
        if not _loads_popart_core(Path(spec.origin)):
            return _stranger(spec.origin)
        if _failure or "onnx" in sys.modules:
            return Sdk(problem=_failure or _ONNX_FIRST, installed=True)
        try:
            module = importlib.import_module("popart")
        except Exception as error:  # A wrong Python is a RuntimeError, a lost library another.
            reason = " ".join(str(error).split())
            _failure = f"PopART failed to import ({reason}); use the SDK's Python, and {_ENABLE}"
            return Sdk(problem=_failure, installed=True)
    if not all(hasattr(module, name) for name in _SDK_NAMES):
        return _stranger(getattr(module, "__file__", None))
    return Sdk(module, installed=True)


def _loads_popart_core(source: Path) -> bool:
    try:
        return b"popart_core" in source.read_bytes()
    except OSError:
        return False


def _stranger(origin: Any) -> Sdk:
    return Sdk(
        problem=f"the `popart` at '{origin}' is not Graphcore's; uninstall it, and {_ENABLE}"
    )

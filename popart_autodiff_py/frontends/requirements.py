"""What the front ends need, with a message that says how to get what is missing."""

from __future__ import annotations

import importlib
from types import ModuleType

from ..errors import AutodiffError


def import_from_torch_extra(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise AutodiffError(
            f"This needs {package}, which could not be imported ({error}). "
            'Install it with: pip install ".[torch]"'
        ) from error


def import_poptorch() -> ModuleType:
    remedy = "Enable the Poplar SDK and install the poptorch wheel in it, or use from_torch."
    try:
        poptorch = importlib.import_module("poptorch")
    except ImportError as error:
        raise AutodiffError(f"poptorch could not be imported ({error}). {remedy}") from error
    if not hasattr(poptorch, "inferenceModel"):
        raise AutodiffError(f"The installed poptorch is not Graphcore's ({poptorch}). {remedy}")
    return poptorch


def require_module(module: object) -> None:
    if not isinstance(module, import_from_torch_extra("torch").nn.Module):
        raise AutodiffError(
            f"Expected a torch.nn.Module, and got {type(module).__name__}. "
            "If that wraps a module, as a PopTorch executor does, pass the module inside it."
        )

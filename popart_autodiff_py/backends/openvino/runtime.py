"""Imports OpenVINO so that it sends no telemetry, and asks what it can do on this CPU."""

import functools
import importlib
import sys
from typing import Any, Dict, Optional

from ...errors import SessionError

#: `import openvino` imports this converter if it can, and that sends a usage event.
_CONVERTER = "openvino.tools.ovc"


@functools.lru_cache(maxsize=None)
def openvino() -> Any:
    """Gives the `openvino` module. A program can still import the converter by its own name."""
    hides = _CONVERTER not in sys.modules
    if hides:
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        raise SessionError(
            "runtime='openvino' and precision='bfloat16' need OpenVINO, on Python 3.11 or later: "
            f"pip install 'popart-autodiff[openvino]' ({error})"
        ) from None
    finally:
        if hides:
            del sys.modules[_CONVERTER]


@functools.lru_cache(maxsize=None)
def core() -> Any:
    return openvino().Core()


def compiled(graph: Any, threads: Optional[int] = None) -> Any:
    """Compiles an `openvino.Model` to run in the types that it states.

    Left to itself, OpenVINO runs every op in the CPU's narrowest float, and quantises activations.
    """
    config: Dict[str, Any] = {
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "NUM_STREAMS": "1",
        "ENABLE_CPU_PINNING": False,  # Ranks and other programs would be pinned to the same cores.
        "INFERENCE_NUM_THREADS": threads or 0,
    }
    try:
        return core().compile_model(graph, "CPU", config)
    except RuntimeError as error:
        if "TokenizeSnippets" not in str(error):
            raise
    # Its generator of fused kernels fails on a few graphs, which run without it.
    return core().compile_model(graph, "CPU", {**config, "SNIPPETS_MODE": "DISABLE"})


def has_bfloat16_instructions() -> bool:
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def product_types(compiled_model: Any) -> Dict[str, str]:
    """Gives the type in which each product and convolution runs, by the name of its node."""
    kinds = ("MatMul", "FullyConnected", "Convolution", "Deconvolution")
    return {
        node.get_friendly_name(): node.get_rt_info()["runtimePrecision"].astype(str)
        for node in compiled_model.get_runtime_model().get_ordered_ops()
        if node.get_rt_info()["layerType"].astype(str) in kinds
    }

"""Runs the products and convolutions of an OpenVINO graph in bfloat16, and nothing else.

OpenVINO's own precision hint would round everything: sums, normalisations, counts and positions.
"""

import functools
import math
from typing import Any, Dict, Optional, Set

from . import runtime

_PRODUCTS = {
    "Convolution",
    "ConvolutionBackpropData",
    "GroupConvolution",
    "GroupConvolutionBackpropData",
    "MatMul",
}
_VIEWS = {"Broadcast", "Convert", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
#: The ops that only move the elements of their first input, and so commute with rounding.
_MOVES = {"Gather", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def autocast(graph: Any) -> None:
    """Rounds the factors of each product, in the graph and in the bodies of its ops.

    A tensor is moved while it is narrow. Its conversion then lies beside the arithmetic that makes
    or reads it, with which OpenVINO fuses it.
    """
    ov = runtime.openvino()
    #: The bfloat16 form of each float32 value that has one.
    narrow: Dict[Any, Any] = {}
    #: The values that are only a widening of that form.
    widened: Set[Any] = set()

    def rounded(value: Any) -> Any:
        if value not in narrow:
            node = value.get_node()
            is_moved = node.get_type_name() in _MOVES and _reads_all(node)
            found = moved(node) if is_moved else ov.opset13.convert(value, ov.Type.bf16)
            narrow[value] = found.output(0)
        return narrow[value]

    def moved(node: Any) -> Any:
        kind, (data, *rest) = node.get_type_name(), node.input_values()
        if kind == "Pad":
            rest[2:] = map(rounded, rest[2:])
        factory = ov.utils.node_factory.NodeFactory(node.get_type_info().version_id)
        return factory.create(kind, [rounded(data), *rest], node.get_attributes())

    def widen(result: Any, readers: Any) -> None:
        wide = ov.opset13.convert(result, ov.Type.f32).output(0)
        narrow[wide] = result
        widened.add(wide)
        for reader in readers:
            reader.replace_source_output(wide)

    for node in graph.get_ordered_ops():
        kind = node.get_type_name()
        if kind == "If":
            autocast(node.get_then_body())
            autocast(node.get_else_body())
        elif kind in ("Loop", "TensorIterator"):
            autocast(node.get_function())
        elif kind in _MOVES and kind != "Pad" and node.input_value(0) in widened:
            widen(moved(node).output(0), node.output(0).get_target_inputs())
        elif kind in _PRODUCTS and node.get_output_element_type(0) == ov.Type.f32:
            factors = node.input_values()[:2]
            if any(map(_holds_integers, factors)) or _is_outer_product(node):
                continue
            readers = node.output(0).get_target_inputs()
            for slot, factor in enumerate(factors):
                node.input(slot).replace_source_output(rounded(factor))
            node.validate_and_infer_types()
            widen(node.output(0), readers)
    graph.validate_nodes_and_infer_types()


def _reads_all(node: Any) -> bool:
    """Whether it gives as many elements as it is given, as a look-up in a table does not."""
    shapes = node.get_input_partial_shape(0), node.get_output_partial_shape(0)
    if node.get_type_name() != "Gather":
        return True
    return all(x.is_static for x in shapes) and (
        math.prod(shapes[0].to_shape()) <= math.prod(shapes[1].to_shape())
    )


def _holds_integers(value: Any) -> bool:
    """Whether it is cast from integers, such as positions, of which bfloat16 holds only 256."""
    while value.get_node().get_type_name() in _VIEWS:
        value = value.get_node().input_value(0)
    held = value.get_element_type()
    return held.is_integral() and held.bitwidth > 8


def _is_outer_product(node: Any) -> bool:
    """It has no sum to speed up, and rotary embeddings make their angles so."""
    shape = node.get_input_partial_shape(0)
    if node.get_type_name() != "MatMul" or shape.rank.is_dynamic:
        return False
    summed = shape[-2 if node.get_attributes()["transpose_a"] and len(shape) > 1 else -1]
    return summed.is_static and summed.get_length() == 1


@functools.lru_cache(maxsize=None)
def shortfall() -> Optional[str]:
    """Says what OpenVINO does in place of bfloat16 instructions, on a CPU that has none."""
    ov = runtime.openvino()
    factors = [ov.opset13.parameter([16, 16], ov.Type.f32) for _ in range(2)]
    probe = ov.Model([ov.opset13.matmul(*factors, False, False)], factors)
    autocast(probe)
    rounds = "bf16" in runtime.product_types(runtime.compiled(probe, 1)).values()
    # It lists the instructions even where ONEDNN_MAX_CPU_ISA keeps it from them.
    if rounds and runtime.has_bfloat16_instructions():
        return None
    instead = (
        "emulates them, which rounds as bfloat16 does and is far slower than float32"
        if rounds
        else "computes in float32"
    )
    return f"this CPU has no bfloat16 instructions (AVX512-BF16 or AMX), so OpenVINO {instead}"

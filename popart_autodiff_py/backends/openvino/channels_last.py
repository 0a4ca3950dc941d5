"""Keeps the images of a backward pass with their channels last, from one convolution to the next.

OpenVINO's convolutions and our matrix products both want that layout, and it would transpose an
image before and after each of them. Every op that is rewritten here ends in a Transpose back to the
model's layout, which the next one looks through.
"""

from typing import Optional

from ... import _core
from ...core import Graph, Phase
from ...ir import arrays
from ...ir.builder import Value, emit, ops
from ...ir.inference import Inference
from ...ir.op_view import OpView, Replacement, rewrite
from ...opdefs.batching.elementwise import BROADCASTING, UNARY
from . import convolutions
from .convolutions import channels_last, have_fixed_sizes, transposed_image

_ELEMENTWISE = {*UNARY, *BROADCASTING, "Clip"}
_REDUCTIONS = ("ReduceMean", "ReduceSum")
_WINDOWED = ("AveragePool", "Conv", "ConvTranspose", "MaxPool")


def _last(x: Value, rank: int) -> Value:
    """Gives what broadcasts with channels-last images as `x` does with the model's."""
    if set(x.shape) <= {1}:
        return x
    first, channels, *sizes = shape = (1,) * (rank - x.rank) + x.shape
    source = transposed_image(x) if x.rank == rank else None
    if source is not None:
        return source
    if channels == 1 or set(sizes) == {1}:
        return arrays.reshape(x, [first, *sizes, channels])
    return arrays.move_axis(arrays.reshape(x, shape), 1, -1)


def _first(x: Value) -> Value:
    return arrays.move_axis(x, -1, 1)


def _axis(axis: int, rank: int) -> int:
    return (0, rank - 1, *range(1, rank - 1))[axis]


def _windowed(op: OpView) -> Replacement:
    """OpenVINO's own kernel reads and writes that layout, so it drops these Transposes."""
    found = convolutions.forward(op) if op.op_type == "Conv" else None
    if found is not None or op.num_outputs > 1:
        return found
    return _first(arrays.move_axis(emit(op.op_type, op.inputs, **op.attrs)[0], 1, -1))


def _reduced(op: OpView, x: Value) -> Optional[Value]:
    if op.op_type == "GlobalAveragePool":
        return arrays.reshape(arrays.reduce_mean(x, range(1, x.rank - 1)), op.y.shape)
    axes = None if op.input(1) is None else op.inputs[1].constant
    if axes is None or not axes.size:
        return None
    moved = sorted(_axis(axis, x.rank) for axis in axes.flat)
    found = emit(op.op_type, (x, moved), keepdims=1)[0]
    is_in_order = found.shape[-1] == 1 or set(found.shape[1:-1]) == {1}
    return arrays.reshape(found if is_in_order else _first(found), op.y.shape)


def _normalised(op: OpView, x: Value) -> Optional[Value]:
    if op.attrs["training_mode"]:
        return None
    wide = arrays.widen(x)
    scale, bias, mean, variance = (arrays.cast(each, wide.dtype) for each in op.inputs[1:])
    found = (wide - mean) * (scale / ops.Sqrt(variance + op.attrs["epsilon"])) + bias
    return _first(arrays.cast(found, x.dtype))


def _moved(op: OpView) -> Replacement:
    given = [x for x in op.inputs if x is not None]
    if op.op.domain or not (op.has_output(0) and have_fixed_sizes(op.y, *given)):
        return None
    if op.op_type in _WINDOWED:
        return _windowed(op)
    rank = op.y.rank
    if op.op_type in (*_ELEMENTWISE, "Concat"):
        if not any(x.rank == rank and transposed_image(x) is not None for x in given):
            return None
        if op.op_type == "Concat":
            images = map(channels_last, given)
            return _first(ops.Concat(*images, axis=_axis(op.attrs["axis"], rank)))
        inputs = [None if x is None else _last(x, rank) for x in op.inputs]
        return _first(emit(op.op_type, inputs, **op.attrs)[0])
    source = transposed_image(op.x) if given else None
    if source is None:
        return None
    if op.op_type == "Transpose":
        perm = op.attrs.get("perm") or range(rank)[::-1]
        return arrays.transpose(source, [_axis(axis, rank) for axis in perm])
    if op.op_type == "Split" and all(map(op.has_output, range(op.num_outputs))):
        attrs = {**op.attrs, "axis": _axis(op.attrs["axis"], rank)}
        return list(map(_first, emit("Split", (source, op.input(1)), op.num_outputs, **attrs)))
    if op.op_type == "Pad" and op.input(3) is None and op.inputs[1].constant is not None:
        pads = op.inputs[1].constant.reshape(2, rank)[:, [0, *range(2, rank), 1]]
        return _first(ops.Pad(source, pads.ravel(), op.input(2), **op.attrs))
    if op.op_type == "BatchNormalization":
        return _normalised(op, source)
    return _reduced(op, source) if op.op_type in (*_REDUCTIONS, "GlobalAveragePool") else None


def keep_channels_last(graph: Graph, inference: Inference) -> None:
    """Leaves a graph with no backward pass to OpenVINO, whose fusions suit that."""
    if not _core.ops_of_type(graph, {"Conv", "ConvTranspose"}):
        return
    schedule = graph.schedule()
    for op in schedule if any(op.phase == Phase.Backward for op in schedule) else ():
        rewrite(op, inference, _moved)
    _core.remove_dead(graph)

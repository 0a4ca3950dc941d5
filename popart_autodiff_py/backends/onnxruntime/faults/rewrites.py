"""The same values from ops that ONNX Runtime gets right."""

import functools
from typing import Callable, List

from ....core import Op
from ....ir import arrays, control_flow, types
from ....ir.builder import Value, building, constant, emit, ops
from ....ir.inference import Inference
from ....ir.op_view import OpView, Replacement, decomposed, rewrite
from ....ir.provenance import stamping
from ....opdefs import windows
from ....opdefs.indexing import row_indices
from .patterns import emptied_axes, may_be_transposed


def _replacing(replacement: Callable[[OpView], Replacement]) -> Callable[[Op, Inference], object]:
    return functools.partial(rewrite, replacement=replacement)


decompose = _replacing(decomposed)
remove = _replacing(lambda op: op.x)


def name(op: Op, inference: Inference) -> None:
    op.name = op.label


@_replacing
def read_mask(op: OpView) -> Replacement:
    y, mask = emit("Dropout", op.inputs, 2, **op.attrs)
    return ops.Where(mask, y, 0), mask


@_replacing
def scatter_by_elements(op: OpView) -> Replacement:
    x, indices, updates = op.inputs
    depth, sizes = x.rank + indices.rank - 1 - updates.rank, x.dims
    indices = indices.assume(indices.type._replace(shape=(*indices.shape[:-1], depth)))
    rows, width = row_indices(x, indices), arrays.product(sizes[depth:])
    values = arrays.reshape(arrays.widen(updates), [rows.dim(0), width])
    spread = arrays.expand_like(arrays.unsqueeze(rows, [1]), values)
    table = arrays.reshape(arrays.widen(x), [arrays.product(sizes[:depth]), width])
    table = ops.ScatterElements(table, spread, values, reduction=op.attrs["reduction"])
    return arrays.cast(arrays.reshape_like(table, x), x.dtype)


@_replacing
def reduce_over_spare_axis(op: OpView) -> Replacement:
    """Axes that are known to be none need no reduction. Others gain a new axis of size 1."""
    elementwise, given, keepdims = decomposed(op), op.input(1), op.attrs["keepdims"]
    if elementwise is not None:
        return elementwise
    axes = [0] if given is None else [0, given + arrays.cast(given >= 0, types.INT64)]
    y = emit(op.op_type, (ops.Unsqueeze(op.x, [0]), axes), keepdims=keepdims)[0]
    return ops.Squeeze(y, [0]) if keepdims else y


@_replacing
def zeros(op: OpView) -> Replacement:
    """The decomposition gives only the shape: on 1.19 a MatMul over nothing writes no result."""
    result = decomposed(op)
    assert isinstance(result, Value)
    return arrays.zeros_like(result)


def count_axes_from_start(op: Op, inference: Inference) -> None:
    x, axes = OpView(op).inputs
    with stamping(op.graph.ir, op), building(op.graph, inference):
        axes = axes % x.rank if axes.constant is None else constant(axes.constant % x.rank)
    op.inputs = [x.tensor, axes.tensor]


def reverse_at_least_one(op: Op, inference: Inference) -> None:
    x, lengths = OpView(op).inputs
    with stamping(op.graph.ir, op), building(op.graph, inference):
        lengths = ops.Where(ops.Equal(lengths, 0), 1, lengths)
    op.inputs = [x.tensor, lengths.tensor]


def _factors(op: OpView) -> List[Value]:
    flags = (op.attrs.get(name) for name in ("transA", "transB"))
    pairs = zip(op.inputs, flags)
    return [arrays.swap_axes(x, -1, -2) if flag and x.rank > 1 else x for x, flag in pairs]


def _empty_product(op: OpView) -> Value:
    """The same product, with one more term that is zero."""
    a, b = _factors(op)
    a, b = (arrays.pad_axis(x, axis, 0, 1) for x, axis in ((a, -1), (b, max(b.rank - 2, 0))))
    bias = op.input(2)
    return a @ b if bias is None else a @ b + bias * op.attrs["beta"]


pad_empty_factors = _replacing(_empty_product)


@_replacing
def branch_on_empty_factors(op: OpView) -> Replacement:
    def product() -> List[Value]:
        return emit(op.op_type, op.inputs, [op.y.type], **op.attrs)

    is_empty = ops.Equal(ops.Size(op.x), 0)
    return control_flow.cond(is_empty, lambda: [_empty_product(op).assume(op.y.type)], product)


@_replacing
def slice_before_expand(op: OpView) -> Replacement:
    axes = emptied_axes(op.op)
    return ops.Expand(ops.Slice(op.x, [0] * len(axes), [0] * len(axes), axes), op.inputs[1])


@_replacing
def hide_from_folding(op: OpView) -> Replacement:
    """A Loop is never folded, even one that does not run."""
    return ops.Optional(*control_flow.loop(0, [op.x], lambda _, x: ([x], [])))


@_replacing
def cos_by_sin(op: OpView) -> Replacement:
    half = ops.Sin(op.x * 0.5)
    return 1 - 2 * half * half


@_replacing
def multiply_by_column(op: OpView) -> Replacement:
    return ops.Squeeze(op.x @ ops.Unsqueeze(op.inputs[1], [1]), [-1])


def _blocked(x: Value) -> Value:
    """A view of `x` that no Transpose is moved through. Reshapes alone would be merged with it."""
    return arrays.reshape(ops.Flatten(x, axis=0), arrays.shape_of(x)).assume(x.type)


@_replacing
def block_transposed_factors(op: OpView) -> Replacement:
    return ops.MatMul(*(_blocked(x) if may_be_transposed(x.tensor) else x for x in op.inputs))


@_replacing
def block_first_input(op: OpView) -> Replacement:
    return emit(op.op_type, [_blocked(op.x), *op.inputs[1:]], [op.y.type], **op.attrs)


@_replacing
def block_from_opset_21(op: OpView) -> Replacement:
    """Keeps a dequantisation from being moved through the op. Before that opset, it may be."""
    if op.opset < 21:
        return None
    outputs = [op.output(slot).type for slot in range(op.num_outputs)]
    return emit(op.op_type, [_blocked(op.x), *op.inputs[1:]], outputs, **op.attrs)


@_replacing
def pad_after_transposed_conv(op: OpView) -> Replacement:
    attrs, bias = dict(op.attrs), op.input(2)
    extra = attrs.pop("output_padding")
    count = len(extra)
    pads = attrs.pop("pads", None) or [0] * 2 * count
    whole = ops.ConvTranspose(*op.inputs[:2], **attrs)
    after = [size - crop for size, crop in zip(extra, pads[count:])]
    y = windows.fit(whole, [-crop for crop in pads[:count]], after)
    return y if bias is None else y + ops.Unsqueeze(bias, list(range(1, count + 1)))

"""Ways round what the WebGPU provider of ONNX Runtime 1.27 fails on, or silently gets wrong."""

from ....ir import arrays, dims, types
from ....ir.builder import emit, ops
from ....ir.op_view import OpView, Replacement
from ....opdefs.views import positions


def product_of_matrices(op: OpView) -> Replacement:
    """A MatMul whose vectors are made a row and a column."""
    a, b = op.inputs
    if a.type.shape is None or b.type.shape is None or min(a.rank, b.rank) > 1:
        return None
    axes = [-2] * (a.rank == 1) + [-1] * (b.rank == 1)
    a, b = (ops.Unsqueeze(x, [axis]) if x.rank == 1 else x for x, axis in ((a, 0), (b, 1)))
    return ops.Squeeze(a @ b, axes)


def backward_slice_by_gather(op: OpView) -> Replacement:
    """A Slice that may step backwards. The CPU slices the positions, since they are int64."""
    x, starts, ends, axes, steps = (op.input(slot) for slot in range(5))
    assert x is not None
    if steps is None or (steps.constant is not None and (steps.constant > 0).all()):
        return None
    chosen = None if axes is None else axes.constant
    if chosen is None or x.type.shape is None:
        return ops.Gather(ops.Reshape(x, [-1]), ops.Slice(positions(x), *op.inputs[1:]))
    for k, axis in enumerate(map(int, chosen)):
        start, end, step = (ops.Gather(each, [k]) for each in (starts, ends, steps))
        taken = ops.Slice(arrays.arange(x.dim(axis)), start, end, None, step)
        x = ops.Gather(x, taken, axis=axis)
    return x


def with_equal_ranks(op: OpView) -> Replacement:
    """A binary op whose shorter operand may face an inner axis of size 1, where WebGPU fails."""
    if any(x.type.shape is None or x.type.dtype == types.INT64 for x in op.inputs):
        return None
    short, long = sorted(op.inputs, key=lambda x: x.rank)
    if not 0 < short.rank < long.rank - 1:
        return None
    faced = long.shape[-short.rank - 1]
    if isinstance(faced, int) and faced != 1:
        return None
    operands = [arrays.unsqueeze(x, range(long.rank - x.rank)) for x in op.inputs]
    return emit(op.op_type, operands, [op.y.type])[0]


def with_spare_channel(op: OpView) -> Replacement:
    """A ConvTranspose, which is wrong where groups of an even size each give one channel."""
    (x, w), bias, groups = op.inputs[:2], op.input(2), op.attrs["group"]
    if groups == 1 or w.type.shape is None:
        return None
    is_odd = isinstance(w.shape[0], int) and w.shape[0] // groups % 2
    if is_odd or not (w.shape[1] in (1, None) or isinstance(w.shape[1], dims.Symbol)):
        return None
    y, width = ops.ConvTranspose(x, arrays.pad_axis(w, 1, 0, 1), **op.attrs), w.dim(1)
    batch, _, *sizes = y.dims
    kept = arrays.slice_axis(arrays.reshape(y, [batch, groups, width + 1, *sizes]), 2, 0, width)
    y = arrays.reshape(kept, [batch, width * groups, *sizes])
    return y if bias is None else y + arrays.along(bias, 1, y.rank)


def summed_in_float32(op: OpView) -> Replacement:
    """A reduction of float16, which the provider adds up in float16."""
    if op.x.type.dtype != types.FLOAT16:
        return None
    wide = emit(op.op_type, [arrays.widen(op.x), *op.inputs[1:]], **op.attrs)[0]
    return arrays.cast(wide, types.FLOAT16)


def shifted_log_sum_exp(op: OpView) -> Replacement:
    """The provider does not take out the maximum first, and overflows from 89 on."""
    if op.x.type.shape is not None and 0 in op.x.shape:
        return None
    x, axes = op.x, op.input(1)
    top = ops.ReduceMax(x, axes, **{**op.attrs, "keepdims": 1})
    top = ops.Where(ops.Abs(top) < float("inf"), top, 0)
    total = ops.ReduceSum(ops.Exp(x - top), axes, **op.attrs)
    return ops.Log(total) + arrays.reshape_like(top, total)


def cropped_before_padding(op: OpView) -> Replacement:
    """A Pad that copies from its input, where the provider would copy what is cropped away."""
    (x, pads), axes, mode = op.inputs[:2], op.input(3), op.attrs["mode"]
    if mode == "constant" or (pads.constant is not None and (pads.constant >= 0).all()):
        return None
    added = ops.Where(pads > 0, pads, 0)
    cropped = emit("Pad", (x, pads - added, None, axes))[0]
    return emit("Pad", (cropped, added, None, axes), [op.y.type], mode=mode)


def unless_empty(op: OpView) -> Replacement:
    """The provider's Softmax divides by an empty axis, which ends the process."""
    return op.x if 0 in (op.x.type.shape or ()) else None


def layer_norm_in_two_passes(op: OpView) -> Replacement:
    """The provider takes the variance from the mean square, which loses it under a large mean."""
    if op.x.type.shape is None or op.attrs["stash_type"] != types.FLOAT:
        return None
    x, bias, axes = arrays.widen(op.x), op.input(2), range(op.attrs["axis"] % op.x.rank, op.x.rank)
    mean = arrays.reduce_mean(x, axes, keepdims=True)
    centred = x - mean
    variance = arrays.reduce_mean(centred * centred, axes, keepdims=True)
    inverse = ops.Reciprocal(ops.Sqrt(variance + op.attrs["epsilon"]))
    y = arrays.cast(centred * inverse, op.x.dtype) * op.inputs[1]
    return [y if bias is None else y + bias, mean, inverse][: op.num_outputs]


def and_by_product(op: OpView) -> Replacement:
    """An And that may broadcast, where the provider takes one element for four."""
    a, b = op.inputs
    if a.type.shape is not None and None not in a.shape and a.shape == b.type.shape:
        return None
    return arrays.cast(arrays.cast(a, types.INT32) * arrays.cast(b, types.INT32), types.BOOL)

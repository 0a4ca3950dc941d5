"""Ops that rearrange, repeat, join or cut a tensor."""

from typing import List, Optional

import numpy as np

from ..ir import arrays, types
from ..ir.builder import Size, Value, ops
from ..ir.op_view import OpView
from .applying import Gradients
from .registry import rule


@rule("Reshape", "Flatten")
def reshape(op: OpView, g: Value) -> Gradients:
    return arrays.reshape_like(g, op.x)


@rule("Squeeze", "Unsqueeze")
def squeeze(op: OpView, g: Value) -> Gradients:
    axes = op.input(1)
    if axes is None or axes.constant is None or not axes.constant.size:
        return arrays.reshape_like(g, op.x)
    inverse = ops.Unsqueeze if op.op_type == "Squeeze" else ops.Squeeze
    return inverse(g, axes.constant.ravel().tolist())


@rule("Transpose")
def transpose(op: OpView, g: Value) -> Gradients:
    perm = op.attrs.get("perm")
    return arrays.transpose(g, np.argsort(perm).tolist()) if perm else ops.Transpose(g)


@rule("Expand", broadcasts=True)
def expand(op: OpView, g: Value) -> Gradients:
    return g


@rule("Tile")
def tile(op: OpView, g: Value) -> Gradients:
    x, repeats = op.inputs
    sizes: List[Size] = []
    for axis, size in enumerate(x.dims):
        sizes += [ops.Gather(repeats, [axis]), size]
    return arrays.reduce_sum(arrays.reshape(g, sizes), range(0, len(sizes), 2))


@rule("Trilu")
def trilu(op: OpView, g: Value) -> Gradients:
    return ops.Trilu(g, op.input(1), upper=op.attrs["upper"])


@rule("Concat")
def concat(op: OpView, g: Value) -> Gradients:
    axis = op.attrs["axis"]
    return arrays.split(g, [x.dim(axis) for x in op.inputs], axis)


@rule("Split")
def split(op: OpView, *gradients: Optional[Value]) -> Gradients:
    parts = [arrays.zeros_like(op.output(k)) if g is None else g for k, g in enumerate(gradients)]
    return ops.Concat(*parts, axis=op.attrs["axis"])


def positions(x: Value) -> Value:
    """Each element's index in the flattened tensor."""
    sizes = x.dims
    return arrays.reshape(arrays.arange(arrays.product(sizes)), sizes)


def scatter_to_positions(g: Value, taken: Value, x: Value) -> Value:
    """The gradient of reading `x`, flattened, at the positions `taken`."""
    flat = arrays.scatter_into_zeros([arrays.product(x.dims)], _flat(taken), _flat(g), 0)
    return arrays.reshape_like(flat, x)


def _flat(x: Value) -> Value:
    return x if x.type.shape is not None and x.rank == 1 else ops.Reshape(x, [-1])


def scatter_along(g: Value, indices: Value, axis: int, size: Size) -> Value:
    """The gradient of taking the vector `indices` along an axis of that size."""
    sizes = g.dims
    sizes[axis] = size
    spread = arrays.expand_like(arrays.along(indices, axis, g.rank), g)
    return arrays.scatter_into_zeros(sizes, spread, g, axis)


@rule("Slice")
def slice_(op: OpView, g: Value) -> Gradients:
    x, starts, ends = op.inputs[:3]
    given_axes, given_steps = op.input(3), op.input(4)
    count = starts.type.shape[0] if starts.type.is_static else None
    axes = given_axes.constant if given_axes is not None else count and np.arange(count)
    if axes is None or count is None:
        return scatter_to_positions(g, ops.Slice(positions(x), *op.inputs[1:]), x)
    steps = np.ones(count, int) if given_steps is None else given_steps.constant
    for k, axis in enumerate(int(axis) % x.rank for axis in np.ravel(axes)[:count]):
        step, size = None if steps is None else int(steps[k]), x.dim(axis)
        start = arrays.cast(ops.Gather(starts, [k]), types.INT64)
        if step == 1:
            g = _pad_back(g, axis, start, size)
        elif step == -1 and g.shape[axis] == x.shape[axis]:
            g = arrays.flip(g, [axis])
        else:
            bounds = [ops.Gather(each, [k]) for each in (starts, ends)]
            stride = None if given_steps is None else ops.Gather(given_steps, [k])
            taken = ops.Slice(arrays.arange(size), *bounds, [0], stride)
            g = scatter_along(g, taken, axis, size)
    return g


def _pad_back(g: Value, axis: int, start: Value, size: Size) -> Value:
    if start.type.content == (0,):
        before: Size = 0
    else:
        wrapped = ops.Where(start < 0, start + size, start)
        before = ops.Min(ops.Max(wrapped, 0), size)
    after = size - before - g.dim(axis)
    return g if all(map(_is_zero, (before, after))) else arrays.pad_axis(g, axis, before, after)


def _is_zero(size: Size) -> bool:
    return size.type.content == (0,) if isinstance(size, Value) else size == 0


@rule("Pad")
def pad(op: OpView, g: Value) -> Gradients:
    x, pads, axes, mode = op.x, op.inputs[1], op.input(3), op.attrs["mode"]
    if mode == "constant":

        def by_fill() -> Value:
            is_fill = ops.Pad(arrays.full_like(x, 0), pads, 1, axes) > 0
            total = arrays.reduce_sum(ops.Where(is_fill, g, 0), range(x.rank))
            return arrays.reshape_like(total, op.inputs[2])

        return lambda: ops.Pad(g, -pads, None, axes), None, by_fill

    # The other modes copy elements: padding the indices of an axis tells which.
    every = pads
    if axes is not None:
        places = arrays.cast(axes, types.INT64) % x.rank
        places = ops.Concat(places, places + x.rank, axis=0)
        every = ops.ScatterElements(arrays.full([2 * x.rank], 0, types.INT64), places, pads)
    if axes is not None and axes.constant is not None and pads.constant is not None:
        known = np.zeros((2, x.rank), np.int64)
        known[:, axes.constant] = pads.constant.reshape(2, -1)
        every = ops.Identity(known.ravel())
    for axis, size in enumerate(x.dims):
        amounts = ops.Gather(every, [axis, x.rank + axis])
        if amounts.type.content != (0, 0):
            g = scatter_along(g, ops.Pad(arrays.arange(size), amounts, mode=mode), axis, size)
    return g, None, None

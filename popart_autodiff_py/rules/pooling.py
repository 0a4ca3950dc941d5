"""The pools."""

import math
from typing import Optional

from ..ir import arrays
from ..ir.builder import Value, ops
from ..ir.op_view import OpView
from . import windows
from .applying import Gradients
from .registry import rule
from .views import scatter_to_positions


@rule("MaxPool")
def max_pool(op: OpView, g: Value, _: Optional[Value] = None) -> Gradients:
    """The first maximum of a window takes all of its gradient."""
    if op.attrs["storage_order"]:
        indices = ops("MaxPool", op.x, outputs=2, **{**op.attrs, "storage_order": 0})[1]
    else:
        indices = op.output(1)
    return scatter_to_positions(g, indices, op.x)


def spread_evenly(g: Value, window: windows.Window, x: Value) -> Value:
    """Adds each window's value to all the elements of `x` in it."""
    batch, channels, *counts = g.dims
    planes = arrays.reshape(g, [batch * channels, 1, *counts])
    ones = arrays.full([1, 1, *window.kernel], 1, g.dtype)
    return arrays.reshape_like(windows.spread(planes, ones, window, x.dims[2:]), x)


def _elements_in_windows(window: windows.Window, x: Value, g: Value) -> Value:
    total = None
    for k, (size, count) in enumerate(zip(x.dims[2:], g.dims[2:])):
        starts = arrays.arange(count) * window.strides[k] - window.before[k]
        at = ops.Unsqueeze(starts, [1]) + arrays.arange(window.kernel[k]) * window.dilations[k]
        inside = arrays.reduce_sum(arrays.cast((at >= 0) & (at < size), g.dtype), [1])
        inside = arrays.along(inside, 2 + k, x.rank)
        total = inside if total is None else total * inside
    assert total is not None
    return ops.Max(total, 1)


@rule("AveragePool")
def average_pool(op: OpView, g: Value) -> Gradients:
    x, attrs, wide = op.x, op.attrs, arrays.widen(g)
    window = windows.window_of(op, attrs["kernel_shape"], x, g)
    is_padded = any(attrs.get("pads") or ()) or attrs["auto_pad"].startswith("SAME")
    if not attrs["ceil_mode"] and (attrs["count_include_pad"] or not is_padded):
        share = wide / math.prod(attrs["kernel_shape"])
    else:
        share = wide / _elements_in_windows(window, x, wide)
        if attrs["count_include_pad"]:
            # Runtimes differ on what an overhanging window divides by, so ask the op itself.
            ones = arrays.full([1, 1, *x.dims[2:]], 1, wide.dtype)
            share = share * ops.AveragePool(ones, **attrs)
    return arrays.cast(spread_evenly(share, window, x), g.dtype)


@rule("GlobalAveragePool")
def global_average_pool(op: OpView, g: Value) -> Gradients:
    wide = arrays.widen(g)
    count = arrays.scalar(arrays.product(op.x.dims[2:]), wide.dtype)
    return arrays.expand_like(arrays.cast(wide / count, g.dtype), op.x)


@rule("GlobalMaxPool")
def global_max_pool(op: OpView, g: Value) -> Gradients:
    batch, channels, *sizes = op.x.dims
    flat_sizes = [batch, channels, arrays.product(sizes)]
    first = ops.ArgMax(arrays.reshape(op.x, flat_sizes), axis=2)
    flat = arrays.scatter_into_zeros(flat_sizes, first, arrays.reshape(g, [batch, channels, 1]), 2)
    return arrays.reshape_like(flat, op.x)

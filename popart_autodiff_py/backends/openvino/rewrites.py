"""The same values from ops that OpenVINO gets right. Each gives None where it cannot."""

from typing import Callable, List, Tuple

import numpy as np

from ...errors import UnsupportedError
from ...ir import arrays, opdef, types
from ...ir.builder import Size, Value, constant, current, emit, ops
from ...ir.op_view import OpView, Replacement
from ...opdefs import windows
from ...opdefs.convolution import conv_window
from ...opdefs.pooling import neighbourhood_sums
from ...opdefs.windows import Window
from ..popart.lowering.constants import Constants, using_constants
from ..popart.lowering.table import ADJUSTMENTS, LOWERINGS

Rewrite = Callable[[OpView], Replacement]


def lowered(op: OpView) -> Replacement:
    """Takes the form that the op has on an IPU, which needs static shapes and settings."""
    if not all(x.type.is_static for x in (*op.inputs, op.y) if x is not None):
        return None
    key = opdef.spelled((op.op.domain, op.op_type))
    with using_constants(Constants({}, current().inference.opsets[""])):
        try:
            return (LOWERINGS.get(key) or ADJUSTMENTS[key])(op)
        except UnsupportedError:
            return None


def copy(x: Value) -> Value:
    """OpenVINO would remove an Identity. It fuses this with any arithmetic beside it."""
    return ops.Max(x, x)


def padding_of(conv: OpView) -> Tuple[Window, List[Size]]:
    """Gives the window, and how far the last one ends past the image."""
    window = conv_window(conv, conv.inputs[1], conv.x, conv.y)
    return window, window.after(conv.x.shape[2:], conv.y.shape[2:])


def conv_of_fitted_image(op: OpView) -> Replacement:
    """Pads the image first, and takes no stride on an axis with one window."""
    window, after = padding_of(op)
    image = copy(windows.fit(op.x, window.before, after))  # Or OpenVINO folds the Pad back in.
    strides = [1 if count == 1 else step for count, step in zip(op.y.shape[2:], window.strides)]
    window = window._replace(strides=strides)
    return ops.Conv(image, *op.inputs[1:], **windows.conv_attrs(window, [0] * 2 * len(after)))


def compress_by_gather(op: OpView) -> Replacement:
    kept, axis = op.inputs[1].constant, op.attrs.get("axis")
    if kept is None:
        return None
    x = ops.Reshape(op.x, [-1]) if axis is None else op.x
    return ops.Gather(x, np.flatnonzero(kept), axis=axis or 0)


def dropout_at_inference(op: OpView) -> Replacement:
    mode = op.input(2)
    if mode is not None and (mode.constant is None or mode.constant.any()):
        return None
    return op.x, arrays.full(arrays.shape_of(op.x), 1, types.BOOL)


def empty(op: OpView) -> Value:
    shape = op.y.shape
    zeros = arrays.full([max(size, 1) for size in shape], 0, op.y.dtype)
    return ops.Slice(zeros, [0] * len(shape), list(shape))


def pad_with_fed_value(op: OpView) -> Replacement:
    x, pads, fill, *axes = op.inputs
    is_inside = emit("Pad", (arrays.full(arrays.shape_of(x), 1, types.FLOAT), pads, None, *axes))[0]
    padded = emit("Pad", (x, pads, None, *axes), [op.y.type])[0]
    return ops.Where(is_inside > 0, padded, arrays.reshape(fill, []))


def padded_before_cropping(op: OpView) -> Replacement:
    pads, axes = op.inputs[1], op.input(3)
    added = ops.Where(pads > 0, pads, 0)
    padded = emit("Pad", (op.x, added, op.input(2), axes))[0]
    return emit("Pad", (padded, pads - added, None, axes), [op.y.type])[0]


def quantised_by_range(op: OpView) -> Replacement:
    low = ops.Min(ops.ReduceMin(op.x, keepdims=0), 0)
    high = ops.Max(ops.ReduceMax(op.x, keepdims=0), 0)
    scale = ops.Where(high > low, (high - low) / 255, 1)
    zero = ops.Round(ops.Clip(-low / scale, 0, 255))
    codes = ops.Clip(ops.Round(op.x / scale) + zero, 0, 255)
    return arrays.cast(codes, op.y.dtype), scale, arrays.cast(zero, op.y.dtype)


def local_response_normalization(op: OpView) -> Replacement:
    size, alpha, beta, bias = (op.attrs[name] for name in ("size", "alpha", "beta", "bias"))
    x = arrays.widen(op.x)
    base = neighbourhood_sums(x * x, size, (size - 1) // 2) * (alpha / size) + bias
    return arrays.cast(x * base**-beta, op.x.dtype)


def extreme_of_infinities(op: OpView) -> Replacement:
    sign = -1 if op.op_type == "ReduceMax" else 1
    last, infinity = sign * float(np.finfo(np.float32).max), sign * np.inf
    bounded = ops(op.op_type[len("Reduce") :], arrays.widen(op.x), constant(last, types.FLOAT))[0]
    others = arrays.cast(~ops.Equal(op.x, infinity), types.FLOAT)
    has_others = ops.ReduceMax(others, *op.inputs[1:], **op.attrs) > 0
    found = ops(op.op_type, bounded, *op.inputs[1:], **op.attrs)[0]
    return arrays.cast(ops.Where(has_others, found, infinity), op.x.dtype)


def exact_division(op: OpView) -> Replacement:
    """Corrects a quotient of floats by its remainder, which integer products give exactly."""
    a, b = op.inputs

    def estimate(dividend: Value) -> Value:
        return arrays.cast(
            arrays.cast(dividend, types.FLOAT) / arrays.cast(b, types.FLOAT), a.dtype
        )

    def sign(x: Value) -> Value:
        return arrays.cast(x > 0, a.dtype) - arrays.cast(x < 0, a.dtype)

    quotient = estimate(a)
    quotient = quotient + estimate(a - quotient * b)
    left = (a - quotient * b) * sign(a)
    step = arrays.cast(left >= b * sign(b), a.dtype) - arrays.cast(left < 0, a.dtype)
    quotient = quotient + step * sign(a) * sign(b)
    if op.op_type == "Div":
        return quotient
    left = a - quotient * b
    return left if op.attrs["fmod"] else left + b * arrays.cast(sign(left) * sign(b) < 0, a.dtype)

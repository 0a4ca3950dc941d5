"""The composites that ONNX Runtime's CPU kernels compute faster in another form than their own.

Each convolution's gradient takes the form that becomes the best-shaped matrix product.
"""

import math
from typing import Any, List, Optional, Sequence

from ...ir import arrays, types
from ...ir.builder import Size, Value, ops
from ...ir.composites import like_of
from ...ir.op_view import OpView
from ...opdefs import windows
from ...opdefs.activations import safe_softmax
from ...opdefs.convolution import conv_grad_input, conv_grad_weight, conv_window, over_batch
from ...opdefs.windows import Window

#: It has fast convolutions for no more spatial axes than this.
_MOST_FAST_AXES = 3


def _are_all(sizes: Sequence[Size], wanted: int) -> bool:
    return all(isinstance(size, int) and size == wanted for size in sizes)


def _is_pointwise(window: Window) -> bool:
    return window.group == 1 and _are_all(window.kernel, 1)


def _has_small_images(image: Value, g: Value) -> bool:
    """Whether a pointwise kernel outweighs one sample, so that the batch is best joined."""
    sizes = (image.shape[1], *g.shape[1:])
    if not all(isinstance(size, int) for size in sizes):
        return True
    inputs, outputs, *counts = sizes
    return arrays.product(counts) * (inputs + outputs) <= inputs * outputs


def _channel_rows(x: Value) -> Value:
    """A matrix with a row for each channel."""
    return ops.Flatten(arrays.swap_axes(x, 0, 1), axis=1)


def _prefers_channels_last(image: Value, filters: Value, window: Window) -> bool:
    """A runtime copies runs along the result's last axis, and the channels make long ones.

    But each filter's result must then be transposed, which does not pay on small images.
    """
    sizes: List[Any] = [image.shape[1], window.kernel[-1], filters.shape[0], *filters.shape[2:]]
    if not all(isinstance(size, int) for size in sizes):
        return True
    channels, width, outputs, *counts = sizes
    return bool(channels > width and math.prod(counts) >= outputs)


def _as_one_product(image: Value, filters: Value, window: Window, pads: Sequence[Size]) -> Value:
    """With the channels as one more spatial axis, there is no narrow product for each one."""
    count = len(window.kernel)
    axis = count if _prefers_channels_last(image, filters, window) else 0

    def deeper(items: Sequence[Any], neutral: int) -> List[Any]:
        return [*items[:axis], neutral, *items[axis:]]

    window = window._replace(
        strides=deeper(window.strides, 1), dilations=deeper(window.dilations, 1)
    )
    attrs = windows.conv_attrs(window, deeper(pads[:count], 0) + deeper(pads[count:], 0))
    volume = ops.Unsqueeze(arrays.move_axis(image, 1, 1 + axis), [0])
    found = ops.Conv(volume, ops.Unsqueeze(filters, [2 + axis]), **attrs)
    return arrays.move_axis(ops.Squeeze(found, [0]), 1 + axis, 1)


def _pointwise_grad_weight(image: Value, g: Value, window: Window) -> Value:
    axes = range(2, g.rank)
    if not _are_all(window.strides, 1):
        ends = [arrays.END] * len(axes)
        image = ops.Slice(image, [0] * len(axes), ends, list(axes), list(window.strides))
    if _has_small_images(image, g):
        return arrays.unsqueeze(ops.Gemm(_channel_rows(g), _channel_rows(image), transB=1), axes)
    positions = arrays.product(g.dims[2:])
    left, right = (arrays.reshape(each, [*each.dims[:2], positions]) for each in (g, image))
    return arrays.unsqueeze(arrays.reduce_sum(left @ arrays.swap_axes(right, 1, 2), [0]), axes)


def _grad_input(op: OpView) -> Optional[Value]:
    (g, w), x = op.inputs[:2], like_of(op)
    window = conv_window(op, w, x, g)
    keeps_size = g.shape[2:] == x.shape[2:] and _are_all(window.strides, 1)
    if not (_is_pointwise(window) and keeps_size and _are_all(window.before, 0)):
        return None
    if not _has_small_images(x, g):  # ConvTranspose would copy its result once more.
        return ops.Conv(g, arrays.swap_axes(w, 0, 1))
    batch, channels, *sizes = x.dims
    rows = ops.Gemm(ops.Flatten(w, axis=1), _channel_rows(g), transA=1)
    return arrays.swap_axes(arrays.reshape(rows, [channels, batch, *sizes]), 0, 1)


def _grad_weight(op: OpView) -> Optional[Value]:
    image, g = op.inputs[:2]
    window = conv_window(op, like_of(op), image, g)
    image, pads = windows.padded(image, window, g.dims[2:])
    if _is_pointwise(window) and _are_all(pads, 0):
        return _pointwise_grad_weight(image, g, window)
    if len(window.kernel) < _MOST_FAST_AXES:
        return _as_one_product(*over_batch(image, g, window), pads)
    return None


def _safe_softmax(op: OpView) -> Optional[Value]:
    """A NaN is above no threshold. Where takes several passes over its operands."""
    if op.x.dtype != types.FLOAT:
        return None
    return ops.ThresholdedRelu(ops.Softmax(op.x, axis=op.attrs["axis"]), alpha=0.0)


SPELLINGS = {
    conv_grad_input: _grad_input,
    conv_grad_weight: _grad_weight,
    safe_softmax: _safe_softmax,
}

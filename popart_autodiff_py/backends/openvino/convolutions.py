"""Convolutions and their gradients as matrix products, with the channels last.

OpenVINO lays a convolution's kernel out anew at each run unless it is constant, and is slow where a
whole gradient is the kernel. Each function gives None where OpenVINO's own op is the faster.
"""

import math
from typing import Any, List, Optional, Sequence

import numpy as np

from ...ir import arrays
from ...ir.builder import Value, constant, ops
from ...ir.composites import like_of
from ...ir.op_view import OpView
from ...ir.types import INT32
from ...opdefs.convolution import conv_window
from ...opdefs.windows import Window

#: Of the copy of an image that holds each window whole.
_MOST_PATCH_ELEMENTS = 1 << 28


def have_fixed_sizes(*values: Value) -> bool:
    return all(value.type.is_static and 0 not in value.shape for value in values)


def transposed_image(x: Value) -> Optional[Value]:
    """Gives the image with its channels last of which `x` is the Transpose, if it is one."""
    op = x.tensor.producer
    if op is None or (op.domain, op.op_type) != ("", "Transpose") or x.rank < 3:
        return None
    is_undone = OpView(op).attrs.get("perm") == (0, x.rank - 1, *range(1, x.rank - 1))
    return OpView(op).x if is_undone else None


def channels_last(x: Value) -> Value:
    source = transposed_image(x)
    return arrays.move_axis(x, 1, -1) if source is None else source


def _positions(x: Value) -> int:
    return math.prod([x.shape[0], *x.shape[2:]])


def _rows(x: Value) -> Value:
    """Gives a matrix with a column for each channel."""
    return arrays.reshape(channels_last(x), [_positions(x), x.shape[1]])


def _channels_first(x: Value, like: Value) -> Value:
    first, channels, *sizes = like.shape
    return arrays.move_axis(arrays.reshape(x, [first, *sizes, channels]), -1, 1)


def _places(window: Window, sizes: Sequence[int], counts: Sequence[int]) -> np.ndarray:
    """Gives the pixel of each [window, element]. Padding is the one after the last."""
    extents: List[Any] = [*counts, *window.kernel]
    grid, rank = np.indices(extents, sparse=True), len(counts)
    offsets: List[Any] = [
        grid[k] * window.strides[k] + grid[rank + k] * window.dilations[k] - window.before[k]
        for k in range(rank)
    ]
    at = np.broadcast_arrays(*offsets)
    is_inside = np.all([(each >= 0) & (each < size) for each, size in zip(at, sizes)], axis=0)
    places = np.where(is_inside, np.ravel_multi_index(at, sizes, mode="clip"), math.prod(sizes))
    return places.reshape(math.prod(counts), -1)


def _take(pixels: Value, places: np.ndarray) -> Value:
    """Gathers on the middle axis of three. The place after the last holds zeros."""
    count, places = pixels.shape[1], places.ravel()
    if np.array_equal(places, np.arange(count)):
        return pixels
    padded = arrays.pad_axis(pixels, 1, 0, int(places.max() == count))
    return ops.Gather(padded, constant(places, INT32), axis=1)


def _patches(image: Value, window: Window, result: Value) -> Value:
    """Gives the shape [batch * windows, kernel, channels]."""
    batch, channels, *sizes = image.shape
    places = _places(window, sizes, result.shape[2:])
    pixels = arrays.reshape(channels_last(image), [batch, math.prod(sizes), channels])
    return arrays.reshape(_take(pixels, places), [_positions(result), places.shape[1], channels])


def _keeps_kernel_layout(weight: Value, result: Value) -> bool:
    """Whether it costs less to put the patches in the kernel's order than the reverse."""
    return math.prod(weight.shape[2:]) == 1 or _positions(result) <= result.shape[1]


def _in_kernel_order(patches: Value) -> Value:
    turned = patches if patches.shape[1] == 1 else arrays.swap_axes(patches, 1, 2)
    return ops.Flatten(turned, axis=1)


def _fits(image: Value, weight: Value, result: Value) -> bool:
    if not have_fixed_sizes(image, weight, result):
        return False
    width = image.shape[1] * math.prod(weight.shape[2:])
    return _positions(result) * width <= _MOST_PATCH_ELEMENTS


def forward(op: OpView) -> Optional[Value]:
    (image, weight), bias, y = op.inputs[:2], op.input(2), op.y
    if op.attrs["group"] > 1 or not (_fits(image, weight, y) and _keeps_kernel_layout(weight, y)):
        return None
    patches = _in_kernel_order(_patches(image, conv_window(op, weight, image, y), y))
    return _channels_first(ops.Gemm(patches, ops.Flatten(weight, axis=1), bias, transB=1), y)


def grad_weight(op: OpView) -> Optional[Value]:
    (image, g), weight = op.inputs[:2], like_of(op)
    if not _fits(image, weight, g):
        return None
    window = conv_window(op, weight, image, g)
    if window.group == 1 and _keeps_kernel_layout(weight, g):
        patches = _in_kernel_order(_patches(image, window, g))
        return arrays.reshape(ops.Gemm(_rows(g), patches, transA=1), weight.shape)
    if window.group == 1:
        patches = ops.Flatten(_patches(image, window, g), axis=1)
        return _channels_first(ops.Gemm(_rows(g), patches, transA=1), weight)
    if window.group == image.shape[1] == g.shape[1]:
        shares = arrays.widen(ops.Unsqueeze(_rows(g), [1]))
        found = arrays.reduce_sum(arrays.widen(_patches(image, window, g)) * shares, [0])
        return arrays.cast(arrays.reshape(ops.Transpose(found), weight.shape), g.dtype)
    return None


def grad_input(op: OpView) -> Optional[Value]:
    """Finds the gradient of each patch, and has each pixel sum the elements that were taken from it."""
    (g, weight), image = op.inputs[:2], like_of(op)
    if op.attrs["group"] > 1 or not (_fits(image, weight, g) and _keeps_kernel_layout(weight, g)):
        return None
    batch, channels, *sizes = image.shape
    places = _places(conv_window(op, weight, image, g), sizes, g.shape[2:])
    pixels, kernel = math.prod(sizes), places.shape[1]
    if batch * pixels * kernel * channels > _MOST_PATCH_ELEMENTS:
        return None
    sources = np.full((pixels + 1, kernel), places.size)
    sources[places, np.arange(kernel)] = np.arange(places.size).reshape(places.shape)
    found = ops.Gemm(_rows(g), ops.Flatten(weight, axis=1))
    if kernel > 1:
        found = arrays.swap_axes(arrays.reshape(found, [_positions(g), channels, kernel]), 1, 2)
    found = _take(arrays.reshape(found, [batch, places.size, channels]), sources[:pixels])
    if kernel > 1:
        found = arrays.reduce_sum(arrays.reshape(found, [batch * pixels, kernel, channels]), [1])
    return _channels_first(found, image)

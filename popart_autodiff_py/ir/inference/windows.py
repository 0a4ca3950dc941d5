"""Output shapes of the ops that slide a window, and of those that resize an image."""

from typing import Any, List, Optional, Sequence

import numpy as np

from .. import dims
from ..dims import Dim
from ..types import Shape
from .signature import Signature, infers


def _spans(op: Signature, kernel: Sequence[Dim]) -> List[Dim]:
    dilations = op.attrs.get("dilations") or [1] * len(kernel)
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]


def _window_counts(op: Signature, kernel: Sequence[Dim]) -> List[Dim]:
    """As ONNX Runtime counts, which pads a pool for SAME as if it were not dilated."""
    count, mode = len(kernel), op.attrs["auto_pad"]
    strides = op.attrs.get("strides") or [1] * count
    pads = (op.attrs.get("pads") if mode == "NOTSET" else None) or [0] * 2 * count
    counts = []
    for k, (size, span, stride) in enumerate(zip(op.shape(0)[2:], _spans(op, kernel), strides)):
        rounding = stride - 1 if op.attrs.get("ceil_mode") else 0
        if mode.startswith("SAME"):
            lacking = 0 if op.op_type == "Conv" else kernel[k] - span
            room = ((size + stride - 1) // stride - 1) * stride + lacking + rounding
        elif op.attrs.get("ceil_mode"):  # No window starts in the end padding.
            slack: Any = pads[count + k] - span + rounding
            room = size + pads[k] + min(slack, -1)
        else:
            room = size + pads[k] + pads[count + k] - span
        if isinstance(room, int) and room < 0 and not op.attrs.get("ceil_mode"):
            room += stride - 1  # A window that is larger than the image: it rounds towards zero.
        counts.append(room // stride + 1)
    return counts


@infers("Conv")
def _conv(op: Signature) -> Shape:
    kernel = op.attrs.get("kernel_shape") or op.shape(1)[2:]
    return (op.shape(0)[0], op.shape(1)[0], *_window_counts(op, kernel))


@infers("MaxPool", "AveragePool", "LpPool")
def _pool(op: Signature) -> List[Shape]:
    shape = (*op.shape(0)[:2], *_window_counts(op, op.attrs["kernel_shape"]))
    return [shape] * len(op.outputs)


@infers("ConvTranspose")
def _conv_transpose(op: Signature) -> Shape:
    x, w = op.shape(0), op.shape(1)
    count = len(x) - 2
    leading, mode = (x[0], w[1] * op.attrs["group"]), op.attrs["auto_pad"]
    if op.attrs.get("output_shape"):
        return (*leading, *op.attrs["output_shape"][-count:])
    strides = op.attrs.get("strides") or [1] * count
    pads = (op.attrs.get("pads") if mode == "NOTSET" else None) or [0] * 2 * count
    extra = op.attrs.get("output_padding") or [0] * count
    sizes = []
    for k, span in enumerate(_spans(op, op.attrs.get("kernel_shape") or w[2:])):
        last: Optional[Dim] = span + extra[k] - pads[k] - pads[count + k]
        if mode.startswith("SAME"):
            last = dims.minimum(span + extra[k], strides[k])
        sizes.append(None if last is None else (x[2 + k] - 1) * strides[k] + last)
    return (*leading, *sizes)


@infers("DeformConv")
def _deform_conv(op: Signature) -> Shape:
    return (op.shape(0)[0], op.shape(1)[0], *op.shape(2)[2:])


@infers("MaxUnpool")
def _max_unpool(op: Signature) -> Shape:
    x, kernel = op.shape(0), op.attrs["kernel_shape"]
    if op.has(2):
        return tuple(op.items(2)) if op.input(2).is_static else (None,) * len(x)
    count = len(kernel)
    strides, pads = op.attrs.get("strides") or [1] * count, op.attrs.get("pads") or [0] * 2 * count
    sizes = [
        (x[2 + k] - 1) * strides[k] + kernel[k] - pads[k] - pads[count + k] for k in range(count)
    ]
    return (*x[:2], *sizes)


@infers("Col2Im")
def _col2im(op: Signature) -> Shape:
    block = op.items(2)
    channels = None if None in block else dims.quotient(op.shape(0)[1], dims.product(block))
    return (op.shape(0)[0], channels, *op.items(1))


@infers("CenterCropPad")
def _center_crop_pad(op: Signature) -> Shape:
    shape = list(op.shape(0))
    axes = op.attrs.get("axes") or range(len(shape))
    for axis, size in zip(axes, op.items(1) if op.input(1).is_static else [None] * len(axes)):
        shape[axis] = size
    return tuple(shape)


@infers("Resize")
def _resize(op: Signature) -> Shape:
    """ONNX Runtime scales in float32, and takes no account of the region that it crops."""
    shape = list(op.shape(0))
    axes = op.attrs.get("axes") or range(len(shape))
    sources, policy = [shape[axis] for axis in axes], op.attrs["keep_aspect_ratio_policy"]
    if not op.has(3) or op.input(3).shape == (0,):
        sizes = list(map(_scaled, sources, op.items(2)))
    elif policy == "stretch":
        sizes = op.items(3)
    else:
        lengths = np.array(sources, np.float32)
        with np.errstate(all="raise"):
            ratios = np.array(op.numbers(3), np.float32) / lengths
        scale = ratios.min() if policy == "not_larger" else ratios.max()
        sizes = [int(float(size) + 0.5) for size in lengths * scale]
    for axis, size in zip(axes, sizes):
        shape[axis] = size
    return tuple(shape)


def _scaled(size: Dim, scale: Optional[float]) -> Optional[Dim]:
    if not scale:
        return None
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    return size * int(scale) if scale == int(scale) else None

"""Output shapes of the ops that slide a window, and of Resize."""

from typing import List, Sequence

from ..dims import Dim
from ..types import Shape
from .signature import Signature, UnknownError, infers


def _spans(op: Signature, kernel: Sequence[Dim]) -> List[Dim]:
    dilations = op.attrs.get("dilations") or [1] * len(kernel)
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]


def _window_counts(op: Signature, kernel: Sequence[Dim]) -> List[Dim]:
    sizes, count = op.shape(0)[2:], len(kernel)
    strides = op.attrs.get("strides") or [1] * count
    pads = op.attrs.get("pads") or [0] * 2 * count
    if op.attrs["auto_pad"].startswith("SAME"):
        if op.op_type != "Conv" and max(op.attrs.get("dilations") or [1]) > 1:
            raise UnknownError  # Runtimes disagree on the padding of a dilated pool.
        return [(size + (stride - 1)) // stride for size, stride in zip(sizes, strides)]
    if op.attrs["auto_pad"] == "VALID":
        pads = [0] * 2 * count
    counts = []
    for size, span, stride, before, after in zip(
        sizes, _spans(op, kernel), strides, pads, pads[count:]
    ):
        slack = after - span
        if op.attrs.get("ceil_mode"):
            slack = min(slack + stride - 1, -1)  # No window starts in the end padding.
        counts.append((size + before + slack) // stride + 1)
    return counts


@infers("Conv")
def _conv(op: Signature) -> Shape:
    return (op.shape(0)[0], op.shape(1)[0], *_window_counts(op, op.shape(1)[2:]))


@infers("MaxPool", "AveragePool", "LpPool")
def _pool(op: Signature) -> List[Shape]:
    shape = (*op.shape(0)[:2], *_window_counts(op, op.attrs["kernel_shape"]))
    return [shape] * len(op.outputs)


@infers("ConvTranspose")
def _conv_transpose(op: Signature) -> Shape:
    x, w = op.shape(0), op.shape(1)
    count = len(x) - 2
    if op.attrs.get("output_shape") or op.attrs["auto_pad"].startswith("SAME"):
        raise UnknownError
    strides = op.attrs.get("strides") or [1] * count
    pads = op.attrs.get("pads") or [0] * 2 * count
    extra = op.attrs.get("output_padding") or [0] * count
    sizes = [
        (x[2 + axis] - 1) * strides[axis] + span + extra[axis] - pads[axis] - pads[count + axis]
        for axis, span in enumerate(_spans(op, w[2:]))
    ]
    return (x[0], w[1] * op.attrs["group"], *sizes)


@infers("Resize")
def _resize(op: Signature) -> Shape:
    shape = list(op.shape(0))
    axes = op.attrs.get("axes") or range(len(shape))
    if op.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnknownError
    if op.has(3):
        for axis, size in zip(axes, op.items(3)):
            shape[axis] = size
        return tuple(shape)
    if op.attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        raise UnknownError
    for axis, scale in zip(axes, op.items(2)):
        shape[axis] = shape[axis] * int(scale) if scale and scale == int(scale) else None
    return tuple(shape)

"""Ops that move blocks of an image: to and from its channels, its columns or its centre."""

from typing import List, Sequence

import numpy as np

from ..ir import arrays
from ..ir.builder import Size, Value, ops
from ..ir.op_view import OpView
from . import windows
from .applying import Gradients
from .registry import rule

#: By mode: the order in the channels of (image, channel, row, block row, column, block column).
_IN_DEPTH = {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]}


def _blocked(op: OpView, deep: Value, spacious: Value) -> List[Size]:
    block = op.attrs["blocksize"]
    return [*spacious.dims[:2], deep.dim(2), block, deep.dim(3), block]


def _order(op: OpView) -> Sequence[int]:
    return _IN_DEPTH[op.attrs.get("mode", "DCR")]


@rule("DepthToSpace")
def depth_to_space(op: OpView, g: Value) -> Gradients:
    blocks = arrays.reshape(g, _blocked(op, op.x, g))
    return arrays.reshape_like(arrays.transpose(blocks, _order(op)), op.x)


@rule("SpaceToDepth")
def space_to_depth(op: OpView, g: Value) -> Gradients:
    sizes = _blocked(op, g, op.x)
    blocks = arrays.reshape(g, [sizes[axis] for axis in _order(op)])
    return arrays.reshape_like(arrays.transpose(blocks, np.argsort(_order(op)).tolist()), op.x)


@rule("Col2Im")
def col2im(op: OpView, g: Value) -> Gradients:
    count = g.rank - 2
    pads = op.attrs.get("pads") or [0] * 2 * count
    strides, dilations = (op.attrs.get(name) or [1] * count for name in ("strides", "dilations"))
    g = arrays.pad(g, pads[:count], pads[count:])
    for k in reversed(range(count)):
        width = ops.Gather(op.inputs[2], [k])
        blocks = (g.dim(2 + k) - (width - 1) * dilations[k] - 1) // strides[k] + 1
        within = ops.Unsqueeze(arrays.arange(width), [1]) * dilations[k]
        g = ops.Gather(g, within + arrays.arange(blocks) * strides[k], axis=2 + k)
    by_offset = arrays.transpose(g, [0, 1, *range(2, g.rank, 2), *range(3, g.rank, 2)])
    return arrays.reshape_like(by_offset, op.x)


@rule("CenterCropPad")
def center_crop_pad(op: OpView, g: Value) -> Gradients:
    missing = [windows.known(size - other) for size, other in zip(op.x.dims, g.dims)]
    before = [windows.half(size) for size in missing]
    return windows.fit(g, before, [size - start for size, start in zip(missing, before)])

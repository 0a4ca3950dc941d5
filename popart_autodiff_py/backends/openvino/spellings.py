"""The composites that OpenVINO computes faster in another form than their own."""

import math
from typing import Optional

from ...ir import arrays
from ...ir.builder import Value
from ...ir.composites import like_of
from ...ir.op_view import OpView
from ...opdefs import windows
from ...opdefs.convolution import conv_grad_input, conv_grad_weight
from ...opdefs.pooling import average_pool_grad, max_pool_grad
from ..onnxruntime.providers import pooling
from . import convolutions


def _average_pool_grad(op: OpView) -> Optional[Value]:
    """Convolves each channel as a group of its own, where the definition has one channel in all."""
    g, x = op.x, like_of(op)
    if not convolutions.have_fixed_sizes(g, x) or op.attrs["ceil_mode"]:
        return None
    window = windows.window_of(op, op.attrs["kernel_shape"], x, g)
    spans = zip(window.covered([1] * len(window.kernel)), x.shape[2:])
    is_padded = any(op.attrs.get("pads") or ()) and not op.attrs["count_include_pad"]
    if is_padded or op.attrs["auto_pad"].startswith("SAME") or any(a > b for a, b in spans):
        return None
    channels, wide = x.shape[1], arrays.widen(g)
    ones = arrays.full([channels, 1, *window.kernel], 1, wide.dtype)
    share = wide / math.prod(op.attrs["kernel_shape"])
    spread = windows.spread(share, ones, window._replace(group=channels), x.shape[2:])
    return arrays.cast(spread, g.dtype)


SPELLINGS = {
    conv_grad_input: convolutions.grad_input,
    conv_grad_weight: convolutions.grad_weight,
    average_pool_grad: _average_pool_grad,
    # A MaxPool that gives indices has only a reference kernel.
    max_pool_grad: pooling.max_pool_grad,
}

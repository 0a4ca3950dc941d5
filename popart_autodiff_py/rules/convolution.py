"""Conv and ConvTranspose, each of which is the other's gradient."""

from ..ir import arrays
from ..ir.builder import Value
from ..ir.op_view import OpView
from . import windows
from .applying import Gradients
from .registry import rule


def _by_bias(g: Value) -> Value:
    return arrays.reduce_sum(g, [0, *range(2, g.rank)])


@rule("Conv")
def conv(op: OpView, g: Value) -> Gradients:
    x, w = op.inputs[:2]
    window = windows.window_of(op, op.attrs.get("kernel_shape") or w.dims[2:], x, g)
    return (
        lambda: windows.spread(g, w, window, x.dims[2:]),
        lambda: windows.kernel_gradient(x, g, window),
        lambda: _by_bias(g),
    )


@rule("ConvTranspose")
def conv_transpose(op: OpView, g: Value) -> Gradients:
    x, w = op.inputs[:2]
    window = windows.window_of(op, op.attrs.get("kernel_shape") or w.dims[2:], g, x)
    return (
        lambda: windows.convolve(g, w, window, x.dims[2:]),
        lambda: windows.kernel_gradient(g, x, window),
        lambda: _by_bias(g),
    )

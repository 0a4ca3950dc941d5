"""Ops that make a tensor out of a few numbers."""

import numpy as np

from ..ir import arrays
from ..ir.builder import Value, constant, ops
from ..ir.op_view import OpView
from .applying import Gradients
from .registry import rule


@rule("Range")
def range_(op: OpView, g: Value) -> Gradients:
    """The limit only decides how many elements there are."""
    wide = arrays.widen(g)

    def total(terms: Value, like: Value) -> Value:
        return arrays.reshape_like(arrays.cast(arrays.reduce_sum(terms, [0]), g.dtype), like)

    return (
        lambda: total(wide, op.x),
        None,
        lambda: total(wide * arrays.cast(arrays.arange(g.dim(0)), wide.dtype), op.inputs[2]),
    )


@rule("OneHot", no_gradient=(0, 1))
def one_hot(op: OpView, g: Value) -> Gradients:
    indices, depth, _ = op.inputs
    is_on = ops.OneHot(indices, depth, constant(np.arange(2), g.dtype), **op.attrs) > 0
    parts = ops.Where(is_on, 0, g), ops.Where(is_on, g, 0)
    totals = [arrays.reshape(arrays.reduce_sum(part, range(g.rank)), [1]) for part in parts]
    return None, None, ops.Concat(*totals, axis=0)

"""Cheaper forms of some gradients, for a training step on ONNX Runtime's CPU kernels.

There an elementwise op costs about one pass over memory, whatever it computes. Each form has the
gradient's value, but its own derivatives may be less accurate, so the transforms do not use them.
"""

import math
from typing import Optional

from .. import _core
from ..core import Op
from ..ir import arrays, composites, types
from ..ir.builder import Value, building, ops
from ..ir.op_view import OpView, rewrite
from ..ir.program import Program
from ..ir.target import DEFAULT
from ..opdefs.activations import GELU_CUBIC, GELU_SCALE
from .manager import Pass
from .masking import multiply_by_masks

#: A table with fewer rows may well be smaller than what a batch takes from it.
_LEAST_ROWS = 4096


def _gelu_grad(op: OpView) -> Value:
    if op.attrs["approximate"] == "tanh":
        return _tanh_gelu_grad(op)
    g, u = op.x, op.inputs[1] * math.sqrt(0.5)
    below = ops.HardSigmoid(ops.Erf(u), alpha=0.5, beta=0.5)  # It halves and adds in one pass.
    return g * (below + u / ops.Exp(u * u) * (1 / math.sqrt(math.pi)))


def _tanh_gelu_grad(op: OpView) -> Value:
    """The definition mirrors a positive `x`, which only its own derivatives need."""
    g, x = op.inputs
    x = ops.Clip(x, -22, 8)  # Beyond those the slope is 0 and 1.
    scale, square = 2 * GELU_SCALE, x * x
    e = ops.Exp(x * (square * (scale * GELU_CUBIC) + scale))
    total = 1 + e
    return g * (e / total * (1 + x * (square * (3 * scale * GELU_CUBIC) + scale) / total))


def _is_embedding(op: OpView) -> bool:
    """One that is tied to a head is left to add its rows to the head's gradient."""
    if op.op_type != "GatherGrad" or op.attrs["axis"] or not op.y.type.is_static:
        return False
    is_summed = any(reader.op_type in ("Add", "Sum") for reader in op.y.tensor.consumers)
    return op.y.rank == 2 and op.y.shape[0] >= _LEAST_ROWS and not is_summed


def _embedding_grad(op: OpView) -> Value:
    """Sums into a row for each index, and spreads those, so that the table is written only once."""
    (g, indices), (rows, width) = op.inputs, op.attrs[composites.RESULT_SHAPE]
    count = arrays.product(indices.dims)
    indices, g = arrays.reshape(indices, [count]), arrays.reshape(g, [count, width])
    # A row's place is 1 more than that of its last use. Place 0 stays zeros, for the unused rows.
    unused = arrays.full([rows], 0, types.INT64)
    places = ops.ScatterElements(unused, indices, arrays.arange(count) + 1, reduction="max")
    targets = arrays.expand_like(ops.Unsqueeze(ops.Gather(places, indices), [1]), g)
    return ops.Gather(arrays.scatter_into_zeros([count + 1, width], targets, g, 0), places)


def _through_frozen_head(gemm: OpView) -> Optional[Value]:
    """Takes the labels' rows from the product, and scales that, where the logits are far wider."""
    source, head = gemm.x.tensor.producer, gemm.inputs[1]
    if source is None or gemm.attrs["transA"] or gemm.input(2) is not None:
        return None
    g, log_probabilities, labels = OpView(source).inputs
    table, axis, turn = head, gemm.attrs["transB"], head.tensor.producer
    is_turned = turn is not None and (turn.domain, turn.op_type) == ("", "Transpose")
    if turn is not None and is_turned and OpView(turn).attrs.get("perm", (1, 0)) == (1, 0):
        table, axis = OpView(turn).x, 1 - axis  # Else the runtime would compute the Transpose.
    chosen = arrays.move_axis(ops.Gather(table, labels, axis=axis), axis, 0)
    expected = ops.Gemm(ops.Exp(log_probabilities), head, transB=gemm.attrs["transB"])
    return (expected - chosen) * ops.Unsqueeze(g * gemm.attrs["alpha"], [1])


def _sole_product(op: OpView) -> Optional[Op]:
    """The Gemm that alone reads the gradient of a matrix of logits."""
    logits = op.y.tensor
    if op.op_type != "CrossEntropyGrad" or logits.is_graph_output or len(logits.consumers) != 1:
        return None
    (reader,) = logits.consumers
    is_product = (reader.domain, reader.op_type) == ("", "Gemm") and reader.inputs[0] is logits
    is_wide = op.y.rank == 2 and isinstance(op.y.shape[1], int) and op.y.shape[1] >= _LEAST_ROWS
    return reader if is_product and is_wide else None


def _take_shortcuts(program: Program) -> None:
    graph, inference = program.graph, program.inference
    if program.target.name != DEFAULT:
        return
    with building(graph, inference):
        found = map(OpView, composites.composites_in(graph))
        floats = [op for op in found if op.x.type.dtype == types.FLOAT and op.has_output(0)]
        floats = [op for op in floats if op.y.type.dtype == types.FLOAT]
        products = list(filter(None, map(_sole_product, floats)))
        chosen = [op.op for op in floats if op.op_type == "GeluGrad" or _is_embedding(op)]
    for product in products:
        rewrite(product, inference, _through_frozen_head)
    forms = {"GeluGrad": _gelu_grad, "GatherGrad": _embedding_grad}
    composites.expand(graph, chosen, inference, lambda op: forms[op.op_type](op))
    _core.remove_dead(graph)
    multiply_by_masks(graph, inference)


TAKE_SHORTCUTS = Pass("take_shortcuts", _take_shortcuts, requires=("typed", "grown"))

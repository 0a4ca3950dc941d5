"""Multiplies a gradient by a mask, where a rule selects from it and a training step cannot tell.

ONNX Runtime's Where takes seven times as long, on one thread. The two differ only where the gradient
is not finite and the mask hides that. So the product is taken only of a gradient that would then
have made a weight's gradient not finite either, for which the step is refused.
"""

from typing import Optional, Set

from ..core import Graph, Op, Phase, Tensor
from ..ir import arrays, types
from ..ir.builder import Value
from ..ir.inference import Inference
from ..ir.op_view import OpView, rewrite

_VIEWS = {"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
#: An element of an input that is not finite makes one of the result so.
_PASSING = {*_VIEWS, "Add", "ConvGradWeight", "Gemm", "MatMul", "Mul", "ReduceSum", "Sum"}
#: These are finite if the gradients that they read are, but for an overflow.
_LINEAR = {*_PASSING, "AveragePoolGrad", "Concat", "ConvGradInput", "MaxPoolGrad", "Slice", "Split"}
_LINEAR |= {"Expand", "Pad"}
_LINEAR -= {"Mul"}  # Its other factor may be an infinite slope.


def _is_mask(op: Op) -> bool:
    if (op.domain, op.op_type, op.phase) != ("", "Where", Phase.Backward):
        return False
    view = OpView(op)
    fill = view.inputs[2].type
    return view.y.type.dtype == types.FLOAT and fill.shape == () and fill.content == (0,)


def _operands(op: Op) -> Set[Tensor]:
    """Gives the float inputs that the backward pass computes."""
    found = (x for x in op.inputs if x is not None and x.differentiable and x.producer is not None)
    return {
        x
        for x in found
        if x.producer and x.producer.phase == Phase.Backward and x.producer.op_type != "Constant"
    }


def _checked(graph: Graph) -> Set[Tensor]:
    """Finds the tensors that are finite in any step whose outputs are."""
    schedule, found = graph.schedule(), set(graph.outputs)
    for op in reversed(schedule):
        if op.op_type in _PASSING and not found.isdisjoint(op.outputs):
            found.update(filter(None, op.inputs[:2]))
    for op in schedule:
        is_linear = op.phase == Phase.Backward and (op.op_type in _LINEAR or _is_mask(op))
        if is_linear and _operands(op) <= found:
            found.update(filter(None, op.outputs))
    return found


def multiply_by_masks(graph: Graph, inference: Inference) -> None:
    masks = list(filter(_is_mask, graph.schedule()))
    checked = _checked(graph) if masks else set()

    def product(op: OpView) -> Optional[Value]:
        mask, g, _ = op.inputs
        return g * arrays.cast(mask, g.dtype) if g.tensor in checked else None

    for op in masks:
        rewrite(op, inference, product)

"""Turns the float initializers that are settings, such as Resize's scales, into constants."""

from .. import _core
from ..ir import types
from ..ir.builder import building, constant
from .program import Program

_SETTINGS = {
    "Dropout": (1,),
    "OneHot": (1,),
    "Resize": (2,),
    "Upsample": (1,),
}


def inline_static_operands(program: Program) -> None:
    """These inputs have no gradient, so their values hold wherever no feed replaces them."""
    graph = program.graph
    for op in _core.ops_of_type(graph, set(_SETTINGS)):
        inputs = op.inputs
        for slot in () if op.domain else _SETTINGS[op.op_type]:
            tensor = inputs[slot] if slot < len(inputs) else None
            if tensor is None or tensor.name in program.overridable:
                continue
            weight = program.weights.get(tensor.name)
            if weight and weight.size <= types.MOST_CONTENT and weight.dtype in types.CONTENT_TYPES:
                with building(graph, program.inference):
                    inputs[slot] = constant(weight.array(), weight.dtype).tensor
        op.inputs = inputs

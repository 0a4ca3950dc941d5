"""The last touches: no needless op, a producer for each output, and a place for each op."""

from typing import Collection, Dict, Iterable, Optional

import numpy as np
from onnx import AttributeProto, helper

from ... import _core
from ...core import Graph, Op, Tensor
from ...ir import attributes, traits
from ...ir.builder import Value, building, constant
from ...ir.inference import Inference
from .constants import is_empty

_PLACEMENT = ("__ipu_number", "__pipeline_stage", "__execution_phase")
_LAST_PRIORITY = -1e30


def skip_identities(graph: Graph, written: Collection[Tensor]) -> None:
    """A copy of a variable stays: it may be there to hold the value before an update."""
    for op in _core.ops_of_type(graph, {"Identity", "Cast"}):
        (source,), (result,) = op.inputs, op.outputs
        if op.domain or source is None or result is None or source in written:
            continue
        if Value(source).type.dtype != Value(result).type.dtype or op.annotations != (
            source.producer.annotations if source.producer else b""
        ):
            continue
        if not result.is_graph_output and result.name.startswith("pad_"):
            graph.replace_uses(result, source)


def compute_outputs(graph: Graph, inference: Inference) -> None:
    """PopART finds nothing to run for an output that is a constant, and deletes an empty one."""
    for tensor in dict.fromkeys(graph.outputs):
        op, type = tensor.producer, Value(tensor).type
        if op is None or op.op_type != "Constant":
            continue
        blob, annotations = op.attributes, op.annotations
        graph.erase_op(op)
        if is_empty(type):
            shape = Value(tensor).shape
            with building(graph, inference):
                ones = constant(np.zeros([max(size, 1) for size in shape]), type.dtype)
                inputs = [each.tensor for each in (ones, *map(constant, ([0] * len(shape), shape)))]
        else:
            inputs = graph.emit("Constant", [], [type], "", blob)
        op_type = "Slice" if is_empty(type) else "Identity"
        graph.add_op(op_type, [t.name for t in inputs], [tensor.name]).annotations = annotations


def _annotations(op: Optional[Op]) -> Dict[str, AttributeProto]:
    return {} if op is None else {each.name: each for each in attributes.parse(op.annotations)}


def _inherit(op: Op, neighbours: Iterable[Optional[Op]]) -> None:
    own = _annotations(op)
    if any(name in own for name in _PLACEMENT):
        return
    for neighbour in neighbours:
        found = [each for name, each in _annotations(neighbour).items() if name in _PLACEMENT]
        if found:
            op.annotations = attributes.serialise([*own.values(), *found])
            return


def spread_placement(graph: Graph) -> None:
    """Where some ops are placed PopART wants all to be, so the rest go beside a neighbour."""
    order = graph.schedule()
    if not any(op.annotations for op in order):
        return
    for op in order:
        _inherit(op, (tensor.producer for tensor in op.inputs if tensor is not None))
    for op in reversed(order):
        _inherit(op, (each for tensor in op.outputs if tensor for each in tensor.consumers))


def update_last(graph: Graph) -> None:
    """An inference session does not keep a variable's readers before the op that overwrites it."""
    for op in graph.schedule():
        if traits.modified_input(op.domain, op.op_type) is not None and "VarUpdate" in op.op_type:
            priority = helper.make_attribute("__schedule_priority", _LAST_PRIORITY)
            op.annotations = attributes.serialise(
                {priority.name: priority, **_annotations(op)}.values()
            )

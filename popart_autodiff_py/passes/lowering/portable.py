"""Replaces `ai.graphcore` ops by standard ones, so that any ONNX runtime can run the model."""

import warnings
from typing import Iterable, List

from onnx import AttributeProto, NodeProto

from ... import _core
from ...core import Graph
from ...errors import AutodiffWarning, UnsupportedError
from ...ir import control_flow, traits
from ...ir.op_view import OpView, Replacement, rewrite
from ...model import Model, ModelSource
from ...rules import registry
from ...rules.graphcore import ON_ONE_DEVICE
from ..exporting import export
from ..manager import Pass, PassManager
from ..pipeline import NORMALISING
from ..program import Program
from .pipeline import reopen


def _has_graphcore_ops(nodes: Iterable[NodeProto]) -> bool:
    return any(
        node.domain == traits.GRAPHCORE
        or any(
            _has_graphcore_ops(each.g.node)
            for each in node.attribute
            if each.type == AttributeProto.GRAPH
        )
        for node in nodes
    )


def _definition(op: OpView) -> Replacement:
    if op.op_type == "CopyVarUpdate":
        message = "ONNX Runtime keeps no state: CopyVarUpdate gives the new value, and stores none"
        warnings.warn(message, AutodiffWarning, stacklevel=1)
    if op.op.callees and op.op.callees[0].direct:
        return control_flow.inline(op.op.callees[0].graph, op.inputs)
    if op.op_type in ON_ONE_DEVICE:
        return ON_ONE_DEVICE[op.op_type](op)
    decomposition = registry.DECOMPOSITIONS.get((traits.GRAPHCORE, op.op_type))
    return decomposition.function(op) if decomposition else None


def _replace_in(graph: Graph, program: Program) -> List[str]:
    missing = []
    for op in graph.schedule():
        if op.domain == traits.GRAPHCORE and not rewrite(op, program.inference, _definition):
            missing.append(op)
    _core.remove_dead(graph)
    for op in graph.ops():
        op.annotations = b""
    return [str(op) for op in missing if not op.erased]


def _replace(program: Program) -> None:
    missing = [where for graph in program.graphs() for where in _replace_in(graph, program)]
    if missing:
        raise UnsupportedError("\n  ".join(["only PopART can run these ops:", *missing]))


def portable(model: ModelSource) -> Model:
    """The model with standard ops in place of `ai.graphcore` ones, or itself if it has none.

    It computes what one replica would. A variable that PopART would update keeps its value.
    """
    model = model if isinstance(model, Model) else Model(model)
    proto = model._proto
    bodies = [proto.graph.node, *(each.node for each in proto.functions)]
    if not any(map(_has_graphcore_ops, bodies)):
        return model
    program = reopen(model)
    PassManager([*NORMALISING, Pass("portable", _replace, requires=("typed",))]).run(program)
    return export(program)

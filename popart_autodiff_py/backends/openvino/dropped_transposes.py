"""Keeps OpenVINO from misreading an image whose Transpose it has dropped.

It drops a Transpose that only names the layout of a convolution or a pool. If a Reshape reads the
same input, each may claim its memory, and the kernel gets none. If a Reshape and a Transpose
follow, it drops those too, as though the first were still there.
"""

from typing import Any, Callable, Iterable, Set

from ... import _core
from ...core import Graph, Op
from ...ir.builder import Value, ops
from ...ir.op_view import OpView, rewrite
from ...ir.program import Program
from .rewrites import copy

#: The ops for which OpenVINO may choose a layout of its own.
_KERNELS = {"AveragePool", "Conv", "ConvTranspose", "MaxPool"}
#: The ops that read and write the plain layout only.
_PLAIN = {"Flatten", "Gemm", "MatMul", "Reshape", "Transpose"}
#: The nodes of a compiled model that may share the memory of their input.
_SHARERS = {"Concatenation", "Output", "Reshape", "Split"}


def _before(op: Op) -> Iterable[Op]:
    return (x.producer for x in op.inputs if x is not None and x.producer is not None)


def _after(op: Op) -> Iterable[Op]:
    return (reader for y in op.outputs if y is not None for reader in y.consumers)


def _transposes(graph: Graph, neighbours: Callable[[Op], Iterable[Op]]) -> Set[Op]:
    """Finds the Transposes to which a kernel's layout may spread, in one direction."""
    pending = list(_core.ops_of_type(graph, _KERNELS))
    seen = set(pending)
    while pending:
        found = set(neighbours(pending.pop())) - seen
        seen |= found
        pending += [op for op in found if op.op_type not in _PLAIN]
    return {op for op in seen if op.op_type == "Transpose" and OpView(op).y.type.differentiable}


def copy_transposed_images(program: Program) -> None:
    """Puts a copy on the plain side of each such Transpose."""
    graphs = list(program.graphs())
    entering = {op for graph in graphs for op in _transposes(graph, _before)}
    leaving = {op for graph in graphs for op in _transposes(graph, _after)}

    def guarded(op: OpView) -> Value:
        found = ops.Transpose(copy(op.x) if op.op in entering else op.x, **op.attrs)
        return copy(found) if op.op in leaving else found

    for graph in graphs:
        for op in _core.ops_of_type(graph, {"Transpose"}):
            if op in entering or op in leaving:
                rewrite(op, program.inference, guarded)


def _is_dropped(node: Any) -> bool:
    return _kind(node) == "Reorder" and node.get_friendly_name().endswith("_fake")


def _kind(node: Any) -> str:
    return node.get_rt_info()["layerType"].astype(str)


def _is_at_risk(compiled: Any) -> bool:
    for node in filter(_is_dropped, compiled.get_runtime_model().get_ops()):
        readers = [each.get_node() for each in node.input_value(0).get_target_inputs()]
        if sum(_is_dropped(each) or _kind(each) in _SHARERS for each in readers) > 1:
            return True
    return False


def compile_safely(graph: Any, compile_graph: Callable[[Any], Any]) -> Any:
    """Compiles again where OpenVINO's own rewrites have brought the fault about.

    It drops no Transpose that is an output.
    """
    compiled = compile_graph(graph)
    if _is_at_risk(compiled):
        graph.add_outputs(
            [x.output(0) for x in graph.get_ops() if x.get_type_name() == "Transpose"]
        )
        compiled = compile_graph(graph)
        if _is_at_risk(compiled):
            raise RuntimeError("it may misplace a transposed tensor")
    return compiled

"""Applies the table to a program that is being exported, and to a model that is about to run."""

from typing import Iterable, Iterator, List, Set, Tuple

import onnxruntime

from .... import _core
from ....core import Graph, Op
from ....errors import AutodiffError
from ....ir.inference import Inference
from ....ir.target import DEFAULT, Target
from ....model import Model
from ....onnx_io.exporting import export
from ....passes.pipeline import prepare
from ....storage.walking import model_nodes
from ..spellings import SPELLINGS
from .table import FAULTS, Fault, Version

_MAJOR, _MINOR = onnxruntime.__version__.split(".")[:2]
INSTALLED: Version = (int(_MAJOR), int(_MINOR))
#: Rewrites are written for this opset and later, as rules are.
_OPSET = 18


def _op_types(graphs: Iterable[Graph]) -> Set[str]:
    return {op_type for graph in graphs for _, op_type in _core.op_kinds(graph)}


def _matching(fault: Fault, graphs: Iterable[Graph]) -> Iterator[Op]:
    found = (op for graph in graphs for op in _core.ops_of_type(graph, fault.op_types))
    return (op for op in found if not op.domain and fault.matches(op))


def avoid_faults(root: Graph, inference: Inference) -> None:
    """Rewrites what any supported release gets wrong, since a saved model may run on any.

    It mends `root` and all that it calls. A program lowered to an older opset is left alone.
    """
    if inference.opsets[""] >= _OPSET:
        _rewrite(root, inference, (fault for fault in FAULTS if fault.in_exports))


def _rewrite(root: Graph, inference: Inference, faults: Iterable[Fault]) -> None:
    graphs = _core.reachable_graphs(root)
    op_types = _op_types(graphs)
    for fault in faults:
        suspects = op_types if fault.suspects is None else op_types & fault.suspects(inference)
        if fault.rewrite is not None and fault.may_be_among(suspects):
            found = list(_matching(fault, graphs))
            for op in found:
                fault.rewrite(op, inference)
            if found:
                for graph in graphs:  # A decomposition may be written in composites.
                    Target(DEFAULT, SPELLINGS).spell(graph, inference)
                op_types = _op_types(graphs)


def for_session(model: Model) -> Tuple[Model, List[str]]:
    """The model to give the installed release, and the optimisers to switch off for it.

    It is the same model, unless one of its ops has a faulty kernel or none.
    """
    nodes = list(model_nodes(model.structure))
    op_types = {node.op_type for node in nodes}
    faults = [f for f in FAULTS if f.is_in(INSTALLED) and f.may_be_among(op_types)]
    # The process crashes on an axis with an empty name, which an export leaves out.
    has_blank_axis = any(node.op_type == "DFT" and node.input[2:] == [""] for node in nodes)
    if not (faults or has_blank_axis):
        return model, []
    try:
        program = prepare(model)
        faults = [fault for fault in faults if any(_matching(fault, program.graphs()))]
        if has_blank_axis or not all(fault.optimizers for fault in faults):
            _rewrite(program.graph, program.inference, (f for f in faults if not f.in_exports))
            model = export(program)
    except AutodiffError:
        pass  # The runtime may run what we cannot read, so every suspect optimiser goes off.
    return model, sorted({name for fault in faults for name in fault.optimizers})

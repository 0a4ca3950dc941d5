"""Makes a provider's target from a table of the ops that it lacks or gets wrong."""

from typing import Callable, Mapping, Sequence, Tuple

from .... import _core
from ....core import Graph
from ....ir import opdef
from ....ir.composites import Composite, Spelling
from ....ir.inference import Inference
from ....ir.op_view import OpView, Replacement, rewrite
from ....ir.target import Target
from ..faults import avoid_faults

#: Op types, and what emits the same values from other ops, or gives None to leave an op alone.
Row = Tuple[str, Callable[[OpView], Replacement]]


def provider_target(
    name: str, spellings: Mapping[Composite, Spelling], rows: Sequence[Row]
) -> Target:
    """Applies the rows in order. The CPU's faults are avoided too, since it runs what is left."""

    def avoid(root: Graph, inference: Inference) -> None:
        avoid_faults(root, inference)
        for graph in _core.reachable_graphs(root):
            for op_types, replacement in rows:
                keys = set(map(opdef.parsed, op_types.split()))
                for op in _core.ops_of_type(graph, {op_type for _, op_type in keys}):
                    if (op.domain, op.op_type) in keys:
                        rewrite(op, inference, replacement)
                target.spell(graph, inference)  # A decomposition may be written in composites.
        avoid_faults(root, inference)

    target = Target(name, spellings, avoid)
    return target

"""The pass that decides what the joined graph recomputes, and makes that hold when it runs."""

from typing import Collection

from ... import _core
from ...core import BudgetStitcher, Graph, Op, StitchStrategy
from ...errors import SelectionError
from ...ir import control_flow
from ...ir.op_view import rewrite
from ...ir.program import Program
from ...storage.sizes import format_bytes
from ..manager import Pass
from ..simplify import simplify_graph
from ..spelling import spell_graphs
from .costs import Costs, require_static_inputs
from .gating import add_gates

_RECOMPUTING = (StitchStrategy.RecomputeMinimal, StitchStrategy.RecomputeAllNonInputs)
#: A runtime needs room beside the live tensors, for the gaps in its arena and for scratch space.
_RESERVED_SHARE = 1 / 3
#: Within so little, a process's other memory outweighs that room.
_UNRESERVED_BYTES = 16_000_000


def live_share(budget: int) -> int:
    """Gives the part of a budget that the live tensors should fill."""
    return budget - int(max(budget - _UNRESERVED_BYTES, 0) * _RESERVED_SHARE)


def fit_memory(program: Program, budget: int, pinned: Collection[str] = ()) -> None:
    """Recomputes until the tensors that are neither inputs nor outputs fit in `budget` bytes.

    The backward pass goes on reading the tensors named in `pinned`, and not copies of them.
    """
    require_static_inputs(program, "memory_budget")
    spell_graphs(program, program.graph)  # What is inside a composite takes memory too.
    _inline_functions(program)
    costs = Costs(program, pinned)
    costs.warn_of_unsized()
    aim = live_share(budget)
    peak, _ = BudgetStitcher(costs.model).stitch(aim)
    if aim < peak <= budget:  # The least that is possible leaves less room, or none.
        peak, _ = BudgetStitcher(costs.model).stitch(peak)
    if peak > budget:
        raise SelectionError(
            f"the activations cannot fit in {format_bytes(budget)}: the least that is possible is "
            f"{format_bytes(peak, round_up=True)} ({int(peak)} bytes); raise memory_budget "
            "(--memory-budget) to that, or use a smaller batch"
        )
    add_gates(program, costs.model, backward=True)
    program.derivatives["memory"] = {"budget": budget}


def _is_function_call(op: Op) -> bool:
    return any(callee.direct and not callee.attribute for callee in op.callees)


def _inline_functions(program: Program) -> None:
    """Runtimes inline them too, and the best place to cut may lie inside one."""
    graph: Graph = program.graph
    while any(map(_is_function_call, _core.calling_ops(graph))):
        for op in graph.schedule():
            if not _is_function_call(op):
                _core.requeue(op)
                continue
            body = op.callees[0].graph
            rewrite(op, program.inference, lambda call: control_flow.inline(body, call.inputs))  # noqa: B023
        simplify_graph(graph, program.inference)


def _fit(program: Program) -> None:
    budget = program.request and program.request.memory_budget
    if budget is not None:
        # Differentiating again by an inner tensor needs that tensor, not a copy.
        fit_memory(program, budget, pinned=program.derivatives.get("gradients", ()))
    elif program.request and program.request.stitch in _RECOMPUTING:
        add_gates(program, Costs(program).model, backward=False)


FIT_MEMORY = Pass("fit_memory", _fit, requires=("typed", "grown"), ensures=("fitted",))

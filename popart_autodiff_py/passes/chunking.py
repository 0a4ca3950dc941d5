"""Fits Jacobians in memory: refuses one that cannot be held, and finds the chunk for a budget."""

import dataclasses
import functools
import os
from typing import Callable, Iterator, List, Mapping, Optional

from ..autodiff.request import Request
from ..autodiff.vmap_model import derivative_names
from ..core import Tensor
from ..errors import AutodiffError, SelectionError
from ..ir.builder import Value
from ..ir.program import Program
from ..ir.types import TensorType
from ..storage.sizes import format_bytes
from .manager import Pass
from .memory import FIT_MEMORY
from .memory.costs import Costs, bytes_of, require_static_inputs
from .memory.fitting import live_share
from .running import Run
from .simplify import SIMPLIFY

_ARRANGING = ("Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


@functools.lru_cache(maxsize=None)
def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def why_too_large(results: Mapping[str, TensorType]) -> Optional[str]:
    """Says so if this machine cannot hold these results, even with each open size at 1."""
    sizes = {
        name: bytes_of(type.map_dims(lambda dim: dim if isinstance(dim, int) else 1)) or 0
        for name, type in results.items()
    }
    total = sum(sizes.values())
    if total <= machine_memory():
        return None
    name = max(sizes, key=sizes.__getitem__)
    least = "" if results[name].is_static else "at least "
    others = f" of {format_bytes(total)} in all" if len(results) > 1 else ""
    return (
        f"'{name}' ({results[name]}) would take {least}{format_bytes(sizes[name])}{others}, and "
        f"this machine has {format_bytes(machine_memory())} of memory; name less with of= and wrt=, "
        "keep the examples apart with batched=True, or multiply by a vector with vjp, jvp or hvp"
    )


def _check_sizes(program: Program) -> None:
    reason = why_too_large({each.tensor.name: each.type for each in _results(program)})
    if reason:
        raise SelectionError(reason)


def _results(program: Program) -> List[Value]:
    records = (program.derivatives.get(kind, {}) for kind in ("jacobians", "hessians"))
    return [program.value(name) for record in records for name in derivative_names(record)]


class _SmallerChunk(AutodiffError):
    def __init__(self, rows: int) -> None:
        self.rows = rows


def _stacks(program: Program) -> Iterator[Tensor]:
    """Finds the tensors that hold a whole result while it is put in order."""
    for tensor in (value.tensor for value in _results(program)):
        chain = []
        while tensor.producer is not None and tensor.producer.op_type in _ARRANGING:
            source = tensor.producer.inputs[0]
            assert source is not None
            chain.append(tensor := source)
        if tensor.producer is not None and tensor.producer.op_type == "Loop":
            yield from chain


def _fit(program: Program) -> None:
    budget, graph = program.request.memory_budget, program.graph
    if budget is None:
        return FIT_MEMORY.run(program)
    require_static_inputs(program, "memory_budget")
    outputs, rows = graph.outputs, program.derivatives.get("chunks", {}).get("rows", 1)
    graph.outputs = list(dict.fromkeys([*outputs, *_stacks(program)]))  # Outputs are not counted.
    peak = max((step[3] for step in Costs(program).model.profile()[0]), default=0)
    budget = live_share(budget)
    if peak > budget and rows > 1:
        raise _SmallerChunk(max(min(int(rows * budget / peak), rows * 3 // 4), 1))
    FIT_MEMORY.run(program)
    graph.outputs = outputs


def finish_in_chunks(request: Request, start: Callable[[Request], Run]) -> Program:
    """Runs the passes, and again with fewer rows at a time until the activations fit.

    Only at one row at a time is anything recomputed.
    """
    check = Pass("check_sizes", _check_sizes, ("grown",))
    while True:
        run = start(request)
        names = run.passes.names
        run.passes.passes.insert(
            names.index(SIMPLIFY.name) if SIMPLIFY.name in names else len(names), check
        )
        if FIT_MEMORY in run.passes.passes:
            run.passes.replace(FIT_MEMORY.name, dataclasses.replace(FIT_MEMORY, run=_fit))
        try:
            return run.finish()
        except _SmallerChunk as smaller:
            request = dataclasses.replace(request, chunk=smaller.rows)

"""Sequences and optionals. A sequence's gradient is a sequence of its elements' gradients."""

import functools
from typing import List, Optional, Tuple

from ..ir import arrays, control_flow
from ..ir.builder import Value, ops
from ..ir.op_view import OpView, Replacement
from ..ir.types import INT64
from .applying import Gradients
from .registry import decomposition, rule


def _from_start(position: Optional[Value], sequence: Value) -> Value:
    """A position that means the same in a longer or shorter sequence. None is the last."""
    if position is None:
        return ops.SequenceLength(sequence) - 1
    position = arrays.scalar(position)
    if position.constant is not None and position.constant >= 0:
        return position
    return ops.Where(position < 0, position + ops.SequenceLength(sequence), position)


@rule("SequenceConstruct")
def sequence_construct(op: OpView, g: Value) -> Gradients:
    return [functools.partial(ops.SequenceAt, g, slot) for slot in range(len(op.inputs))]


@rule("SequenceAt")
def sequence_at(op: OpView, g: Value) -> Gradients:
    position = _from_start(op.inputs[1], op.x)
    return ops.SequenceInsert(ops.SequenceErase(arrays.zeros_like(op.x), position), g, position)


@rule("SequenceInsert")
def sequence_insert(op: OpView, g: Value) -> Gradients:
    given = op.input(2)
    position = -1 if given is None else _from_start(given, op.x)
    return lambda: ops.SequenceErase(g, position), lambda: ops.SequenceAt(g, position)


@rule("SequenceErase")
def sequence_erase(op: OpView, g: Value) -> Gradients:
    position = _from_start(op.input(1), op.x)
    return ops.SequenceInsert(g, arrays.zeros_like(ops.SequenceAt(op.x, position)), position)


@rule("SplitToSequence")
def split_to_sequence(op: OpView, g: Value) -> Gradients:
    """An empty axis gives an empty sequence, which cannot be joined without a spare element."""
    x = op.x
    axis, sizes = op.attrs["axis"] % x.rank, x.dims
    is_stacked = op.input(1) is None and not op.attrs["keepdims"]
    if isinstance(x.shape[axis], int) and x.shape[axis] > 0:
        return ops.ConcatFromSequence(g, axis=axis, new_axis=is_stacked)
    spare = arrays.full(
        [*sizes[:axis], *([] if is_stacked else [1]), *sizes[axis + 1 :]], 0, x.dtype
    )
    joined = ops.ConcatFromSequence(ops.SequenceInsert(g, spare), axis=axis, new_axis=is_stacked)
    return ops.Slice(joined, [0], [-1], [axis])


@rule("ConcatFromSequence")
def concat_from_sequence(op: OpView, g: Value) -> Gradients:
    axis = op.attrs["axis"]
    if op.attrs["new_axis"]:
        return ops.SplitToSequence(g, axis=axis, keepdims=0)

    def size_at(position: Value) -> Tuple[List[Value], List[Value]]:
        return [], [ops.Gather(ops.Shape(ops.SequenceAt(op.x, position)), axis)]

    elements = op.x.type.elements
    if elements:
        sizes = ops.Identity([size_at(arrays.scalar(k))[1][0] for k in range(len(elements))])
    else:
        (sizes,) = control_flow.loop(ops.SequenceLength(op.x), [], size_at)
    return ops.SplitToSequence(g, arrays.cast(sizes, INT64), axis=axis)


@decomposition("SequenceMap")
def sequence_map(op: OpView) -> Replacement:
    body, own = op.op.callees[0].graph, len(op.inputs) - op.op.num_captures
    outputs = [op.output(slot) for slot in range(op.num_outputs)]

    def step(position: Value, *results: Value) -> Tuple[List[Value], List[Value]]:
        items = [ops.SequenceAt(x, position) if x.type.containers else x for x in op.inputs[:own]]
        mapped = control_flow.inline(body, [*items, *op.inputs[own:]])
        return list(map(ops.SequenceInsert, results, mapped)), []

    empty = [ops.SequenceEmpty(dtype=y.dtype).assume(y.type) for y in outputs]
    return control_flow.loop(ops.SequenceLength(op.x), empty, step)


@rule("Optional")
def optional(op: OpView, g: Value) -> Gradients:
    return ops.OptionalGetElement(g)


@rule("OptionalGetElement")
def optional_get_element(op: OpView, g: Value) -> Gradients:
    return arrays.optional_like(g, op.x) if op.x.type.containers[:1] == ("optional",) else g

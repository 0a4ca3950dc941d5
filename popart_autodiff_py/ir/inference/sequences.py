"""What is known of a sequence's elements."""

from typing import Any, List, Optional, Sequence

from .. import types
from ..types import Shape, TensorType
from .shapes import joined, with_size
from .signature import Signature, UnknownError, infers


def _holding(sequence: TensorType, items: Sequence[TensorType]) -> TensorType:
    """A sequence's gradient takes its type, so that must not say what its floats are."""
    if len(items) > types.MOST_CONTENT:
        return sequence
    held = tuple(item.without_content() if item.differentiable else item for item in items)
    return sequence._replace(elements=held)


def _elements(op: Signature) -> List[TensorType]:
    elements = op.input(0).elements
    if elements is None:
        raise UnknownError
    return list(elements)


def _position(op: Signature, slot: int, default: int) -> Any:
    return op.numbers(slot)[0] if op.has(slot) else default


@infers("SequenceEmpty", "SequenceConstruct")
def _sequence_construct(op: Signature) -> TensorType:
    return _holding(op.outputs[0], [op.input(slot) for slot in range(len(op.inputs))])


@infers("SplitToSequence")
def _split_to_sequence(op: Signature) -> TensorType:
    shape, axis = op.shape(0), op.attrs["axis"] % len(op.shape(0))
    if op.has(1) and op.shape(1):
        sizes = op.items(1)
    else:
        chunk, total = op.numbers(1)[0] if op.has(1) else 1, shape[axis]
        if not isinstance(total, int) or total > chunk * types.MOST_CONTENT:
            raise UnknownError
        sizes = [min(chunk, total - start) for start in range(0, total, chunk)]
    shapes = [with_size(shape, axis, size) for size in sizes]
    if not op.has(1) and not op.attrs["keepdims"]:
        shapes = [each[:axis] + each[axis + 1 :] for each in shapes]
    return _holding(op.outputs[0], [TensorType(op.input(0).dtype, each) for each in shapes])


@infers("SequenceAt")
def _sequence_at(op: Signature) -> TensorType:
    return _elements(op)[op.numbers(1)[0]]


@infers("SequenceInsert")
def _sequence_insert(op: Signature) -> TensorType:
    items, result = _elements(op), op.outputs[0]
    if not items:
        result = result._replace(shape=op.input(1).shape)
    if op.has(2) and not op.input(2).is_constant:
        return result
    items.insert(_position(op, 2, len(items)), op.input(1))
    return _holding(result, items)


@infers("SequenceErase")
def _sequence_erase(op: Signature) -> TensorType:
    items = _elements(op)
    del items[_position(op, 1, -1)]
    return _holding(op.outputs[0], items)


@infers("ConcatFromSequence")
def _concat_from_sequence(op: Signature) -> Optional[Shape]:
    shapes: List[Any] = [item.shape for item in _elements(op)]
    if not op.attrs["new_axis"]:
        return joined(shapes, op.attrs["axis"])
    axis = op.attrs["axis"] % (len(shapes[0]) + 1)
    return joined([(*shape[:axis], 1, *shape[axis:]) for shape in shapes], axis)

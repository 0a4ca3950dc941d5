"""Einsum and Det."""

import functools
from typing import List, Sequence, Tuple

from ..ir import arrays, control_flow, equations
from ..ir.builder import Value, ops
from ..ir.op_view import OpView
from .applying import Gradients
from .registry import rule

#: Up to this size all cofactors are found at once, which takes size^4 elements for each matrix.
_LARGEST_UNLOOPED = 16

#: A value, and a letter for each of its axes.
Term = Tuple[Value, str]


def _contract(terms: Sequence[Term], result: str) -> Value:
    values, letters = zip(*terms)
    if letters == (result,):
        return values[0]
    return ops.Einsum(*values, equation=f"{','.join(letters)}->{result}")


@rule("Einsum")
def einsum(op: OpView, g: Value) -> Gradients:
    letters, result = equations.explicit(op.attrs["equation"], [x.rank for x in op.inputs])
    terms = list(zip(op.inputs, letters))
    return [
        functools.partial(_by_operand, term, [(g, result), *terms[:slot], *terms[slot + 1 :]])
        for slot, term in enumerate(terms)
    ]


def _by_operand(term: Term, others: Sequence[Term]) -> Value:
    x, letters = term
    distinct = "".join(dict.fromkeys(letters))
    shared = "".join(c for c in distinct if any(c in theirs for _, theirs in others))
    found = _contract(others, shared)
    found = arrays.unsqueeze(found, [axis for axis, c in enumerate(distinct) if c not in shared])
    # Along any letter, either this operand or all the others may have been broadcast.
    diagonal = _contract([term], distinct)
    if found.shape != diagonal.shape:
        found = arrays.sum_to(ops.Expand(found, arrays.shape_of(diagonal)), diagonal)

    repeats = [axis for axis, c in enumerate(letters) if letters.index(c) != axis]
    found = arrays.unsqueeze(found, repeats)
    for axis in repeats:
        index = arrays.arange(x.dim(axis))
        pair = (arrays.along(index, each, x.rank) for each in (letters.index(letters[axis]), axis))
        found = ops.Where(ops.Equal(*pair), found, 0)
    return found


@rule("Det")
def det(op: OpView, g: Value) -> Gradients:
    """Each cofactor is a determinant, so a singular matrix is no special case at any order."""
    x = arrays.widen(op.x)
    index = arrays.arange(x.dim(-1))
    eye = ops.Equal(arrays.unsqueeze(index, [1]), index)
    unit_rows = arrays.unsqueeze(arrays.cast(eye, x.dtype), [1])

    def one_row(row: Value) -> Tuple[List[Value], List[Value]]:
        is_replaced = arrays.unsqueeze(ops.Equal(index, row), [1])
        return [], [ops.Det(ops.Where(is_replaced, unit_rows, arrays.unsqueeze(x, [-3])))]

    if isinstance(x.shape[-1], int) and x.shape[-1] <= _LARGEST_UNLOOPED:
        is_replaced = arrays.unsqueeze(eye, [1, 3])
        cofactors = ops.Det(ops.Where(is_replaced, unit_rows, arrays.unsqueeze(x, [-4, -3])))
    else:
        (rows,) = control_flow.loop(x.dim(-1), [], one_row)
        cofactors = arrays.reshape_like(arrays.move_axis(rows, 0, -2), x)
    return arrays.unsqueeze(g, [-2, -1]) * arrays.cast(cofactors, g.dtype)

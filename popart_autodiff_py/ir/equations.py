"""Einsum's equations."""

import string
from typing import List, Sequence, Tuple

from ..errors import ModelError


def explicit(equation: str, ranks: Sequence[int]) -> Tuple[List[str], str]:
    """A letter for every axis of each operand and of the result, with no ellipsis left."""
    left, arrow, result = "".join(equation.split()).partition("->")
    terms = left.split(",")
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    spare = [letter for letter in string.ascii_letters if letter not in equation]
    fits = all(span >= 0 if "..." in term else span == 0 for term, span in zip(terms, spans))
    if len(terms) != len(ranks) or not fits or max(spans) > len(spare):
        raise ModelError(f"the equation '{equation}' does not fit inputs of ranks {list(ranks)}")
    batch = "".join(spare[: max(spans)])
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    operands = [term.replace("...", batch[len(batch) - span :]) for term, span in zip(terms, spans)]
    return operands, result.replace("...", batch)

"""Roughly how much arithmetic an op takes: two for a multiply-add, else one for each element."""

import math
from typing import Callable, Dict

from ...core import Op
from ...ir import attributes, traits
from ...ir.builder import Value

_FREE = frozenset({"Constant", "Shape", "Size"})
#: These visit only what they write.
_PICKING = frozenset({"Gather", "GatherElements", "GatherND", "Slice", "SequenceAt"})


def _shape(op: Op, slot: int) -> tuple:
    """A size that is not known counts as 1."""
    tensor = op.inputs[slot]
    shape = Value(tensor).type.shape if tensor is not None else None
    return tuple(size if isinstance(size, int) else 1 for size in shape or (1,))


def _most_elements(tensors: list) -> int:
    shapes = (Value(tensor).type.shape or () for tensor in tensors if tensor is not None)
    return max((math.prod(n for n in shape if isinstance(n, int)) for shape in shapes), default=0)


def _gemm(op: Op, written: int) -> int:
    transposed = attributes.decode(None, op.attributes).get("transA")
    return 2 * written * _shape(op, 0)[0 if transposed else -1]


def _einsum(op: Op, written: int) -> int:
    terms = attributes.decode(None, op.attributes)["equation"].replace(" ", "")
    operands, _, result = terms.partition("->")
    summed: Dict[str, int] = {}
    for slot, term in zip(range(len(op.inputs)), operands.split(",")):
        before, _, after = term.partition("...")
        shape = _shape(op, slot)
        for label, size in (*zip(before, shape), *zip(reversed(after), reversed(shape))):
            if label not in result and ("->" in terms or operands.count(label) > 1):
                summed[label] = max(size, summed.get(label, 1))
    return len(op.inputs) * written * math.prod(summed.values())


def _recurrent(op: Op, written: int) -> int:
    return 2 * math.prod(_shape(op, 0)[:2]) * sum(math.prod(_shape(op, s)) for s in (1, 2))


def _pool(op: Op, written: int) -> int:
    return written * math.prod(attributes.decode(None, op.attributes).get("kernel_shape", ()))


_COUNTS: Dict[str, Callable[[Op, int], int]] = {
    "MatMul": lambda op, written: 2 * written * _shape(op, 0)[-1],
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Conv": lambda op, written: 2 * written * math.prod(_shape(op, 1)[1:]),
    "ConvTranspose": lambda op, _: 2 * math.prod(_shape(op, 0)) * math.prod(_shape(op, 1)[1:]),
    "Attention": lambda op, _: 4 * math.prod(_shape(op, 0)) * math.prod(_shape(op, 1)[-2:-1]),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
}


def arithmetic_of(op: Op) -> int:
    """For an op that calls no graph."""
    op_type = "" if op.domain else op.op_type
    is_view = traits.viewed_input(op.domain, op.op_type) is not None and not op.domain
    if op_type in _FREE or is_view:
        return 0
    written = _most_elements(op.outputs)
    if op_type in _COUNTS:
        return _COUNTS[op_type](op, written)
    return written if op_type in _PICKING else max(written, _most_elements(op.inputs))

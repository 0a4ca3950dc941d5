"""Output shapes for the ops whose inference in ONNX loses symbolic dimensions."""

import itertools
import math
from typing import Any, List, Optional, Sequence

from onnx import numpy_helper

from ...storage.weights import Weight
from .. import dims, equations, types
from ..dims import Dim, Symbol
from ..types import Shape, TensorType
from .signature import Signature, UnknownError, infers

#: Exporters write "to the end" as a huge index. No axis is this long.
_ENDLESS = 2**31 - 1


def broadcast(shapes: Sequence[Sequence[Any]]) -> Shape:
    def merge(sizes: Sequence[Any]) -> Optional[Dim]:
        result: Dim = 1
        for size in sizes:
            if size is not None:
                result = dims.broadcast(result, size)
        is_settled = isinstance(result, int) and result != 1
        return result if is_settled or None not in sizes else None

    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(map(merge, columns))[::-1]


@infers("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where", "BitShift")
@infers("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "And", "Or", "Xor")
def _broadcasting(op: Signature) -> Shape:
    return broadcast([op.shape(slot) for slot in range(len(op.inputs))])


@infers("Identity")
def _identity(op: Signature) -> TensorType:
    return op.input(0)


@infers("MeanVarianceNormalization", "GroupNormalization")
@infers("Detach", domain="ai.graphcore")
def _like_input(op: Signature) -> TensorType:
    return op.input(0).without_content()


@infers("Gradient", domain="ai.onnx.preview.training")
def _gradient(op: Signature) -> List[TensorType]:
    return [op.input(slot).without_content() for slot in range(len(op.outputs))]


@infers("Constant")
def _constant(op: Signature) -> TensorType:
    (name, value), declared = next(iter(op.attrs.items())), op.outputs[0]
    is_large = math.prod(declared.shape or ()) > types.MOST_CONTENT
    if is_large or declared.dtype not in types.CONTENT_TYPES:
        return declared
    if name == "sparse_value":
        return types.type_of_array(Weight.from_sparse(value).array(), declared.dtype)
    if name == "value":
        return types.type_of_array(numpy_helper.to_array(value), declared.dtype)
    return declared._replace(content=value if isinstance(value, tuple) else (value,))


@infers("MatMul")
def _matmul(op: Signature) -> Shape:
    a, b = op.shape(0), op.shape(1)
    return (*broadcast([a[:-2], b[:-2]]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


@infers("Reshape")
def _reshape(op: Signature) -> Shape:
    target = op.items(1)
    given = op.input(0).shape
    for axis, size in enumerate(target):
        if size == 0 and not op.attrs.get("allowzero"):
            target[axis] = given[axis] if given else None
        elif size is not None and not dims.is_non_negative(size) and size not in (given or ()):
            target[axis] = None
        elif isinstance(size, Symbol) and not op.attrs.get("allowzero") and axis < len(given or ()):
            target[axis] = dims.unless_zero(size, op.shape(0)[axis], op.shape(0))
    if target.count(None) == 1 and given is not None:
        left, known = list(given), []
        for size in target:
            if isinstance(size, Symbol) and size in left:
                left.remove(size)
            elif size is not None:
                known.append(size)
        target[target.index(None)] = dims.quotient(dims.product(left), dims.product(known))
    return tuple(target)


@infers("Flatten")
def _flatten(op: Signature) -> Shape:
    shape, axis = op.shape(0), op.attrs["axis"]
    return dims.product(shape[:axis]), dims.product(shape[axis:])


@infers("Squeeze", "Unsqueeze")
def _squeeze(op: Signature) -> Optional[Shape]:
    if op.outputs[0].shape is not None:
        return None
    change = len(op.items(1)) * (1 if op.op_type == "Unsqueeze" else -1)
    if change == 0:
        raise UnknownError
    return (None,) * (len(op.shape(0)) + change)


@infers("Expand")
def _expand(op: Signature) -> Shape:
    return broadcast([op.shape(0), op.items(1)])


@infers("ConstantOfShape")
def _constant_of_shape(op: Signature) -> Shape:
    return tuple(op.items(0))


@infers("Tile")
def _tile(op: Signature) -> Shape:
    return tuple(None if n is None else size * n for size, n in zip(op.shape(0), op.items(1)))


@infers("Concat")
def _concat(op: Signature) -> Shape:
    return joined([op.shape(slot) for slot in range(len(op.inputs))], op.attrs["axis"])


def joined(shapes: Sequence[Shape], axis: int) -> Shape:
    def doubt(size: Dim) -> int:
        """ONNX Runtime lets an empty part have any shape."""
        return (1 if size.name else 2) if isinstance(size, Symbol) else 0 if size else 3

    shape = [min(sizes, key=doubt) for sizes in zip(*shapes)]
    shape[axis] = sum(each[axis] for each in shapes)
    return tuple(shape)


def with_size(shape: Shape, axis: int, size: Any) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], size, *shape[axis + 1 :])


@infers("Split")
def _split(op: Signature) -> List[Shape]:
    shape, axis, count = op.shape(0), op.attrs["axis"], len(op.outputs)
    if op.has(1):
        sizes = op.items(1)
    else:
        chunk = (shape[axis] + (count - 1)) // count
        sizes = [chunk] * (count - 1) + [shape[axis] - chunk * (count - 1)]
    return [with_size(shape, axis, size) for size in sizes]


def _position(index: Any, size: Dim) -> Optional[Dim]:
    """Where an index of a forward slice lands on an axis."""
    if index is None or index == size:
        return index
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return size if index > 0 else 0
    if dims.is_non_negative(index):
        return 0 if index == 0 else dims.minimum(index, size)
    taken = dims.minimum(-index, size) if isinstance(index, int) else None
    return None if taken is None else size - taken


def _slice_length(size: Dim, start: Any, end: Any, step: Any) -> Optional[Dim]:
    if not isinstance(step, int):
        return None
    if step < 0:
        is_whole = start == -1 and isinstance(end, int) and end <= -_ENDLESS
        return (size - step - 1) // -step if is_whole else None
    first, last = _position(start, size), _position(end, size)
    if first is None or last is None:
        return None
    is_ordered = first == 0 or last == size or dims.is_non_negative(last - first)
    return (last - first + step - 1) // step if is_ordered else None


def _runs_back_from_nowhere(op: Signature) -> bool:
    """Backwards up to the largest index is nothing in ONNX, and everything in ONNX Runtime."""
    pairs = zip(op.items(2), op.items(4)) if op.has(4) else ()
    return any(end in (_ENDLESS, 2**63 - 1) and step < 0 for end, step in pairs)


@infers("Slice")
def _slice(op: Signature) -> TensorType:
    shape, inferred = list(op.shape(0)), op.outputs[0]
    if inferred.is_static and not _runs_back_from_nowhere(op):
        return inferred
    try:
        starts, ends = op.items(1), op.items(2)
        axes = op.numbers(3) if op.has(3) else range(len(starts))
        steps = op.items(4) if op.has(4) else [1] * len(starts)
    except UnknownError:
        return inferred._replace(shape=(None,) * len(shape))
    for axis, start, end, step in zip(axes, starts, ends, steps):
        shape[axis] = _slice_length(shape[axis], start, end, step)
    return inferred._replace(shape=tuple(shape))


@infers("Pad")
def _pad(op: Signature) -> Shape:
    shape = list(op.shape(0))
    try:
        pads = op.items(1)
        axes = op.numbers(3) if op.has(3) else range(len(shape))
    except UnknownError:
        return (None,) * len(shape)
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        shape[axis] = None if before is None or after is None else shape[axis] + before + after
    return tuple(shape)


@infers("Range")
def _range(op: Signature) -> Shape:
    (start,), (limit,), (delta,) = op.items(0), op.items(1), op.numbers(2)
    span = limit - start
    if not (isinstance(span, Symbol) and delta > 0 and dims.is_non_negative(span)):
        raise UnknownError
    return ((span + (delta - 1)) // delta,)


@infers("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSumSquare")
@infers("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
def _reduce(op: Signature) -> TensorType:
    keeps = op.attrs["keepdims"]
    if not (op.has(1) or keeps or op.attrs["noop_with_empty_axes"]):
        return op.outputs[0]._replace(shape=())
    shape = op.shape(0)
    if op.has(1) and not op.input(1).is_constant and op.input(1).shape != (0,):
        # Either a size stays or it becomes 1.
        kept = tuple(1 if size == 1 else None for size in shape)
        result = kept if keeps else (None,) * (len(shape) - len(op.items(1)))
        return op.outputs[0]._replace(shape=result)
    axes = {axis % len(shape) for axis in op.numbers(1)} if op.has(1) else set()
    if not axes and not op.attrs["noop_with_empty_axes"]:
        axes = set(range(len(shape)))
    sizes = [
        1 if axis in axes else size for axis, size in enumerate(shape) if keeps or axis not in axes
    ]
    return op.outputs[0]._replace(shape=tuple(sizes))


@infers("TopK")
def _top_k(op: Signature) -> List[Shape]:
    return [with_size(op.shape(0), op.attrs["axis"], op.items(1)[0])] * 2


@infers("Einsum")
def _einsum(op: Signature) -> TensorType:
    """ONNX takes each letter's first size, which may be one that is broadcast."""
    shapes = [op.shape(slot) for slot in range(len(op.inputs))]
    operands, result = equations.explicit(op.attrs["equation"], list(map(len, shapes)))
    axes = [pair for letters, shape in zip(operands, shapes) for pair in zip(letters, shape)]
    sizes = [broadcast([[size] for c, size in axes if c == letter])[0] for letter in result]
    return TensorType(op.input(0).dtype, tuple(sizes))


def _item(op: Signature, slot: int) -> Any:
    (item,) = op.items(slot)
    return item


def _bins(op: Signature, length: Any) -> Any:
    return length // 2 + 1 if length is not None and op.attrs["onesided"] else length


@infers("DFT")
def _dft(op: Signature) -> TensorType:
    shape = op.shape(0)[:-1]
    is_real = op.attrs["inverse"] and op.attrs["onesided"]
    axis = _item(op, 2) if op.has(2) else op.attrs.get("axis", -2)
    if isinstance(axis, int):
        axis %= len(shape) + 1
        length = _item(op, 1) if op.has(1) else 2 * (shape[axis] - 1) if is_real else shape[axis]
        shape = with_size(shape, axis, length if is_real else _bins(op, length))
    elif op.has(1) or op.attrs["onesided"]:
        shape = (None,) * len(shape)
    return TensorType(op.input(0).dtype, (*shape, 1 if is_real else 2))


@infers("STFT")
def _stft(op: Signature) -> TensorType:
    batch, total = op.shape(0)[:2]
    length = _item(op, 3) if op.has(3) else op.shape(2)[0] if op.has(2) else total
    step = _item(op, 1)
    frames = (total - length) // step + 1 if length is not None and isinstance(step, int) else None
    return TensorType(op.input(0).dtype, (batch, frames, _bins(op, length), 2))


@infers("MelWeightMatrix")
def _mel_weight_matrix(op: Signature) -> Shape:
    length = _item(op, 1)
    return None if length is None else length // 2 + 1, _item(op, 0)


@infers("GatherND")
def _gather_nd(op: Signature) -> Shape:
    *leading, depth = op.shape(1)
    return (*leading, *op.shape(0)[op.attrs["batch_dims"] + depth :])


@infers("Compress")
def _compress(op: Signature) -> Shape:
    return with_size(op.shape(0), op.attrs["axis"], None) if "axis" in op.attrs else (None,)


@infers("OneHot")
def _one_hot(op: Signature) -> Shape:
    shape, depth = list(op.shape(0)), _item(op, 1)
    size = int(depth) if isinstance(depth, float) else depth
    shape.insert(op.attrs["axis"] % (len(shape) + 1), size)
    return tuple(shape)

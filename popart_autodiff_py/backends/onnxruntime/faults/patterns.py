"""Whether an op has a fault. These run on every export, so the cheapest test comes first."""

from typing import Any, Dict, List, Optional

from onnx import TensorProto

from ....core import Op, Tensor
from ....ir import attributes, dims, equations, types
from ....ir.types import TensorType

#: The Transpose optimiser moves nothing through these. Any other op is taken to let it pass.
_OPAQUE = frozenset(
    """AveragePool BatchNormalization Conv ConvTranspose Flatten Gather Gemm GlobalAveragePool
    InstanceNormalization LayerNormalization MatMul""".split()
)


def _input(op: Op, slot: int) -> Optional[Tensor]:
    inputs = op.inputs
    return inputs[slot] if slot < len(inputs) else None


def _type(tensor: Optional[Tensor]) -> TensorType:
    return (tensor and tensor.type) or types.UNKNOWN


def _attribute(op: Op, name: str) -> Any:
    blob = op.attributes
    return attributes.decode(None, blob).get(name) if name.encode() in blob else None


def trains_with_unread_mask(op: Op) -> bool:
    training, mask = _input(op, 2), [*op.outputs, None][1]
    is_read = mask is not None and bool(mask.consumers or mask.is_graph_output)
    return training is not None and _type(training).content != (False,) and not is_read


def trains_with_inner_statistics(op: Op) -> bool:
    if not _attribute(op, "training_mode") or _type(_input(op, 0)).shape is None:
        return False
    statistics = [each for each in op.outputs[1:] if each is not None and each.is_graph_output]
    return len(statistics) < 2 or bool(op.graph.call_sites())


def accumulates(op: Op) -> bool:
    has_ranks = all(_type(each).shape is not None for each in op.inputs)
    return _attribute(op, "reduction") in ("add", "mul", "max", "min") and has_ranks


def has_empty_input(op: Op) -> bool:
    shapes = [_type(each).shape for each in op.inputs]
    return None not in shapes and any(0 in (shape or ()) for shape in shapes)


def may_have_no_axes(op: Op) -> bool:
    if not _attribute(op, "noop_with_empty_axes"):
        return False
    shape = _type(_input(op, 1)).shape
    return shape is None or not all(isinstance(size, int) and size for size in shape)


def counts_axes_of_empty_from_end(op: Op) -> bool:
    shape, axes = _type(_input(op, 0)).shape, _input(op, 1)
    if not shape or axes is None or all(isinstance(size, int) and size for size in shape):
        return False
    if _type(axes).is_constant:
        return min(_type(axes).content or (0,)) < 0
    return not axes.internal  # Ours count from the start.


def may_reverse_nothing(op: Op) -> bool:
    lengths = _input(op, 1)
    if lengths is None or 0 in (_type(_input(op, 0)).shape or ()):
        return False
    if _type(lengths).is_constant:
        return 0 in (_type(lengths).content or ())
    source = lengths.producer
    return not (lengths.internal and source is not None and source.op_type == "Where")  # Ours.


def summed_size(op: Op) -> Any:
    """The size that a MatMul or a Gemm sums over, or None if a rank is unknown."""
    left, right = (_type(_input(op, slot)).shape for slot in (0, 1))
    if not left or not right:
        return None
    is_gemm = op.op_type == "Gemm"
    size = left[-2 if is_gemm and len(left) > 1 and _attribute(op, "transA") else -1]
    other = right[-1 if len(right) == 1 or (is_gemm and _attribute(op, "transB")) else -2]
    return other if isinstance(other, int) else size


def sums_over_nothing(op: Op) -> bool:
    return has_empty_input(op) and summed_size(op) == 0


def may_sum_over_nothing(op: Op) -> bool:
    return isinstance(summed_size(op), dims.Symbol)


def broadcasts_a_first_size(op: Op) -> bool:
    shapes = [_type(each).shape for each in op.inputs]
    if None in shapes:
        return False
    ranks = [len(shape or ()) for shape in shapes]
    operands, result = equations.explicit(_attribute(op, "equation"), ranks)
    first: Dict[str, Any] = {}
    return any(
        dims.may_stretch(first.setdefault(letter, size), size)
        for letters, shape in zip(operands, shapes)
        for letter, size in zip(letters, shape or ())
        if letter in result
    )


def emptied_axes(op: Op) -> List[int]:
    """The axes of an Expand's input, from the end, that it takes to a size of 0."""
    shape, target = _type(_input(op, 0)).shape or (), _type(_input(op, 1)).content or ()
    return [-k for k, size in enumerate(target[::-1][: len(shape)], 1) if size == 0 != shape[-k]]


def expands_to_zero(op: Op) -> bool:
    return 0 in (_type(_input(op, 1)).content or ()) and bool(emptied_axes(op))


def may_wrap_constant(op: Op) -> bool:
    element = _input(op, 0)
    if element is None or _type(element).containers or not _type(element).dtype:
        return False
    return element.producer is None or element.producer.op_type != "Loop"


def is_float64(op: Op) -> bool:
    return _type(_input(op, 0)).dtype == types.DOUBLE


def keeps_order(op: Op) -> bool:
    order = list(_attribute(op, "perm") or ())
    return bool(order) and order == sorted(order)


def is_unnamed(op: Op) -> bool:
    return not op.name


def may_be_transposed(tensor: Optional[Tensor]) -> bool:
    """Whether the optimiser could move a Transpose down to this tensor, once it inlines calls."""
    pending, seen = [tensor], set()
    while pending:
        each = pending.pop()
        shape = _type(each).shape
        if each is None or each in seen or (shape is not None and len(shape) < 2):
            continue
        seen.add(each)
        op = each.producer
        if each.graph.call_sites() if op is None else op.op_type == "Transpose" or op.callees:
            return True
        if op is not None and op.op_type not in _OPAQUE:
            pending += op.inputs
    return False


def is_transposed_by_vector(op: Op) -> bool:
    return len(_type(_input(op, 1)).shape or ()) == 1 and may_be_transposed(_input(op, 0))


def is_transposed_float64(op: Op) -> bool:
    return is_float64(op) and any(map(may_be_transposed, op.inputs))


def is_spoiled_by_transpose(op: Op) -> bool:
    """The optimiser permutes pads and scales as if `axes` were absent, and leaves blocks of scales
    as they are. It also takes an interpolating Resize to layouts that have no kernel."""
    x = _input(op, 0)
    if op.op_type == "Resize":
        is_fragile = _attribute(op, "axes") or _attribute(op, "mode") not in (None, "nearest")
    else:
        is_fragile = _input(op, 3) if op.op_type == "Pad" else _attribute(op, "block_size")
    return bool(is_fragile) and may_be_transposed(x)


def follows_fragile_dequantisation(op: Op) -> bool:
    x = _input(op, 0)
    source = None if x is None else x.producer
    if source is None or source.op_type != "DequantizeLinear":
        return False
    loses_sign = _type(_input(source, 0)).dtype != TensorProto.UINT8 and _input(source, 2) is None
    is_per_axis = _type(_input(source, 1)).shape != ()
    return bool(_attribute(source, "block_size")) or (is_per_axis and loses_sign)


def moves_signed_dequantisation(op: Op) -> bool:
    x = _input(op, 0)
    source = None if x is None else x.producer
    while source is not None and source.op_type == "Identity":
        x = _input(source, 0)
        source = None if x is None else x.producer
    if source is None or source.op_type != "DequantizeLinear":
        return False
    is_signed = _type(_input(source, 0)).dtype == TensorProto.INT8
    y = op.outputs[0]
    readers = {each.op_type for each in y.consumers} if y else set()
    return (
        is_signed and _type(_input(source, 1)).shape in ((), (1,)) and readers != {"QuantizeLinear"}
    )


def pads_output_by_a_stride(op: Op) -> bool:
    extra = _attribute(op, "output_padding")
    if not extra or _attribute(op, "output_shape") or _type(_input(op, 0)).shape is None:
        return False
    is_explicit = _attribute(op, "auto_pad") in (None, "NOTSET", "VALID")
    strides = _attribute(op, "strides") or [1] * len(extra)
    return is_explicit and any(size >= stride for size, stride in zip(extra, strides))

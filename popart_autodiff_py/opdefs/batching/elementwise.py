"""Ops that work on each element alone, random ones among them."""

from ...ir import arrays, types
from ...ir.builder import Value, ops
from ...ir.composites import DOMAIN
from ...ir.opdef import batches
from ...ir.traits import GRAPHCORE
from .rows import Batched, BatchedOp, Result, reshape_rows, shifted

_UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh BitCast BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf
    Exp Expm1 Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh
    ThresholdedRelu"""
_BROADCASTING = """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual
    Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor"""
UNARY, BROADCASTING = frozenset(_UNARY.split()), frozenset(_BROADCASTING.split())


@batches(*UNARY)
@batches("Gelu", "Logistic", "Silu", domain=DOMAIN)
@batches("Det", "Trilu")  # They take any number of leading axes.
def unary(op: BatchedOp) -> Result:
    return op.again(*op.inputs)


@batches("Detach", domain=GRAPHCORE)
def detach(op: BatchedOp) -> Result:
    return ops("Detach", op.x, outputs=[op.x.type], domain=GRAPHCORE)


@batches("CastLike", inputs=2)
def cast_like(op: BatchedOp) -> Result:
    return ops.Cast(op.full(), to=op.inputs[1].dtype, **op.attrs)


@batches(*BROADCASTING, inputs=None)
@batches("StrongMul", "StrongDiv", domain=DOMAIN, inputs=2)
def broadcasting(op: BatchedOp) -> Result:
    slots = range(len(op.inputs))
    rank = max(map(op.rank, slots))
    return op.again(*(op.aligned(slot, rank) for slot in slots))


@batches("PRelu", inputs=2)
def prelu(op: BatchedOp) -> Result:
    return op.again(op.full(), op.aligned(1, op.rank()))


@batches("Clip", inputs=3)
def clip(op: BatchedOp) -> Result:
    """Bounds that differ by row are chosen with Where, whose gradient at a tie is Clip's."""
    if not any(op.mapped[1:]):
        return op.again(*op.inputs)
    x, rank = op.x, op.rank()

    def bound(slot: int) -> Value:
        given = op.inputs[slot]
        return reshape_rows(given, [1] * rank) if op.mapped[slot] else arrays.reshape(given, [])

    if op.input(1) is not None:
        x = ops.Where(x < bound(1), bound(1), x)
    if op.input(2) is not None:
        x = ops.Where(x > bound(2), bound(2), x)
    return x


@batches("GeluGrad", domain=DOMAIN, inputs=2)
def gelu_grad(op: BatchedOp) -> Result:
    """Its definition computes a slope that the rows share only once."""
    return op.again(*op.inputs) if all(op.mapped) else None


@batches("QuantizeLinear", "DequantizeLinear", inputs=3)
def quantize(op: BatchedOp) -> Result:
    settings = range(1, len(op.inputs))
    if op.attrs.get("block_size"):
        return op.again(*map(op.full, range(len(op.inputs))), axis=shifted(op.attrs["axis"]))
    if not any(op.mapped[1:]):
        return op.again(*op.inputs, axis=shifted(op.attrs["axis"]) if op.rank() else 0)
    if any(size != 1 for size in op.inputs[1].shape[op.mapped[1] :]):
        return None
    return op.again(op.full(), *(reshape_rows(op.full(slot), []) for slot in settings), axis=0)


@batches("StraightThrough", domain=DOMAIN, inputs=2)
def straight_through(op: BatchedOp) -> Result:
    return op.again(op.full(0), op.full(1))


@batches("OneAfter", domain=DOMAIN)
def one_after(op: BatchedOp) -> Result:
    """The rows share it, or each would dequantise the weights for itself."""
    return Batched(op.again(op.x)[0], False)


@batches("Dropout", "Bernoulli", "RandomNormalLike", "RandomUniformLike")
def random_like(op: BatchedOp) -> Result:
    return op.again(op.full(), *op.inputs[1:])


@batches("RandomNormal", "RandomUniform")
def random(op: BatchedOp) -> Result:
    attrs = dict(op.attrs)
    sizes = [op.axis.size, *attrs.pop("shape")]
    return ops(f"{op.op_type}Like", arrays.full(sizes, 0, types.FLOAT), **attrs)


@batches("Multinomial")
def multinomial(op: BatchedOp) -> Result:
    return op.unfolded(op.again(op.folded())[0])


@batches("Corrected", domain=DOMAIN, inputs=3)
def corrected(op: BatchedOp) -> Result:
    return op.again(op.full(), op.aligned(1, op.rank()), op.aligned(2, op.rank()))

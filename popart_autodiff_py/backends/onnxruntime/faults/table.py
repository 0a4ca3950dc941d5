"""The table. Each row has an example in the tests that shows its fault and its way round."""

from typing import AbstractSet, Callable, FrozenSet, NamedTuple, Optional, Tuple

from ....core import Op
from ....ir.inference import Inference
from ....opdefs.reductions import REDUCTIONS
from . import patterns, rewrites

Version = Tuple[int, int]

#: The releases on which every row was measured: the oldest that we support, and the newest.
OLDEST, NEWEST = (1, 19), (1, 32)


class Fault(NamedTuple):
    name: str
    #: The standard ops that can have it, and whether one of them does.
    op_types: FrozenSet[str]
    matches: Callable[[Op], bool]
    #: Changes a matching op so that it no longer matches. Every export does this.
    rewrite: Optional[Callable[[Op, Inference], object]] = None
    #: The optimisers to blame. A session switches these off, and leaves the model as it is.
    optimizers: Tuple[str, ...] = ()
    #: The first release that was seen without it. All earlier ones are taken to have it.
    fixed_in: Optional[Version] = None
    #: The first release that may have it, if the oldest does not.
    since: Version = (0, 0)
    #: Op types without which a model cannot have it. This spares looking at each op.
    needs: FrozenSet[str] = frozenset()
    #: The only op types in which a program can have it. This too spares looking at each op.
    suspects: Optional[Callable[[Inference], AbstractSet[str]]] = None
    #: False for a rewrite that would slow other releases. Only a session that needs it does it.
    in_exports: bool = True

    def may_be_among(self, op_types: AbstractSet[str]) -> bool:
        return self.needs <= op_types and not self.op_types.isdisjoint(op_types)

    def is_in(self, version: Version) -> bool:
        return self.since <= version and (self.fixed_in is None or version < self.fixed_in)


def _ops(names: str) -> FrozenSet[str]:
    return frozenset(names.split())


#: It runs twice, under two names.
_TRANSPOSE_OPTIMIZERS = ("TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider")

#: Rewrites run in this order, so a row also sees the ops that earlier rows emit.
FAULTS = (
    # A training Dropout whose mask is unread is removed.
    Fault(
        "dropout_removed",
        _ops("Dropout"),
        patterns.trains_with_unread_mask,
        rewrites.read_mask,
        ("EliminateDropout",),
    ),
    # Running statistics that are not the model's outputs overwrite the op's inputs. Those may be
    # weights, or constants that the optimiser has merged with the scale and the bias.
    Fault(
        "batch_norm_overwrites_inputs",
        _ops("BatchNormalization"),
        patterns.trains_with_inner_statistics,
        rewrites.decompose,
    ),
    # On several threads, updates to a repeated index are lost.
    Fault("scatter_nd_race", _ops("ScatterND"), patterns.accumulates, rewrites.scatter_by_elements),
    # The process crashes.
    Fault(
        "empty_einsum",
        _ops("Einsum"),
        patterns.has_empty_input,
        rewrites.zeros,
        fixed_in=(1, 32),
    ),
    # A letter is taken to have its first size, and the run fails if that is broadcast.
    Fault(
        "broadcast_einsum",
        _ops("Einsum"),
        patterns.broadcasts_a_first_size,
        rewrites.decompose,
        since=(1, 20),
    ),
    # An output_padding is refused unless it is below the stride. ONNX also allows the dilation.
    Fault(
        "wide_output_padding",
        _ops("ConvTranspose"),
        patterns.pads_output_by_a_stride,
        rewrites.pad_after_transposed_conv,
        since=(1, 20),
    ),
    # A Gemm that sums over nothing fails, and such a MatMul leaves its result unset.
    Fault(
        "empty_product",
        _ops("MatMul Gemm"),
        patterns.sums_over_nothing,
        rewrites.pad_empty_factors,
        suspects=lambda inference: inference.given_empty,
        fixed_in=(1, 32),
    ),
    Fault(
        "empty_product_at_run_time",
        _ops("MatMul Gemm"),
        patterns.may_sum_over_nothing,
        rewrites.branch_on_empty_factors,
        fixed_in=(1, 32),
        in_exports=False,
    ),
    # A negative axis of an empty tensor is not reduced.
    Fault(
        "negative_axis_of_empty",
        REDUCTIONS,
        patterns.counts_axes_of_empty_from_end,
        rewrites.count_axes_from_start,
        suspects=lambda inference: inference.given_open,
        fixed_in=(1, 32),
    ),
    # With noop_with_empty_axes, the input comes back as it is, or an empty one loses every axis.
    Fault(
        "reduce_over_no_axes",
        REDUCTIONS,
        patterns.may_have_no_axes,
        rewrites.reduce_over_spare_axis,
        fixed_in=(1, 32),
    ),
    # The result for a sequence of length 0 is never written.
    Fault(
        "reversed_nothing",
        _ops("ReverseSequence"),
        patterns.may_reverse_nothing,
        rewrites.reverse_at_least_one,
        fixed_in=(1, 32),
    ),
    # Expanding a 1 to a constant 0 is taken for doing nothing.
    Fault(
        "expand_to_zero",
        _ops("Expand"),
        patterns.expands_to_zero,
        rewrites.slice_before_expand,
        ("ExpandElimination",),
    ),
    # An empty constant is taken for a 0 or a 1. No gradient rule is applied to an empty tensor.
    Fault(
        "empty_operand",
        _ops("Add Sub Mul Div"),
        patterns.has_empty_input,
        optimizers=("NoopElimination",),
        fixed_in=(1, 32),
    ),
    # Folding an Optional of a constant fails.
    Fault(
        "constant_optional",
        _ops("Optional"),
        patterns.may_wrap_constant,
        rewrites.hide_from_folding,
        ("ConstantFolding",),
        fixed_in=(1, 32),
    ),
    # There is no kernel.
    Fault("float64_cos", _ops("Cos"), patterns.is_float64, rewrites.cos_by_sin, fixed_in=(1, 32)),
    # A Transpose that keeps the order is folded into a Gemm as if it did transpose.
    Fault(
        "identity_transpose",
        _ops("Transpose"),
        patterns.keeps_order,
        rewrites.remove,
        ("GemmTransposeFusion",),
        fixed_in=(1, 32),
    ),
    # A Transpose is fused into a product with a vector, and then ignored.
    Fault(
        "transposed_matrix_by_vector",
        _ops("MatMul"),
        patterns.is_transposed_by_vector,
        rewrites.multiply_by_column,
        ("MatmulTransposeFusion",),
        needs=_ops("Transpose"),
    ),
    # A Transpose is fused into an op that has no float64 kernel.
    Fault(
        "float64_fused_matmul",
        _ops("MatMul"),
        patterns.is_transposed_float64,
        rewrites.block_transposed_factors,
        ("MatmulTransposeFusion",),
        fixed_in=(1, 32),
        needs=_ops("Transpose"),
    ),
    # A Transpose is moved through an op whose axes, blocks or kernel do not allow it.
    Fault(
        "transpose_pushed_through",
        _ops("Pad Resize QuantizeLinear DequantizeLinear"),
        patterns.is_spoiled_by_transpose,
        rewrites.block_first_input,
        _TRANSPOSE_OPTIMIZERS,
        needs=_ops("Transpose"),
    ),
    # A transposed dequantisation is quantised again, without its blocks or its sign.
    Fault(
        "transpose_requantised",
        _ops("Transpose"),
        patterns.follows_fragile_dequantisation,
        rewrites.block_first_input,
        _TRANSPOSE_OPTIMIZERS,
        fixed_in=(1, 32),
        needs=_ops("DequantizeLinear"),
    ),
    # From opset 21, a signed dequantisation is repeated after an op that moves its values. The
    # copy's zero point is then made unsigned, and its type is not.
    Fault(
        "signed_pair_propagated",
        _ops("MaxPool Reshape Slice Squeeze Transpose Unsqueeze"),
        patterns.moves_signed_dequantisation,
        rewrites.block_from_opset_21,
        since=(1, 20),
        needs=_ops("DequantizeLinear"),
    ),
    # A fusion is named after one of its ops, and a repeated name is then refused.
    Fault(
        "unnamed_slices",
        _ops("Gather Slice"),
        patterns.is_unnamed,
        rewrites.name,
        ("GatherSliceToSplitFusion",),
        fixed_in=(1, 32),
    ),
)

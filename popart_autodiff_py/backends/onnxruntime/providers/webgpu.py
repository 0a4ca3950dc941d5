"""The target `webgpu`: standard ONNX that ONNX Runtime's WebGPU provider runs, and runs right."""

from ....ir.op_view import decomposed
from ....opdefs.pooling import max_pool_grad
from . import equivalents, pooling, webgpu_faults
from .equivalents import on_floats
from .rewriting import provider_target

_ROWS = (
    ("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", on_floats(decomposed)),
    # It fails on these, or gets them wrong.
    ("Attention Einsum STFT SimplifiedLayerNormalization", on_floats(decomposed)),
    ("com.microsoft.FusedConv com.microsoft.MultiHeadAttention", decomposed),
    ("com.microsoft.SkipLayerNormalization", decomposed),
    ("com.microsoft.SkipSimplifiedLayerNormalization", decomposed),
    ("MaxPool", pooling.without_indices),
    ("MatMul", on_floats(webgpu_faults.product_of_matrices)),
    ("Slice", on_floats(webgpu_faults.backward_slice_by_gather)),
    ("Pad", on_floats(webgpu_faults.cropped_before_padding)),
    ("Softmax", webgpu_faults.unless_empty),
    ("ConvTranspose", on_floats(webgpu_faults.with_spare_channel)),
    ("ReduceSum ReduceMean ReduceProd ReduceSumSquare", webgpu_faults.summed_in_float32),
    ("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp", webgpu_faults.summed_in_float32),
    ("ReduceLogSumExp", on_floats(webgpu_faults.shifted_log_sum_exp)),
    ("LayerNormalization", on_floats(webgpu_faults.layer_norm_in_two_passes)),
    # It has no kernel for these, so the CPU would run them, between two copies.
    ("LogSoftmax", on_floats(equivalents.log_softmax)),
    ("Max Min", on_floats(equivalents.extreme)),
    ("Sum Mean", on_floats(equivalents.sum_by_adding)),
    ("Sign", on_floats(equivalents.sign)),
    ("ConstantOfShape", on_floats(equivalents.expanded_constant)),
    ("Or", equivalents.or_by_and),
    # Faults again, and last, since the rows above emit these ops.
    ("And", webgpu_faults.and_by_product),
    (
        "Add Sub Mul Div Pow Equal Less LessOrEqual Greater GreaterOrEqual",
        webgpu_faults.with_equal_ranks,
    ),
)

TARGET = provider_target("webgpu", {max_pool_grad: pooling.max_pool_grad}, _ROWS)

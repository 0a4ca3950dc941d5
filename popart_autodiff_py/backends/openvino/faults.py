"""What OpenVINO lacks or gets wrong, as measured on 2026.5, and the way round each.

An op that still matches its row once the rewrites have run is refused.
"""

from typing import Any, Callable, List, NamedTuple, Optional

import numpy as np

from ... import _core
from ...core import Graph, Op, Tensor
from ...ir import types
from ...ir.builder import Value, building, ops
from ...ir.inference import Inference
from ...ir.op_view import OpView, decomposed, rewrite
from ...ir.program import Program
from ...ir.target import Target
from ...opdefs.reductions import REDUCTIONS
from ..onnxruntime.providers import pooling, webgpu_faults
from ..popart.lowering.constants import Constants
from . import rewrites
from .convolutions import have_fixed_sizes
from .rewrites import Rewrite, lowered
from .spellings import SPELLINGS

_LACKING = "OpenVINO lacks it"
_EMPTY = "OpenVINO takes an empty constant for a scalar"
_GLOBAL_POOLS = ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
#: The standard ops that OpenVINO reads without some of their attributes, or rounds otherwise.
_LAYERS = (
    "Attention",
    "DeformConv",
    "QLinearConv",
    "QLinearMatMul",
    "RoiAlign",
    "RotaryEmbedding",
    "SimplifiedLayerNormalization",
)
#: The ops for which OpenVINO reads an empty constant rightly, as no sizes or no setting.
SHAPE_READERS = {"ConstantOfShape", "Expand", "Pad", "Reshape", "Resize", "Slice", "Tile"}
_LONGEST_FUSION = 16
_WIDE_INTEGERS = (types.INT32, types.INT64)
_BYTES = (types.TensorProto.INT8, types.TensorProto.UINT8)
_PLAIN_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


class Fault(NamedTuple):
    op_types: str
    problem: str
    rewrite: Optional[Rewrite] = None
    matches: Callable[[OpView], object] = lambda op: True
    #: False where the rewrite emits ops that are safe, and yet match.
    refuses: bool = True


def _is_empty(x: Value) -> bool:
    return x.type.is_static and 0 in x.shape


def _is_empty_data(op: OpView) -> bool:
    if not _is_empty(op.y):
        return False
    readers = {each.op_type for each in op.y.tensor.consumers}
    is_setting = op.y.rank == 1 and readers & {*SHAPE_READERS, *REDUCTIONS, "Squeeze", "Unsqueeze"}
    return "Resize" not in readers and (op.y.type.differentiable or not is_setting)


def _is_layer(op: OpView) -> bool:
    """Whether it is a fused op with a decomposition. MatMulNBits keeps its weight packed."""
    is_fused = op.op_type != "MatMulNBits" if op.op.domain else op.op_type in _LAYERS
    return is_fused and op.record.decomposition is not None


def _may_crop_too_much(op: OpView) -> bool:
    pads = op.inputs[1].constant
    if op.attrs["mode"] != "constant" or not op.x.type.is_static:
        return False
    if pads is None:
        return True
    if op.input(3) is not None:
        return bool(pads.min(initial=0) < 0 < pads.max(initial=0))
    return bool((np.minimum(pads, 0).reshape(2, -1).sum(0) + op.x.shape < 0).any())


def _has_no_axes(op: OpView) -> bool:
    return op.input(1) is None or _is_empty(op.inputs[1])


def _may_be_all_infinite(op: OpView) -> bool:
    """Whether all that it reduces may be infinite, on the side that is not wanted."""
    source = op.x.tensor.producer
    is_float = op.x.type.dtype in (types.FLOAT, *types.HALF_TYPES)
    if not is_float or source is None:
        return is_float
    inputs = OpView(source).inputs
    if source.op_type == op.op_type[len("Reduce") :]:
        return not any(x.constant is not None and np.isfinite(x.constant).all() for x in inputs)
    return source.op_type != "Cast" or inputs[0].type.differentiable


def _has_fed_fill(op: OpView) -> bool:
    fill = op.input(2)
    return op.attrs["mode"] == "constant" and fill is not None and fill.constant is None


def _is_unusual_resize(op: OpView) -> bool:
    attrs = op.attrs
    is_unusual = attrs["antialias"] or attrs["exclude_outside"] or attrs.get("axes")
    is_plain = attrs["coordinate_transformation_mode"] in _PLAIN_COORDINATES
    return is_unusual or not is_plain or attrs["keep_aspect_ratio_policy"] != "stretch"


def _has_odd_windows(op: OpView) -> bool:
    """Whether a lone window has a stride, or a padded one is dilated, too wide or may be empty."""
    if not have_fixed_sizes(*op.inputs[:2], op.y):
        return False
    window, after = rewrites.padding_of(op)
    if op.y.shape[-1] == 1 and window.strides[-1] > 1:
        return True
    axes: Any = zip(window.before, after, window.kernel, window.dilations, op.x.shape[2:])
    return any(
        max(start, end) > 0 and (max(start, end) >= width or width > size or dilation > 1)
        for start, end, width, dilation, size in axes
    )


def _differ_off_axis(op: OpView) -> bool:
    x, indices = op.inputs
    if not (x.type.is_static and indices.type.is_static):
        return False
    others = set(range(x.rank)) - {op.attrs["axis"] % x.rank}
    return any(x.shape[axis] != indices.shape[axis] for axis in others)


def _broadcasts_its_weights(op: OpView) -> bool:
    weights = [x for x in op.inputs[1:] if x is not None]
    if not have_fixed_sizes(op.x, *weights):
        return False
    return any(x.shape != op.x.shape[op.attrs["axis"] :] for x in weights)


def _splits_unevenly(op: OpView) -> bool:
    if op.input(1) is not None or not op.x.type.is_static:
        return False
    return bool(op.x.shape[op.attrs["axis"]] % op.num_outputs)


#: Rewrites run in this order, so a row also sees the ops that earlier rows emit.
FAULTS = (
    Fault("Scan", "OpenVINO lacks the form of it that gradients need"),
    Fault("Det CumProd ArrayFeatureExtractor Binarizer MatMulBnb4", _LACKING, lowered),
    Fault(
        "LSTM",
        "OpenVINO ignores peepholes and input_forget",
        matches=lambda op: op.input(7) is not None or op.attrs["input_forget"],
    ),
    Fault(
        "Unique", "OpenVINO loses values unless it sorts", matches=lambda op: not op.attrs["sorted"]
    ),
    Fault("DynamicQuantizeLinear", "OpenVINO gives zeros no scale", rewrites.quantised_by_range),
    Fault(
        "QuantizeLinear",
        "OpenVINO may not saturate it",
        lowered,
        lambda op: "int" in types.dtype_name(op.y.dtype),
    ),
    Fault(
        "DequantizeLinear",
        "OpenVINO refuses a vector with a scale for each element",
        lowered,
        lambda op: op.x.type.is_static and op.x.rank == 1,
        refuses=False,
    ),
    Fault("MaxRoiPool", "OpenVINO rounds its regions otherwise than ONNX Runtime"),
    Fault("Compress", "OpenVINO crashes if it keeps nothing", rewrites.compress_by_gather),
    Fault(
        "MaxPool",
        "OpenVINO finds its indices slowly",
        pooling.without_indices,
        lambda op: op.num_outputs > 1,
    ),
    Fault(
        "Conv",
        "OpenVINO gives wrong values for such windows, or crashes",
        rewrites.conv_of_fitted_image,
        _has_odd_windows,
    ),
    Fault("STFT", "OpenVINO gives it a wrong shape", decomposed),
    Fault("DFT", "OpenVINO gives it a wrong shape", lowered),
    Fault(
        "ThresholdedRelu",
        "OpenVINO multiplies by its mask, which keeps a NaN",
        lambda op: ops.Where(op.x > op.attrs["alpha"], op.x, 0),
    ),
    Fault(
        "Dropout",
        "OpenVINO has no training mode for it, and gives a wrong mask",
        rewrites.dropout_at_inference,
    ),
    Fault(
        "SpaceToDepth", "OpenVINO ignores CRD", lowered, lambda op: op.attrs.get("mode") == "CRD"
    ),
    Fault(
        "Tile",
        "OpenVINO gives wrong values unless the repeats are known before the run",
        matches=lambda op: op.inputs[1].constant is None,
    ),
    Fault(
        "LayerNormalization",
        "OpenVINO reshapes a scale or a bias that it should broadcast",
        webgpu_faults.layer_norm_in_two_passes,
        _broadcasts_its_weights,
    ),
    Fault("Split", "OpenVINO needs parts of one size", lowered, _splits_unevenly),
    Fault("LRN", "OpenVINO sums over other elements", rewrites.local_response_normalization),
    Fault("Resize", "OpenVINO ignores some of its attributes", lowered, _is_unusual_resize),
    Fault("LpPool", "OpenVINO divides its last window wrongly", lowered),
    Fault(
        "AveragePool",
        "OpenVINO counts what overhangs the padding",
        lowered,
        lambda op: op.attrs["ceil_mode"] and op.attrs["count_include_pad"],
    ),
    Fault("Pad", "OpenVINO cannot wrap", lowered, lambda op: op.attrs["mode"] == "wrap"),
    Fault("Pad", "OpenVINO pads with zeros", rewrites.pad_with_fed_value, _has_fed_fill),
    Fault(
        "Pad",
        "OpenVINO writes out of bounds if it crops into the padding",
        rewrites.padded_before_cropping,
        _may_crop_too_much,
        refuses=False,
    ),
    Fault("GatherElements", "OpenVINO needs the data's sizes", lowered, _differ_off_axis),
    Fault(
        "ReduceMax ReduceMin",
        "OpenVINO starts from the last finite number",
        rewrites.extreme_of_infinities,
        _may_be_all_infinite,
    ),
    Fault(
        "Greater GreaterOrEqual",
        "OpenVINO takes a NaN to be greater",
        lambda op: ops(op.op_type.replace("Greater", "Less"), op.inputs[1], op.x)[0],
        lambda op: op.x.type.differentiable,
    ),
    Fault(
        "Div Mod",
        "OpenVINO divides integers as float32",
        rewrites.exact_division,
        lambda op: op.y.type.dtype in _WIDE_INTEGERS and op.y.type.content is None,
    ),
    Fault(
        "Add Sub Mul",
        "OpenVINO saturates 8-bit integers",
        matches=lambda op: op.y.type.dtype in _BYTES,
    ),
    Fault(
        "Expand",
        "OpenVINO writes out of bounds if the shape is empty",
        lambda op: op.x,
        lambda op: _is_empty(op.inputs[1]),
    ),
    Fault(
        "Expand Gather GatherElements GatherND",
        _EMPTY,
        rewrites.empty,
        lambda op: _is_empty(op.y),
    ),
    Fault(
        "Constant",
        _EMPTY,
        rewrites.empty,
        lambda op: _is_empty_data(op) and op.y.type.differentiable,
    ),
    Fault(
        "ScatterElements ScatterND",
        _EMPTY,
        lambda op: op.x,
        lambda op: _is_empty(op.inputs[2]),
    ),
    Fault(
        " ".join(REDUCTIONS),
        _EMPTY,
        lambda op: op.x if (found := decomposed(op)) is None else found,
        lambda op: op.attrs["noop_with_empty_axes"] and _has_no_axes(op),
    ),
)


def _matching(fault: Fault, graph: Graph, inference: Inference) -> List[OpView]:
    with building(graph, inference):
        found = map(OpView, _core.ops_of_type(graph, set(fault.op_types.split())))
        return [op for op in found if fault.matches(op)]


def skip_empty_results(program: Program) -> None:
    """Makes each empty result afresh, since many of OpenVINO's kernels fail or crash on one."""

    def afresh(op: OpView) -> Optional[Value]:
        if op.num_outputs != 1 or not op.has_output(0) or not _is_empty_data(op):
            return None
        if op.y.type.differentiable:
            return rewrites.empty(op)
        # Integers would be folded into a constant again, whereas an empty weight is fed.
        nothing = np.empty(op.y.shape, types.numpy_dtype(op.y.dtype))
        return program.capture(program.add_weight(program.graph.unique_name("pad_empty"), nothing))

    for graph in program.graphs():
        if [op for op in graph.schedule() if rewrite(op, program.inference, afresh)]:
            _core.remove_dead(graph)


def _layers(graph: Graph) -> List[Op]:
    return [op for op in graph.schedule() if _is_layer(OpView(op))]


def _decompose_layers(graph: Graph, inference: Inference) -> None:
    """OpenVINO gives wrong values for many fused ops, and says nothing. One may hold others."""
    while [op for op in _layers(graph) if rewrite(op, inference, decomposed)]:
        Target("", SPELLINGS).spell(graph, inference)


def avoid_faults(root: Graph, inference: Inference) -> None:
    for graph in _core.reachable_graphs(root):
        created = graph.ops_created
        _decompose_layers(graph, inference)
        for fault in FAULTS:
            for op in _matching(fault, graph, inference) if fault.rewrite else ():
                assert fault.rewrite is not None
                rewrite(op.op, inference, fault.rewrite)
            Target("", SPELLINGS).spell(graph, inference)  # A rewrite may emit composites.
        if graph.ops_created > created:
            _core.remove_dead(graph)


def fused_wrongly(program: Program, graph: Graph) -> List[Tensor]:
    """Lists the reductions that OpenVINO may fuse with a constant vector, along the wrong axis.

    It fuses none whose result has a second reader.
    """
    weights = {x: program.weights[x.name] for x in graph.inputs if x.name in program.weights}
    constants, found = Constants(weights, program.opsets[""]), []

    def is_vector(x: Optional[Tensor]) -> bool:
        if x is None or not Value(x).type.differentiable or not constants.is_constant(x):
            return False
        return any(size != 1 for size in Value(x).type.shape or ())

    for op in _core.ops_of_type(graph, {*REDUCTIONS, *_GLOBAL_POOLS}):
        result = last = op.outputs[0]
        for _ in range(_LONGEST_FUSION):
            if result is None or last is None or last.is_graph_output or len(last.consumers) != 1:
                break
            if any(map(is_vector, last.consumers[0].inputs)):
                found.append(result)
                break
            last = last.consumers[0].outputs[0]
    return found


def refusals(program: Program) -> List[str]:
    """Lists the ops and tensors that OpenVINO would get wrong, each with the reason."""
    problems = []
    for graph in program.graphs():
        problems += [f"{op}: OpenVINO may misread this form of it" for op in _layers(graph)]
        for fault in (each for each in FAULTS if each.refuses):
            problems += [
                f"{x}: {fault.problem}" for x in _matching(fault, graph, program.inference)
            ]
        if graph is not program.graph:
            problem = "in a subgraph, OpenVINO may scale it along the wrong axis"
            problems += [f"{Value(x)}: {problem}" for x in fused_wrongly(program, graph)]
        constants = Constants({}, program.opsets[""])  # Exporters leave scales in float64.
        for value in map(Value, graph.tensors()):
            if value.type.dtype == types.DOUBLE and not constants.is_constant(value.tensor):
                problems.append(f"{value}: OpenVINO computes float64 as float32")
            elif value.type.containers:
                problems.append(f"{value}: OpenVINO has no {value.type.containers[0]}s")
    return problems

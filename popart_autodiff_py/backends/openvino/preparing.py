"""Makes of any model one that OpenVINO runs rightly, or says why there is none."""

from typing import Dict, NamedTuple

import numpy as np
import onnx
from onnx import helper

from ... import _core
from ...errors import SessionError
from ...ir import arrays, control_flow, traits, types
from ...ir.builder import building
from ...ir.op_view import OpView, Replacement, rewrite
from ...ir.program import Program
from ...ir.target import target_named
from ...model import Model
from ...onnx_io.exporting import export
from ...onnx_io.loading import Shapes
from ...onnx_io.spelled import restore_composites
from ...passes.manager import Pass, PassManager
from ...passes.pipeline import FOLD_SHAPES, INFER_SHAPES, NORMALISING
from ...passes.spelling import SPELL
from ...storage.walking import all_nodes
from ..popart.lowering.pipeline import reopen
from .channels_last import keep_channels_last
from .dropped_transposes import copy_transposed_images
from .faults import SHAPE_READERS, avoid_faults, fused_wrongly, refusals, skip_empty_results
from .shared_weights import feed_shared_weights

OTHER_RUNTIME = "use ONNX Runtime, by leaving out runtime= and precision='bfloat16'"
#: Smaller weights go in the model itself, where shape inference can read them.
_SMALLEST_SHARED_BYTES = 4096
_MOST_LISTED = 5


class Prepared(NamedTuple):
    proto: onnx.ModelProto
    #: The weights that are inputs of `proto`, so that they go around protobuf.
    large: Dict[str, np.ndarray]
    #: Those that must stay inputs, as when a feed may replace them.
    fed: Dict[str, np.ndarray]
    #: Further outputs, each with what is wrong if it is true.
    checks: Dict[str, str]


def prepared(model: Model, shapes: Shapes) -> Prepared:
    program = reopen(model, shapes)
    program.target = target_named("openvino")
    restore_composites(program)
    PassManager([*NORMALISING, Pass("inline", _inline_functions), SPELL]).run(program)
    # What the rewrites emit may make more sizes known, and so bring more ops under a rewrite.
    PassManager([INFER_SHAPES, FOLD_SHAPES]).run(program)
    avoid_faults(program.graph, program.inference)
    skip_empty_results(program)
    problems = refusals(program)
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems[:_MOST_LISTED])
        raise SessionError(f"OpenVINO cannot run this model; {OTHER_RUNTIME}:{listed}")
    keep_channels_last(program.graph, program.inference)
    copy_transposed_images(program)
    feed_shared_weights(program)
    program.graph.outputs += fused_wrongly(program, program.graph)
    checks = _check_indices(program)
    return _with_weights_apart(export(program), checks)


def _inline_functions(program: Program) -> None:
    def body(op: OpView) -> Replacement:
        callees = op.op.callees
        return control_flow.inline(callees[0].graph, op.inputs) if callees else op.x

    for graph in program.graphs():
        for op in graph.schedule():
            is_call = op.callees and not op.callees[0].attribute
            if is_call or (op.domain, op.op_type) == traits.DETACH:
                rewrite(op, program.inference, body)


def _check_indices(program: Program) -> Dict[str, str]:
    """Adds outputs that show an index out of range, for which OpenVINO would gather zeros."""
    graph, checks = program.graph, {}
    with building(graph, program.inference):
        for op in map(OpView, _core.ops_of_type(graph, {"Gather", "GatherElements"})):
            x, indices = op.inputs
            if op.op.domain or x.type.shape is None or indices.type.content is not None:
                continue
            size = arrays.scalar(x.dim(op.attrs["axis"]), indices.dtype)
            is_outside = (indices < -size) | (indices >= size)
            graph.add_output(is_outside.tensor)
            checks[is_outside.tensor.name] = f"{op}: '{indices.tensor.name}' is out of range"
    return checks


def _with_weights_apart(model: Model, checks: Dict[str, str]) -> Prepared:
    proto = model.skeleton()
    graph, ready = proto.graph, Prepared(proto, {}, {}, checks)
    listed = {each.name for each in graph.input}
    nodes = list(all_nodes(graph.node))
    # OpenVINO reads the ops of other domains, such as MatMulNBits, only with constant weights.
    packed = {name for node in nodes if node.domain for name in node.input}
    settings = {name for node in nodes if node.op_type in SHAPE_READERS for name in node.input}
    for name, weight in model.weights.items():
        is_large = weight.nbytes >= _SMALLEST_SHARED_BYTES and weight.dtype in types.FLOAT_TYPES
        # It takes an empty constant for a scalar.
        is_empty = not weight.size and name not in settings
        if name not in listed and (name in packed or not (is_large or is_empty)):
            weight.copy_to(graph.initializer.add(), name)
            continue
        if name not in listed:
            graph.input.append(helper.make_tensor_value_info(name, weight.dtype, weight.shape))
        (ready.fed if name in listed or is_empty else ready.large)[name] = weight.mapped()
    return ready

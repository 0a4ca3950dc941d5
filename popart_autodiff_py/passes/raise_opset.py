"""Raises a model to opset 18 with one upgrader for each op whose meaning or spelling changed.

Shapes are not known yet, so each upgrader is right for any.
"""

import itertools
from typing import Any, Callable, Dict, List, Mapping, Optional, Tuple

import numpy as np

from .. import _core
from ..core import Graph
from ..errors import UnsupportedError
from ..ir import attributes, control_flow, types
from ..ir.builder import Value, constant, current, emit, ops
from ..ir.op_view import OpView, Replacement, rewrite
from .manager import Pass
from .program import Program
from .static_operands import inline_static_operands

OPSET = 18

Attrs = Dict[str, Any]
Upgrader = Callable[[OpView, Attrs, int], Replacement]
#: By op type: the opset of the last change, and the upgrader for every opset before it.
_UPGRADERS: Dict[str, Tuple[int, Upgrader]] = {}


def _before(opset: int, *op_types: str) -> Callable[[Upgrader], Upgrader]:
    def register(upgrader: Upgrader) -> Upgrader:
        _UPGRADERS.update(dict.fromkeys(op_types, (opset, upgrader)))
        return upgrader

    return register


def _ints(values: Any) -> Optional[np.ndarray]:
    return np.array(values, np.int64) if values else None


@_before(18, "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
@_before(18, "ReduceMax", "ReduceMin", "ReduceMean", "ReduceProd")
@_before(13, "ReduceSum", "Squeeze", "Unsqueeze")
def _axes_as_input(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    axes = _ints(attrs.pop("axes", None))
    return emit(op.op_type, (op.x, axes), **attrs)


@_before(18, "Split")
def _split(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    sizes = op.input(1) if opset >= 13 else _ints(attrs.get("split"))
    count = op.num_outputs if sizes is None else None
    return emit("Split", (op.x, sizes), op.num_outputs, axis=attrs["axis"], num_outputs=count)


@_before(10, "Slice")
def _slice(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    return ops.Slice(op.x, *(_ints(attrs.get(name)) for name in ("starts", "ends", "axes")))


@_before(10, "TopK")
def _top_k(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    return emit("TopK", (op.x, _ints([attrs["k"]])), 2, axis=attrs["axis"])


@_before(11, "Clip")
def _clip(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    # The defaults are float32's limits, which do clip an infinity.
    return ops.Clip(op.x, *(ops.CastLike(constant(attrs[name]), op.x) for name in ("min", "max")))


@_before(11, "Pad")
def _pad(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    fill = ops.CastLike(constant(attrs["value"]), op.x) if attrs["value"] else None
    return ops.Pad(op.x, _ints(attrs["pads"]), fill, mode=attrs["mode"])


@_before(12, "Dropout")
def _dropout(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    results = emit("Dropout", (op.x, constant(attrs["ratio"])), op.num_outputs)
    if opset < 10 and len(results) > 1:
        results[1] = ops.CastLike(results[1], op.x)
    return results


@_before(13, "Softmax", "LogSoftmax", "Hardmax")
def _softmax(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    """They used to work on all the axes from `axis` on. Folding undoes a needless Flatten."""
    if attrs["axis"] == -1:
        return emit(op.op_type, (op.x,), axis=-1)
    rows = emit(op.op_type, (ops.Flatten(op.x, axis=attrs["axis"]),), axis=-1)[0]
    return ops.Reshape(rows, ops.Shape(op.x), allowzero=1)


@_before(14, "BatchNormalization")
def _batch_normalization(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    is_training = any(op.has_output(slot) for slot in range(1, op.num_outputs))
    is_spatial = attrs.pop("spatial", 1)
    attrs.update(training_mode=1 if is_training else None)
    count = 3 if is_training else 1
    if is_spatial:
        return emit("BatchNormalization", op.inputs, count, **attrs)
    # Every position had its own statistics, as if it were a channel.
    flat = [ops.Flatten(op.x, axis=1), *(ops.Reshape(each, _ints([-1])) for each in op.inputs[1:])]
    results = emit("BatchNormalization", flat, count, **attrs)
    likes = (op.x, *op.inputs[3:])
    return [ops.Reshape(each, ops.Shape(like), allowzero=1) for each, like in zip(results, likes)]


@_before(18, "Scatter")
def _scatter(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    return ops.ScatterElements(*op.inputs, **attrs)


@_before(16, "RoiAlign")
def _roi_align(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    return ops.RoiAlign(*op.inputs, coordinate_transformation_mode="output_half_pixel", **attrs)


def _constant_of(value: Value) -> Optional[np.ndarray]:
    producer = value.tensor.producer
    if producer is None or (producer.domain, producer.op_type) != ("", "Constant"):
        return None
    return current().inference.infer("", "Constant", producer.attributes, (), 1)[0].array()


def _legacy_resize(x: Value, scales: Value, mode: str, rounding: str) -> Value:
    return ops.Resize(
        x,
        None,
        scales,
        mode="linear" if mode == "bilinear" else mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode=rounding,
    )


@_before(18, "Upsample")
def _upsample(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    scales = op.inputs[1] if opset >= 9 else constant(np.array(attrs["scales"], np.float32))
    return _legacy_resize(op.x, scales, attrs["mode"], "floor")


@_before(13, "Resize")
def _resize(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    if opset >= 11:  # The inputs that it does not use were empty, and are now absent.
        crops = attrs["coordinate_transformation_mode"] == "tf_crop_and_resize"
        roi, sizes = op.input(1) if crops else None, op.input(3)
        return ops.Resize(op.x, roi, op.input(2) if sizes is None else None, sizes, **attrs)
    x, scales = op.inputs
    known = _constant_of(scales)
    if attrs["mode"] != "nearest" or (known is not None and known.min() >= 1):
        return _legacy_resize(x, scales, attrs["mode"], "floor")
    # Nearest rounded down on the axes that grow, and up on those that shrink.
    if known is not None and known.max() <= 1:
        return _legacy_resize(x, scales, "nearest", "ceil")
    one, first = constant(1.0), _ints([0])
    smaller = ops.Unsqueeze(_legacy_resize(x, ops.Min(scales, one), "nearest", "ceil"), first)
    # ONNX Runtime only copies if no size changes, so a spare axis grows whenever one shrank.
    spare = ops.Where(ops.Less(ops.ReduceMin(scales), one), constant(2.0), one)
    growth = ops.Concat(spare, ops.Max(scales, one), axis=0)
    return ops.Gather(_legacy_resize(smaller, growth, "nearest", "floor"), constant(0))


@_before(9, "Scan")
def _scan(op: OpView, attrs: Attrs, opset: int) -> Replacement:
    """It had a batch axis first, so it becomes a Scan over the batch of a Scan over time."""
    if op.inputs[0] is not None:
        raise UnsupportedError("sequence_lens was dropped from Scan in opset 9; export with that")
    body, count = op.op.callees[0].graph, op.num_outputs
    own = op.inputs[1 : len(op.inputs) - op.op.num_captures]
    captures = op.inputs[1 + len(own) :]
    scanned = attrs["num_scan_inputs"]

    def run_body(*items: Value) -> List[Value]:
        return control_flow.inline(body, [*items, *captures])

    def over_time(*items: Value) -> List[Value]:
        directions = attrs.get("directions")
        return control_flow.untyped_scan(
            items, scanned, count, run_body, scan_input_directions=directions
        )

    return control_flow.untyped_scan(own, len(own), count, over_time)


def raise_graphs(program: Program, graphs: List[Graph], opset: int) -> None:
    """Upgrades graphs, callees first, that were written for `opset`."""
    outdated = {op_type for op_type, (changed, _) in _UPGRADERS.items() if opset < changed}
    for op in itertools.chain.from_iterable(_core.ops_of_type(each, outdated) for each in graphs):
        if op.domain:
            continue
        schema = attributes.find_schema("", op.op_type, opset)
        attrs: Mapping[str, Any] = attributes.decode(schema, op.attributes)
        upgrader = _UPGRADERS[op.op_type][1]
        rewrite(op, program.inference, _bound(upgrader, dict(attrs), opset))


def _bound(upgrader: Upgrader, attrs: Attrs, opset: int) -> Callable[[OpView], Replacement]:
    def upgrade(op: OpView) -> Replacement:
        # A declared type may be stale, so nothing is inferred from one.
        for slot, value in enumerate(op.inputs):
            if value is not None and value.type.content is None:
                op.inputs[slot] = value.assume(types.UNKNOWN)
        return upgrader(op, attrs, opset)

    return upgrade


def _raise_opset(program: Program) -> None:
    opset = program.opsets[""]
    program.opsets[""] = max(opset, OPSET)
    inline_static_operands(program)
    if opset < OPSET:
        raise_graphs(program, program.graphs(), opset)


RAISE_OPSET = Pass("raise_opset", _raise_opset, ensures=("opset_18",), breaks=("typed",))

"""From the names that a user gives, or leaves out, to the tensors of `of` and `wrt`."""

import fnmatch
import json
from typing import Callable, Dict, Iterable, List, Optional, Sequence, Set, Union

from .. import _core
from ..core import Activity, Graph, Op, Tensor
from ..errors import ModelError, SelectionError, did_you_mean
from ..ir import opdef
from ..ir.adapters import trained_with_lora
from ..ir.builder import Value
from ..ir.op_view import ops_where
from ..ir.program import Program
from ..model import TRAINABLE_KEY
from ..opdefs.quantisation import SCALE
from .quantisers import is_quantiser, quantisers_in, scales_in

Names = Union[None, str, Iterable[str]]

_STRAIGHT_THROUGH = "straight_through=True (--straight-through) passes through quantisation"
_EVEN_SO = (
    "straight_through does not follow integers into or out of a called graph, or through every "
    "op: dequantize the model first, or apply any vmap after differentiating"
)
_MASKED = -1e4
_SCALING_OPS = frozenset({"Mul", "Div", "Pow", "Sub", "Where", "Clip", "Max", "Min", "Pad"})


def as_list(names: Names, argument: str) -> Optional[List[str]]:
    if names is None:
        return None
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise SelectionError(f"{argument} takes a name or a list of names, not {names!r}")
    return listed


def matching(
    graph: Graph,
    names: Sequence[str],
    argument: str,
    preferred: List[Tensor],
    globbed: Optional[Callable[[str], List[Tensor]]] = None,
) -> List[Tensor]:
    """An exact name wins. A glob takes the float tensors among `preferred`, or else among all."""
    if not names:
        raise SelectionError(f"{argument} is empty; name a tensor, or leave it out for the default")
    found: Dict[Tensor, None] = {}
    for name in names:
        exact = graph.find(name)
        if exact is not None and not exact.differentiable:
            raise SelectionError(
                f"{argument} names '{name}', which is {Value(exact).type}; only floating-point "
                "tensors have gradients, so name one that is computed from it"
            )
        matches = [exact] if exact else globbed(name) if globbed else _globbed(preferred, name)
        matches = matches or _globbed(graph.tensors(), name)
        if not matches:
            hint = did_you_mean(name, [tensor.name for tensor in preferred])
            hint = hint or did_you_mean(name, [t.name for t in graph.tensors()[:20_000]])
            if not hint and preferred == graph.outputs:
                hint = f" The outputs are {', '.join(repr(t.name) for t in preferred[:5])}"
                hint += ", ..." if preferred[5:] else "."
            raise SelectionError(f"{argument} names '{name}', which matches no float tensor.{hint}")
        found.update(dict.fromkeys(matches))
    return list(found)


def _globbed(tensors: Iterable[Tensor], pattern: str) -> List[Tensor]:
    return [t for t in tensors if t.differentiable and fnmatch.fnmatchcase(t.name, pattern)]


def _in_layers(program: Program, pattern: str) -> List[Tensor]:
    """Finds the float weights that a glob reaches only through their layers."""
    return [
        tensor
        for tensor in program.graph.inputs
        if tensor.differentiable
        and not fnmatch.fnmatchcase(tensor.name, pattern)
        and program.layers.matches(tensor.name, [pattern])
    ]


def select_wrt(program: Program, names: Sequence[str]) -> List[Tensor]:
    """Finds `wrt`. A layer's path gives its weights, but not its masks, scales or statistics."""
    graph = program.graph

    def globbed(pattern: str) -> List[Tensor]:
        found, scales = set(_globbed(graph.inputs, pattern)), scales_in(graph)
        found.update(
            tensor
            for tensor in _in_layers(program, pattern)
            if tensor not in scales
            and not _why_not_trainable(program, tensor.name, tensor, is_suspect=True)
        )
        return [tensor for tensor in graph.inputs if tensor in found]

    return matching(graph, names, "wrt", graph.inputs, globbed)


def select_of(graph: Graph, names: Optional[Sequence[str]]) -> List[Tensor]:
    if names is not None:
        return matching(graph, names, "of", graph.outputs)
    outputs = [tensor for tensor in dict.fromkeys(graph.outputs) if tensor.differentiable]
    if not outputs:
        raise SelectionError("the model has no float output; name a float tensor with of= (--of)")
    return outputs


def require_scalar(of: Sequence[Tensor], function: str) -> Tensor:
    otherwise = ", or use vjp" if function in ("grad", "hvp") else ""
    if len(of) != 1:
        raise SelectionError(
            f"{function} needs one scalar, and of is {', '.join(repr(Value(t)) for t in of)}; "
            f"choose one with of= (--of){otherwise}"
        )
    type = Value(of[0]).type
    if type.containers or type.shape is None or any(size != 1 for size in type.shape):
        may_be = all(size == 1 or not isinstance(size, int) for size in type.shape or ())
        shapes = (
            ", or fix its shape with shapes= (--shape)" if may_be and not type.containers else ""
        )
        raise SelectionError(
            f"{function} needs a scalar, and {Value(of[0])} is not known to be one; give of= "
            f"(--of) a loss or a selection{shapes}{otherwise}"
        )
    return of[0]


def stop_gradients(program: Program, names: Sequence[str]) -> List[Tensor]:
    """Gives the tensors that it stopped. Names are looked for in called graphs too."""
    graphs = program.graphs()
    stopped: Dict[Tensor, None] = {}
    for name in names:
        found = [tensor for graph in graphs for tensor in [graph.find(name)] if tensor is not None]
        if program.graph.find(name) is not None:
            found = [program.graph.tensor(name)]
        if not found:
            found = [tensor for graph in graphs for tensor in _globbed(graph.tensors(), name)]
            found += _in_layers(program, name)
        if not found:
            hint = did_you_mean(name, [tensor.name for tensor in program.graph.tensors()[:20_000]])
            raise SelectionError(f"stop_gradient names '{name}', which matches no tensor.{hint}")
        for tensor in found:
            tensor.stops_gradient = True
            stopped[tensor] = None
    return list(stopped)


def default_wrt(
    program: Program,
    reaching: Callable[[List[Tensor]], Activity],
    left_out: Dict[str, str],
    only_adapters: bool = True,
) -> List[Tensor]:
    """The trainable weights that reach `of`, or else the float inputs that do."""
    adapting = set(trained_with_lora(program.model) if only_adapters else ())
    floats = {tensor.name: tensor for tensor in program.graph.inputs if tensor.differentiable}
    recorded, suspects = _recorded_trainable(program), _read_as_no_weight_is(program.graph)
    weights, scales = [], scales_in(program.graph)
    left_out.update(program.constants)
    for name, tensor in floats.items():
        if name not in program.weights:
            continue
        if tensor in scales and name not in (recorded or ()):
            reason: Optional[str] = SCALE
        elif adapting:
            reason = None if name in adapting else "frozen"
        elif recorded is None:
            reason = _why_not_trainable(program, name, tensor, tensor in suspects)
        else:
            reason = None if name in recorded else "not recorded as trainable"
        if reason:
            left_out[name] = reason
        else:
            weights.append(tensor)
    rounds = "unrounded" not in program.facts and any(map(quantisers_in, program.graphs()))
    hint = f"; {_STRAIGHT_THROUGH}" if rounds else ""
    for candidates in (
        weights,
        [tensor for name, tensor in floats.items() if name not in program.weights],
    ):
        activity = reaching(candidates)
        chosen = [tensor for tensor in candidates if activity.is_active(tensor)]
        for tensor in weights if candidates is weights and len(chosen) < len(weights) else ():
            if not activity.is_active(tensor):
                left_out[tensor.name] = f"no differentiable path to the output{hint}"
        if chosen:
            return chosen
    raise SelectionError(
        "no weight or float input has a differentiable path to the output; name what to "
        f"differentiate with wrt= (--wrt) to learn where its path ends{hint}"
    )


def _recorded_trainable(program: Program) -> Optional[frozenset]:
    text = program.model.metadata.get(TRAINABLE_KEY)
    try:
        return None if text is None else frozenset(json.loads(text))
    except (ValueError, TypeError):
        raise ModelError(f"the metadata '{TRAINABLE_KEY}' is not a JSON list of names") from None


def _read_as_no_weight_is(graph: Graph) -> Set[Optional[Tensor]]:
    """The tensors whose readers can show that they are not trained."""
    ops = ops_where(graph, lambda record: record.untrained)
    scores = (op.inputs[0] for op in _core.ops_of_type(graph, {"Softmax"}) if op.inputs)
    ops += [tensor.producer for tensor in scores if tensor and tensor.producer]
    return {tensor for op in ops for tensor in op.inputs}


def _why_not_trainable(
    program: Program, name: str, tensor: Tensor, is_suspect: bool
) -> Optional[str]:
    """ONNX does not mark weights, so this is a guess."""
    weight, leaf = program.weights[name], name.lower().replace("/", ".").rpartition(".")[2]
    if leaf in ("weight", "bias"):
        return None
    readers = tensor.consumers if is_suspect or weight.size == 1 else []
    if "running_" in leaf:
        return "a running statistic"
    for op in readers:
        for slot, what in opdef.lookup(op.domain, op.op_type).untrained.items():
            if op.inputs[slot : slot + 1] == [tensor]:
                return what
    if weight.size == 1 and (not weight.shape or all(op.op_type in _SCALING_OPS for op in readers)):
        return "a scalar constant"
    if "mask" in leaf and "token" not in leaf and "embed" not in leaf:
        return "a mask"
    if (
        weight.path is None
        and any(map(_feeds_softmax, readers))
        and weight.array().min(initial=0) <= _MASKED
    ):
        return "a mask"
    return None


def _feeds_softmax(op: Op) -> bool:
    output = op.outputs[0] if op.op_type == "Add" else None
    return output is not None and any(each.op_type == "Softmax" for each in output.consumers)


def no_path_error(
    program: Program, unused: Sequence[Tensor], of: Sequence[Tensor]
) -> SelectionError:
    targets = ", ".join(f"'{tensor.name}'" for tensor in of)
    lines = [f"no differentiable path leads to {targets} from:"]
    lines += [
        f"  '{tensor.name}': {where_path_ends(program, tensor, of)}" for tensor in unused[:20]
    ]
    lines += [f"  and {len(unused) - 20} more"] if len(unused) > 20 else []
    lines.append("Leave them out of wrt, or pass allow_unused=True (--allow-unused) for zeros.")
    return SelectionError("\n".join(lines))


def where_path_ends(program: Program, start: Tensor, of: Sequence[Tensor]) -> str:
    if start.stops_gradient:
        return "stop_gradient names it"
    graph = start.graph
    activity = Activity(graph, [start], list(of))
    ancestors, last = set(of), None
    for op in reversed(graph.schedule()):
        if any(tensor in ancestors for tensor in op.outputs):
            inputs = [tensor for tensor in op.inputs if tensor is not None]
            ancestors.update(inputs)
            carries_on = any(
                t is not None and t in ancestors and activity.is_varied(t) for t in op.outputs
            )
            if not carries_on and any(map(activity.is_varied, inputs)):
                last = op
    if last is None:
        return "the output does not depend on it at all"
    if is_quantiser(last) or any(quantisers_in(callee.graph) for callee in last.callees):
        remedy = _EVEN_SO if "unrounded" in program.facts else _STRAIGHT_THROUGH
        return f"its path ends at {last}; {remedy}"
    stopped = [tensor.name for tensor in last.outputs if tensor and tensor.stops_gradient]
    return f"its path ends at {f'the stop_gradient on {stopped[0]!r}' if stopped else last}"

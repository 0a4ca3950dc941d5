"""The public `summary`: a model's layers and weights, and what `Trainer` would train."""

import dataclasses
import itertools
from typing import Any, Dict, List, Optional, Tuple

from ..autodiff.request import Request
from ..autodiff.selection import Names, as_list
from ..errors import AutodiffError, counted
from ..ir import types
from ..ir.builder import Value, building
from ..ir.layers import layer_outputs
from ..model import Model, ModelSource
from ..onnx_io.loading import Shapes
from ..passes import Pass, PassManager, Program
from ..passes.pipeline import GROW_GRADIENTS, INFER_SHAPES
from ..passes.running import Run
from ..storage.sizes import format_bytes
from .adapting import Lora, adapted
from .choosing import choose_weights, require_matches
from .widening import widened


@dataclasses.dataclass(frozen=True)
class WeightSummary:
    name: str
    layer: str
    dtype: str
    shape: Tuple[int, ...]
    size: int
    nbytes: int
    is_trained: bool
    #: Why it is not trained.
    reason: str


@dataclasses.dataclass(frozen=True)
class Summary:
    """What `summary` found. Print it for a table."""

    #: The type and shape of each, as text.
    inputs: Dict[str, str]
    outputs: Dict[str, str]
    #: For each layer with weights, in the order in which they run, the type of its output.
    layers: Dict[str, str]
    weights: List[WeightSummary]
    #: Why `Trainer` would refuse the model, if it would.
    problem: Optional[str]

    @property
    def trained(self) -> List[str]:
        return [weight.name for weight in self.weights if weight.is_trained]

    def to_dict(self) -> Dict[str, Any]:
        return {**dataclasses.asdict(self), "trained": self.trained}

    def __str__(self) -> str:
        rows = [("Layer", "Output", "Weight", "Shape", "Size", "Trained")]
        for layer, weights in itertools.groupby(self.weights, lambda weight: weight.layer):
            first = (layer, self.layers[layer])
            for each in weights:
                name = each.name.replace(f"{layer}.", ".", 1) if layer else each.name
                shape, size = f"{each.dtype}{list(each.shape)}", format_bytes(each.nbytes)
                verdict = "yes" if each.is_trained else f"no: {each.reason}"
                rows.append((*first, name, shape, size, verdict))
                first = ("", "")
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [_listed("Inputs", self.inputs), _listed("Outputs", self.outputs), ""]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        trained = [weight for weight in self.weights if weight.is_trained]
        lines += ["", f"In all: {_total(self.weights)}", f"Trained: {_total(trained)}"]
        lines += [f"It cannot be trained: {self.problem}"] if self.problem else []
        return "\n".join(lines)


def _listed(title: str, ends: Dict[str, str], most: int = 6) -> str:
    more = [f"and {len(ends) - most} more"] if len(ends) > most else []
    return f"{title}: " + "; ".join([*(f"{k} {v}" for k, v in list(ends.items())[:most]), *more])


def _total(weights: List[WeightSummary]) -> str:
    size, nbytes = sum(each.size for each in weights), sum(each.nbytes for each in weights)
    return f"{counted(len(weights), 'weight')}, {counted(size, 'element')}, {format_bytes(nbytes)}"


def summary(
    model: ModelSource,
    *,
    wrt: Names = None,
    freeze: Names = None,
    lora: Lora = None,
    shapes: Optional[Shapes] = None,
) -> Summary:
    """Lists the layers and weights, and which a `Trainer` with these arguments would train.

    It supposes a loss that reads every float output.
    """
    source, wrt = adapted(widened(Model(model)), lora, as_list(wrt, "wrt"), seed=0)
    frozen = as_list(freeze, "freeze") or ()
    run = Run(source, Request.parse("train", {"shapes": shapes, "straight_through": True}))
    program = run.program
    texts: Dict[str, str] = {}
    weights = dict(program.weights)
    require_matches(program, "wrt", wrt or ())
    require_matches(program, "freeze", frozen)

    def read_types(program: Program) -> None:
        texts.update((each.name, str(Value(each).type)) for each in program.graph.tensors())

    read_types(program)
    run.passes.insert_after(INFER_SHAPES.name, Pass("read_types", read_types))
    left_out: Dict[str, str] = {}
    problem, trained = None, set()
    try:
        PassManager(run.passes.passes[: run.passes.names.index(GROW_GRADIENTS.name)]).run(program)
        outputs = [tensor for tensor in program.graph.outputs if tensor.differentiable]
        with building(program.graph, program.inference):
            trained = {t.name for t in choose_weights(program, outputs, wrt, frozen, (), left_out)}
    except AutodiffError as error:
        problem = str(error).splitlines()[0]

    graph = source.structure.graph
    last = layer_outputs(graph)
    order = {layer: place for place, layer in enumerate(last)}
    rows = []
    for name, weight in weights.items():
        is_float = weight.dtype in types.FLOAT_TYPES
        if name not in trained and (not weight.shape or not (is_float or weight.size > 16)):
            continue  # Scalars, shapes and axes would bury the weights.
        reason = (
            left_out.get(name, "see below" if problem else "not used") if is_float else "integers"
        )
        layer, dtype = program.layers.layer(name), types.dtype_name(weight.dtype)
        facts = (weight.shape, weight.size, weight.nbytes, name in trained)
        rows.append(WeightSummary(name, layer, dtype, *facts, "" if name in trained else reason))
    rows.sort(key=lambda row: (order.get(row.layer, len(order)), row.layer))
    return Summary(
        {each.name: texts[each.name] for each in graph.input if each.name not in weights},
        {each.name: texts[each.name] for each in graph.output},
        {row.layer: texts.get(last.get(row.layer, ""), "") if row.layer else "" for row in rows},
        rows,
        problem,
    )

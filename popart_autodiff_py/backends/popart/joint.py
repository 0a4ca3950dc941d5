"""Builds the lowered forward and backward pass that `register_transform` hands to PopART."""

import dataclasses
from typing import Dict, NamedTuple, Optional, Sequence

from ... import _core
from ...autodiff import selection
from ...autodiff.request import Request
from ...errors import SelectionError
from ...ir import arrays, types
from ...ir.builder import Value, building
from ...ir.op_view import OpView
from ...ir.program import Program
from ...model import Model
from ...passes import Pass, PassManager
from ...passes.running import Run
from .lowering.pipeline import export_lowered, keep_composites, open_for_lowering
from .lowering.staging import Roles, lower_step, stage_step
from .training_model import training_model

#: The session's optimiser comes later, so stages leave room for the state of the largest, Adam.
_PLANNED_SLOTS = 2


class Joint(NamedTuple):
    model: Model
    #: For each tensor of `wrt`, its gradient's name.
    gradients: Dict[str, str]
    #: For each stage of a pipeline, its IPU.
    stages: Sequence[int] = ()


class Grown(NamedTuple):
    program: Program
    #: None unless the gradients are those of one scalar, by some weights.
    roles: Optional[Roles]
    #: The input for the gradient of the loss.
    seed: Optional[str]


def joint_model(
    model: Model, request: Request, passes: Optional[PassManager], fused_ops: str, ipus: int
) -> Joint:
    if passes or request != Request(shapes=request.shapes) or not model.gradients:
        program, roles, seed = grow_for_training(model, request, passes)
    else:
        program, roles, seed = _reopened(model, request)
    gradients = dict(program.derivatives["gradients"])
    if roles is None and ipus > 1:
        raise SelectionError("ipus= cuts a training step, so it needs a scalar loss and weights")
    lower_step(program, fused_ops)
    if roles is None:
        return Joint(export_lowered(program), gradients)
    layout = stage_step(program, roles, ipus, _PLANNED_SLOTS)
    own = {*roles.gradients.values()} - {*gradients.values()}
    marked = training_model(program, roles, layout, True, seed, hidden=own)
    return Joint(marked.model, gradients, marked.stages)


def grow_for_training(model: Model, request: Request, passes: Optional[PassManager]) -> Grown:
    """Grows the gradients from a seed, through which a `TrainingSession` scales the loss."""
    run, statistics = Run(model, request, passes), {}
    keep_composites(run.passes)
    losses = []

    def ask_for_seed(program: Program) -> None:
        asked, graph = program.request, program.graph
        of = selection.select_of(graph, asked.of)
        losses.append(selection.require_scalar(of, "training on IPUs").name)
        program.request = dataclasses.replace(asked, mode="vjp", of=losses)
        statistics.update(running_statistics(program))
        wanted = [*graph.outputs, *of, *map(graph.tensor, statistics.values())]
        graph.outputs = list(dict.fromkeys(wanted))

    run.before_growing(Pass("ask_for_seed", ask_for_seed, requires=("typed",)))
    program = run.finish()
    (seed,) = program.derivatives.pop("seeds").values()
    trained = _of_weights(program)
    statistics = {name: value for name, value in statistics.items() if name not in trained}
    return Grown(program, Roles(losses[0], trained, statistics), seed)


def _of_weights(program: Program) -> Dict[str, str]:
    return {k: v for k, v in program.derivatives["gradients"].items() if k in program.weights}


def running_statistics(program: Program) -> Dict[str, str]:
    """Names the next value of each statistic, as PopART's own training would write them back."""
    found = {}
    with building(program.graph, program.inference):
        for op in map(OpView, _core.ops_of_type(program.graph, {"BatchNormalization"})):
            for slot in (1, 2) if not op.op.domain and op.attrs["training_mode"] else ():
                statistic = op.inputs[2 + slot].tensor
                if statistic.name in program.weights and not op.output(slot).tensor.is_graph_output:
                    found[statistic.name] = op.output(slot).tensor.name
    return found


def _reopened(model: Model, request: Request) -> Grown:
    """Opens the result of `grad` or `vjp`. The former has no seed, so its results are scaled."""
    program = open_for_lowering(model, request.shapes)
    graph, trained = program.graph, _of_weights(program)
    others = [Value(t) for t in graph.outputs if t.name not in model.gradients.values()]
    losses = [
        y for y in others if y.type.dtype in types.FLOAT_TYPES and set(y.type.shape or ()) <= {1}
    ]
    if model.seeds or len(losses) != 1 or not trained:
        return Grown(program, None, None)
    seed = Value(graph.add_input(graph.unique_name("seed"), losses[0].type.without_content()))
    with building(graph, program.inference):
        for name, gradient in trained.items():
            value = Value(graph.tensor(gradient))
            scaled = value * arrays.cast(arrays.reshape(seed, []), value.dtype)
            graph.add_output(scaled.tensor)
            trained[name] = scaled.tensor.name
    return Grown(program, Roles(losses[0].tensor.name, trained, {}), seed.tensor.name)

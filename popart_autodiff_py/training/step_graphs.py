"""Builds the models that a back end's stepper asks for."""

import dataclasses
from typing import Dict, Mapping, Optional, Sequence, Tuple

from ..backends.protocol import GradientModel, GradientProgram, Group
from ..backends.state import State
from ..ir.builder import Value
from ..ir.op_view import OpView
from ..onnx_io.loading import Shapes
from ..optimizers import Optimizer
from ..passes import export
from ..storage.weights import Weight
from .graphs import GradientGraph, GraphConfig


class TrainingGraphs:
    """The `StepGraphs` of one run. `graph` is one of `config` that nothing has used up."""

    def __init__(
        self,
        config: GraphConfig,
        graph: GradientGraph,
        optimizer: Optimizer,
        clip_norm: Optional[float],
        groups: Sequence[Group] = (),
    ) -> None:
        self.groups = groups
        self.config, self.optimizer, self.clip_norm = config, optimizer, clip_norm
        self.layout, self.shares = graph.layout, graph.shares.tensor.name
        self._unused: Optional[GradientGraph] = graph

    def fix_shapes(self, shapes: Shapes) -> None:
        request = self.config.request
        request = dataclasses.replace(request, shapes={**(request.shapes or {}), **shapes})
        self.config = dataclasses.replace(self.config, request=request)
        self._unused = GradientGraph(self.config)
        self.layout = self._unused.layout

    def _take_graph(self) -> GradientGraph:
        graph, self._unused = self._unused, None
        return graph or GradientGraph(self.config)

    def gradient_model(self, keeps_shapes: bool = True) -> GradientModel:
        graph = self._take_graph()
        if not keeps_shapes:
            graph.gradients = {name: _before_views(g) for name, g in graph.gradients.items()}
        results = _results(graph, {})
        return GradientModel(export(graph.program), *results)

    def gradient_program(self, state: State) -> GradientProgram:
        self._unused = None
        graph = GradientGraph(dataclasses.replace(self.config, keeps_composites=True))
        initial = {name: Weight.from_array(array) for name, array in state.model_arrays.items()}
        scale = None if graph.loss_scale is None else graph.loss_scale.tensor.name
        program, results = graph.program, _results(graph, initial)
        read = {tensor.name for tensor in program.graph.inputs}
        program.weights = {name: x for name, x in program.weights.items() if name in read}
        return GradientProgram(program, *results, scale)


def _before_views(value: Value) -> Value:
    """A runtime copies the result of a Reshape that is an output."""
    op = value.tensor.producer
    if op is None or op.domain or not OpView(op).record.view or not OpView(op).x.type.is_static:
        return value
    return _before_views(OpView(op).x)


def _results(
    graph: GradientGraph, initial: Mapping[str, Weight]
) -> Tuple[str, Dict[str, str], Dict[str, str]]:
    """Leaves the loss, the gradients and the next statistics as the outputs, and names them."""
    values = {"loss": graph.loss}
    values.update((f"{name}_grad", value) for name, value in graph.gradients.items())
    values.update((f"{name}_next", value) for name, value in graph.statistics.items())
    names = graph.prune(values, initial)
    gradients = {name: names[f"{name}_grad"] for name in graph.gradients}
    return names["loss"], gradients, {name: names[f"{name}_next"] for name in graph.statistics}

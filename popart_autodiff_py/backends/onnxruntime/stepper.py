"""Trains with the state on the host: a graph gives the gradients, and the update is in place."""

import functools
from typing import Any, Callable, List, Protocol, Sequence

import numpy as np

from ...ir import types
from ...model import Model
from ..protocol import Arrays, Executable, Options, StepGraphs, StepInput, StepResult
from ..ranks import Ranks, usable_cores
from ..state import State
from .update import Updater


class Bindable(Executable, Protocol):
    """What this stepper needs of a runtime, which may be any that reads the host's memory."""

    def bind(self, inputs: Arrays, outputs: Arrays) -> Callable[[Arrays], None]: ...


class HostStepper:
    """A `Stepper` that computes on the arrays of its `State`, so that nothing is copied."""

    needs_static_shapes = False

    def __init__(
        self,
        graphs: StepGraphs,
        state: State,
        compile_model: Callable[[Model], Bindable],
        options: Options,
    ) -> None:
        self._state, self._ranks = state, options.ranks or Ranks()
        self._loss = np.zeros((), state.weights.flat.dtype)
        self._gradients = state.weights.zeros_like()
        self._statistics = state.statistics.zeros_like()
        model, loss, gradients, statistics = graphs.gradient_model(keeps_shapes=False)
        declared = {x.name: types.from_proto(x.type) for x in model.structure.graph.output}
        outputs = {loss: self._loss}
        for names, buffer in ((gradients, self._gradients), (statistics, self._statistics)):
            for name, array in buffer.arrays.items():
                type: Any = declared[names[name]]
                outputs[names[name]] = array.reshape(type.shape) if type.is_static else array
        self._backward = compile_model(model).bind(state.model_arrays, outputs)
        threads = options.threads or usable_cores()
        self._updater = Updater(graphs, state, self._gradients, threads, compile_model)

    def run(self, steps: Sequence[StepInput]) -> List[StepResult]:
        return [self._step(step) for step in steps]

    def _step(self, step: StepInput) -> StepResult:
        micro_batches, loss_scale = step.micro_batches, step.loss_scale
        statistics = self._state.statistics.flat
        before, is_applied = statistics.copy(), False
        try:
            loss = self._sum_over_ranks(self._sum_over(micro_batches), bool(micro_batches))
            result = StepResult(loss, self._updater.norm(loss_scale))
            is_applied = result.is_applied
            if is_applied:
                self._updater.update(result.norm or 0.0, (step.lr, *step.group_lrs), loss_scale)
            return result
        finally:
            if not is_applied:
                statistics[:] = before

    @functools.cached_property
    def _earlier(self) -> np.ndarray:
        """The sum of the gradients so far, which only a step of several micro-batches needs."""
        return np.empty_like(self._gradients.flat)

    def _sum_over(self, micro_batches: Sequence[Arrays]) -> float:
        loss, gradients = 0.0, self._gradients.flat
        if not micro_batches:
            gradients.fill(0)
        for index, micro_batch in enumerate(micro_batches):
            if index == 1:
                self._earlier[:] = gradients
            self._backward(micro_batch)
            if index:
                total = gradients if index == len(micro_batches) - 1 else self._earlier
                with np.errstate(all="ignore"):
                    np.add(self._earlier, gradients, out=total)
            self._state.statistics.flat[:] = self._statistics.flat
            loss += float(self._loss)
        return loss

    def _sum_over_ranks(self, loss: float, has_data: bool) -> float:
        if self._ranks.size == 1:
            return loss
        loss, busy = self._ranks.total([loss, has_data])
        statistics = self._state.statistics.flat
        statistics *= has_data / busy
        self._ranks.add_up(self._gradients.flat, statistics)
        return float(loss)

    def read_state(self) -> State:
        return self._state

    def write_state(self) -> None:
        """Does nothing, since the caller has written into the arrays that it computes with."""

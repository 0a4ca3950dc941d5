"""Training on ONNX Runtime: the graph gives the gradients, and the update is made in place."""

import math
from typing import Dict, List, Mapping, Optional, Sequence, Tuple

import numpy as np

from ..backends.onnx_runtime import OnnxRuntimeBackend
from ..errors import SessionError
from ..model import Model
from . import update
from .batches import Batch
from .graphs import GradientGraph, Recipe
from .optimizers import Optimizer
from .ranks import Ranks
from .state import Buffer, State

#: Keeps a clipped gradient's factor finite, as in PyTorch.
CLIP_EPSILON = 1e-6


class BoundModel:
    """A model that reads some inputs from, and writes some outputs to, arrays that stay put."""

    def __init__(
        self,
        model: Model,
        inputs: Mapping[str, np.ndarray],
        outputs: Mapping[str, np.ndarray],
        threads: Optional[int],
    ) -> None:
        self._backend = OnnxRuntimeBackend(model, threads=threads)
        self._session = self._backend._session
        self._binding = self._session.io_binding()
        self._arrays = (inputs, outputs)  # The runtime holds only their addresses.
        names = [each.name for each in model._proto.graph.input]
        self._fed = [name for name in names if name not in inputs]
        for name in inputs.keys() & names:
            self._binding.bind_input(name, *_located(inputs[name]))
        for name, array in outputs.items():
            self._binding.bind_output(name, *_located(array))

    def run(self, feeds: Batch) -> None:
        try:
            for name in self._fed:
                self._binding.bind_cpu_input(name, feeds[name])
            self._session.run_with_iobinding(self._binding)
        except Exception as error:  # Its errors share no base class.
            raise SessionError(f"ONNX Runtime failed to run the model: {error}") from None


def _located(array: np.ndarray) -> Tuple[str, int, type, List[int], int]:
    return "cpu", 0, array.dtype.type, list(array.shape), array.ctypes.data


class CpuEngine:
    def __init__(
        self,
        recipe: Recipe,
        graph: GradientGraph,
        state: State,
        optimizer: Optimizer,
        clip_norm: Optional[float],
        ranks: Ranks,
        threads: Optional[int],
    ) -> None:
        self._state, self._optimizer, self._clip_norm = state, optimizer, clip_norm
        self.recipe, self._layout, self._ranks = recipe, graph.layout, ranks
        self._loss = np.zeros((), state.weights.flat.dtype)
        self._gradients = state.weights.zeros_like()
        self._statistics = state.statistics.zeros_like()
        self._earlier: Optional[Buffer] = None
        values, arrays = {"loss": graph.loss}, {"loss": self._loss}
        for suffix, found, buffer in (
            ("_grad", graph.gradients, self._gradients),
            ("_next", graph.statistics, self._statistics),
        ):
            values.update((name + suffix, value) for name, value in found.items())
            arrays.update((name + suffix, array) for name, array in buffer.arrays.items())
        model, names = graph.finish(values)
        outputs: Dict[str, np.ndarray] = {names[key]: array for key, array in arrays.items()}
        self._model = BoundModel(model, state.model_arrays, outputs, threads)

    def expect(self, rows: int) -> None:
        """It needs no notice of the batch size."""

    def pieces(self, batches: Sequence[Batch]) -> List[Batch]:
        return [piece for batch in batches for piece in self._layout.pieces(batch)]

    def step(self, pieces: Sequence[Batch], lr: float, loss_scale: float) -> Tuple[float, float]:
        """The loss and the gradient's norm. Unless both are finite, nothing has changed."""
        state, statistics = self._state, self._state.statistics.flat
        before, is_updated = statistics.copy(), False
        try:
            loss = self._sum_over_ranks(self._sum_over(pieces), bool(pieces))
            norm = update.norm(self._gradients.flat) / loss_scale
            if math.isfinite(loss) and math.isfinite(norm):
                clip = min(1, self._clip_norm / (norm + CLIP_EPSILON)) if self._clip_norm else 1
                update.update(
                    self._optimizer,
                    state.weights.flat,
                    self._gradients.flat,
                    [slot.flat for slot in state.slots.values()],
                    factor=clip / loss_scale,
                    lr=lr,
                    count=state.progress.updates + 1,
                )
                is_updated = True
            return loss, norm
        finally:
            if not is_updated:
                statistics[:] = before

    def _sum_over(self, pieces: Sequence[Batch]) -> float:
        loss, gradients = 0.0, self._gradients.flat
        if not pieces:
            gradients.fill(0)
        for index, piece in enumerate(pieces):
            if index:
                self._earlier = self._earlier or self._gradients.zeros_like()
                self._earlier.flat[:] = gradients
            self._model.run(piece)
            if index and self._earlier:
                with np.errstate(all="ignore"):
                    gradients += self._earlier.flat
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

    def read_state(self) -> None:
        """The state's arrays are the ones that it computes with."""

    def write_state(self) -> None:
        """Likewise."""

"""A joined graph as its ops in order, and the time for which each buffer is held."""

from typing import Collection, Dict, List, NamedTuple

import numpy as np

from ..core import MemoryModel, Op, Phase, Tensor
from ..ir.builder import Value
from ..passes.memory.costs import bytes_of


class Held(NamedTuple):
    tensor: Tensor
    bytes: int
    #: The positions of the op that writes it and of the last that needs it.
    first: int
    last: int
    #: "saved", "recomputed", "temporary" or "gradient".
    role: str


class Step:
    def __init__(
        self, model: MemoryModel, gradients: Collection[Tensor], own_names: Collection[str]
    ) -> None:
        """`own_names` are those of the forward model's tensors."""
        steps, buffers = model.profile()
        self.ops: List[Op] = [row[0] for row in steps]
        self.phases: List[Phase] = [row[1] for row in steps]
        self.arithmetic: List[float] = [row[2] for row in steps]
        #: The bytes of activations while each op runs.
        self.live = np.array([row[3] for row in steps])
        self.positions: Dict[Op, int] = {op: position for position, op in enumerate(self.ops)}
        self._own_names = own_names
        #: For each forward op, the label of the model's op that it is, or is a part of.
        self.labels = self._forward_labels()
        self.held = [
            Held(tensor, int(size), first, last, self._role(first, last))
            for tensor, size, first, last in buffers
            if size
        ]
        for tensor in gradients:
            first = self.positions[tensor.producer] if tensor.producer else 0
            size = bytes_of(Value(tensor).type) or 0
            self.held.append(Held(tensor, size, first, len(steps) - 1, "gradient"))

    def _forward_labels(self) -> Dict[Op, str]:
        labels: Dict[Op, str] = {}
        for op, phase in zip(reversed(self.ops), reversed(self.phases)):
            if phase != Phase.Forward:
                continue
            outputs = [tensor for tensor in op.outputs if tensor is not None]
            is_own = any(tensor.name in self._own_names for tensor in outputs)
            readers = (labels[each] for t in outputs for each in t.consumers if each in labels)
            labels[op] = op.label if is_own else next(readers, op.label)
        return labels

    def origin_of(self, tensor: Tensor) -> str:
        """The model's op that a tensor was added for, where its own name does not tell."""
        op = tensor.producer
        if op is None or op.recomputed or tensor.is_graph_output or tensor.name in self._own_names:
            return ""
        served = (label for each, label in self.labels.items() if each.label == op.origin)
        return self.labels.get(op) or next(served, op.origin)

    def _role(self, first: int, last: int) -> str:
        if self.phases[first] == Phase.Recomputed:
            return "recomputed"
        is_saved = self.phases[first] == Phase.Forward and self.phases[last] != Phase.Forward
        return "saved" if is_saved else "temporary"

    def bytes_over_time(self, role: str) -> np.ndarray:
        changes = np.zeros(len(self.ops) + 1)
        for each in self.held:
            if each.role == role:
                changes[each.first] += each.bytes
                changes[each.last + 1] -= each.bytes
        return np.cumsum(changes[:-1])

    def progress(self) -> np.ndarray:
        """When each op starts, and the last ends, as a share of all the bytes written."""
        written = np.ones(len(self.ops) + 1)
        for each in self.held:
            written[each.first + 1] += each.bytes
        return (np.cumsum(written) - 1) / (written.sum() - 1)

    def arithmetic_of(self, phase: Phase) -> int:
        return int(sum(work for work, own in zip(self.arithmetic, self.phases) if own == phase))

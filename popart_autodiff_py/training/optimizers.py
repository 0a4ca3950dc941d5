"""The optimisers: their settings, and their updates as ops. `update.py` has them for the CPU."""

import dataclasses
from typing import Callable, List, Sequence, Tuple, Union

from ..errors import did_you_mean
from ..ir.builder import Value, ops
from .errors import TrainingError, require_number

#: A number, or a function of how many steps have been taken.
LearningRate = Union[float, Callable[[int], float]]
#: From a weight, its gradient and its slots to the next weight and slots.
Update = Callable[[Value, Value, Sequence[Value]], List[Value]]

#: Keeps a clipped gradient's factor finite, as in PyTorch.
CLIP_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent, as `torch.optim.SGD`. `lr` may be a function of the step."""

    lr: LearningRate = 1e-3
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        _check_shared(self)
        require_number("momentum", self.momentum, below=1)
        if self.nesterov and not self.momentum:
            raise TrainingError("nesterov needs a momentum above 0")

    @property
    def _slots(self) -> Tuple[str, ...]:
        return ("momentum",) if self.momentum else ()

    def _update(self, lr: Value, count: Value) -> Update:
        def update(weight: Value, gradient: Value, slots: Sequence[Value]) -> List[Value]:
            if self.weight_decay:
                gradient = gradient + weight * self.weight_decay
            if not self.momentum:
                return [weight - gradient * lr]
            velocity = slots[0] * self.momentum + gradient
            direction = gradient + velocity * self.momentum if self.nesterov else velocity
            return [weight - direction * lr, velocity]

        return update


@dataclasses.dataclass(frozen=True)
class Adam:
    """Adam, as `torch.optim.Adam`. `lr` may be a function of the step."""

    lr: LearningRate = 1e-3
    betas: Tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        _check_shared(self)
        if not isinstance(self.betas, (tuple, list)) or len(self.betas) != 2:
            raise TrainingError(f"betas must be two numbers, not {self.betas!r}")
        for beta in self.betas:
            require_number("each of betas", beta, below=1)
        require_number("eps", self.eps, positive=True)

    @property
    def _slots(self) -> Tuple[str, ...]:
        return ("first_moment", "second_moment")

    def _update(self, lr: Value, count: Value) -> Update:
        """`count` includes this update."""
        beta1, beta2 = self.betas
        size, correction = lr / (1 - beta1**count), 1 / ops.Sqrt(1 - beta2**count)
        kept = 1 - lr * self.weight_decay

        def update(weight: Value, gradient: Value, slots: Sequence[Value]) -> List[Value]:
            if self.weight_decay and isinstance(self, AdamW):
                weight = weight * kept
            elif self.weight_decay:
                gradient = gradient + weight * self.weight_decay
            first = slots[0] * beta1 + gradient * (1 - beta1)
            second = slots[1] * beta2 + gradient * gradient * (1 - beta2)
            spread = ops.Sqrt(second) * correction + self.eps
            return [weight - first / spread * size, first, second]

        return update


@dataclasses.dataclass(frozen=True)
class AdamW(Adam):
    """Adam with its weight decay apart from the gradient, as `torch.optim.AdamW`."""

    weight_decay: float = 0.01


Optimizer = Union[SGD, Adam]

OPTIMIZERS = {"sgd": SGD, "adam": Adam, "adamw": AdamW}


def _check_shared(optimizer: Optimizer) -> None:
    if not callable(optimizer.lr):
        require_number("lr", optimizer.lr)
    require_number("weight_decay", optimizer.weight_decay)


def as_optimizer(given: Union[str, Optimizer]) -> Optimizer:
    if isinstance(given, (SGD, Adam)):
        return given
    if isinstance(given, str) and given.lower() in OPTIMIZERS:
        return OPTIMIZERS[given.lower()]()
    raise TrainingError(
        f"optimizer is one of {', '.join(OPTIMIZERS)}, or an SGD, Adam or AdamW of "
        f"popart_autodiff_py.training, not {given!r}.{did_you_mean(str(given)[:40], OPTIMIZERS)}"
    )

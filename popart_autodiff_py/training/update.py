"""The optimisers on the CPU: in place, on flat arrays, in one pass over memory."""

import math
from typing import Iterator, Sequence

import numpy as np

from .optimizers import SGD, Adam, AdamW, Optimizer

#: Elements at a time, so that the steps of an update find their operands in the cache.
_BLOCK = 1 << 15
#: BLAS takes a product this short on one thread, so its bits do not depend on the machine's load.
_DOT_BLOCK = 1 << 13


def norm(gradients: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        parts = (gradients[block] for block in _blocks(gradients.size, _DOT_BLOCK))
        return math.sqrt(sum(float(np.dot(part, part)) for part in parts))


def update(
    optimizer: Optimizer,
    weights: np.ndarray,
    gradients: np.ndarray,
    slots: Sequence[np.ndarray],
    *,
    factor: float,
    lr: float,
    count: int,
) -> None:
    """Makes update number `count`, from 1, with `gradients * factor`. They are not changed."""
    scratch = np.empty((2, min(_BLOCK, weights.size)), weights.dtype)
    for block in _blocks(weights.size, _BLOCK):
        weight, own = weights[block], [slot[block] for slot in slots]
        gradient, spare = scratch[:, : weight.size]
        np.multiply(gradients[block], factor, out=gradient)
        if optimizer.weight_decay and isinstance(optimizer, AdamW):
            weight *= 1 - lr * optimizer.weight_decay
        elif optimizer.weight_decay:
            gradient += np.multiply(weight, optimizer.weight_decay, out=spare)
        if isinstance(optimizer, SGD):
            weight -= _sgd(optimizer, gradient, own, spare, lr)
        else:
            weight -= _adam(optimizer, gradient, own, spare, lr, count)


def _blocks(size: int, block: int) -> Iterator[slice]:
    return (slice(start, start + block) for start in range(0, size, block))


def _sgd(
    sgd: SGD, gradient: np.ndarray, slots: Sequence[np.ndarray], spare: np.ndarray, lr: float
) -> np.ndarray:
    if sgd.momentum:
        (velocity,) = slots
        velocity *= sgd.momentum
        velocity += gradient
        if sgd.nesterov:
            gradient += np.multiply(velocity, sgd.momentum, out=spare)
        else:
            gradient = velocity
    return np.multiply(gradient, lr, out=spare)


def _adam(
    adam: Adam,
    gradient: np.ndarray,
    slots: Sequence[np.ndarray],
    spare: np.ndarray,
    lr: float,
    count: int,
) -> np.ndarray:
    (first, second), (beta1, beta2) = slots, adam.betas
    first *= beta1
    first += np.multiply(gradient, 1 - beta1, out=spare)
    second *= beta2
    gradient *= gradient
    second += np.multiply(gradient, 1 - beta2, out=spare)
    correction = math.sqrt(1 - beta2**count)
    np.sqrt(second, out=spare)
    spare += adam.eps * correction
    np.divide(first, spare, out=spare)
    spare *= lr * correction / (1 - beta1**count)
    return spare

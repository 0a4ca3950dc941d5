"""Time the optimisers against PyTorch's fused ones, and a whole step of a small MLP.

    python benchmarks/optimizer.py [--threads 1] [--rounds 15]

Needs torch. Both sides take turns, and the best round of each is shown.
"""

from __future__ import annotations

import argparse
import time
from types import SimpleNamespace
from typing import Callable

import numpy as np
import torch

import popart_autodiff_py as pad
from popart_autodiff_py.backends.onnxruntime.update import Updater
from popart_autodiff_py.backends.state import Buffer, State
from popart_autodiff_py.training import SGD, Adam, AdamW

_LAYER = [(384, 384)] * 4 + [(384, 1536), (1536, 384), (1536,)] + [(384,)] * 9
#: The weights of all-MiniLM-L6-v2.
MINILM = [(30522, 384), (512, 384), (2, 384), (384,), (384,), *_LAYER * 6]
OPTIMIZERS = [
    (SGD, torch.optim.SGD, {"lr": 1e-3, "momentum": 0.9}),
    (Adam, torch.optim.Adam, {}),
    (AdamW, torch.optim.AdamW, {}),
]
Pair = tuple  # Our function, and PyTorch's.


def updates(ours: type, theirs: type, settings: dict, threads: int) -> dict[str, Pair]:
    """A step always takes the gradients' norm, to refuse a NaN. PyTorch takes it only to clip."""
    optimizer, dtype = ours(**settings), np.dtype(np.float32)
    weights = Buffer({str(index): shape for index, shape in enumerate(MINILM)}, dtype)
    state, gradients = (
        State(weights, Buffer({}, dtype), optimizer.slots),
        weights.zeros_like(),
    )
    parameters = []
    for name, weight in weights.arrays.items():
        parameters.append(torch.randn(weight.shape))
        parameters[-1].grad = torch.randn(weight.shape)
        weight[...], gradients.arrays[name][...] = parameters[-1], parameters[-1].grad
    graphs = SimpleNamespace(optimizer=optimizer, groups=(), clip_norm=1.0)
    updater = Updater(graphs, state, gradients, threads, pad.Session)
    reference = theirs(parameters, fused=True, **settings)

    def with_norm() -> None:
        updater.update(updater.norm(1), [1e-3], 1)

    def clipped_reference() -> None:
        torch.nn.utils.clip_grad_norm_(parameters, 1e9, foreach=True)
        reference.step()

    return {
        "the update": (lambda: updater.update(1, [1e-3], 1), reference.step),
        "with our norm": (with_norm, reference.step),
        "both clipping": (with_norm, clipped_reference),
    }


def mlp_steps(threads: int) -> Pair:
    nn = torch.nn
    module = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    x, labels = torch.randn(32, 64), torch.randint(10, (32,))
    model = pad.from_torch(module, x, input_names=["x"], output_names=["logits"])
    trainer = pad.Trainer(model, "cross_entropy(logits, labels)", device="cpu", threads=threads)
    batch = {"x": x.numpy(), "labels": labels.numpy()}
    reference = torch.optim.AdamW(module.parameters(), fused=True)

    def torch_step() -> None:
        reference.zero_grad()
        nn.functional.cross_entropy(module(x), labels).backward()
        reference.step()

    return lambda: trainer.step(batch), torch_step


def compare(label: str, pair: Pair, calls: int, rounds: int, clock: Callable[[], float]) -> None:
    times = np.empty((rounds, 2))
    for turn, side in np.ndindex(times.shape):
        start = clock()
        for _ in range(calls):
            pair[side]()
        times[turn, side] = (clock() - start) / calls * 1e3
    ours, theirs = times.min(axis=0)
    print(f"{label:30}{ours:9.3f} ms   PyTorch {theirs:7.3f} ms   ratio {ours / theirs:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    threads, rounds = arguments.threads, arguments.rounds
    torch.set_num_threads(threads)
    clock = time.process_time if threads == 1 else time.perf_counter
    for each in OPTIMIZERS:
        for label, pair in updates(*each, threads).items():
            compare(f"MiniLM, {each[0].__name__}, {label}", pair, 1, rounds, clock)
    compare("MLP, a whole step", mlp_steps(threads), 100, rounds, clock)


if __name__ == "__main__":
    main()

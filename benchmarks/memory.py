"""Measure the memory and time of MiniLM's gradient, with and without a memory budget.

    python benchmarks/memory.py [--cache DIR] [--batch 32] [--length 256] [--budget 900MB] [--stock]

Needs Linux, and torch and transformers for the export. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import re
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np
import onnxruntime

import popart_autodiff_py as pad
from popart_autodiff_py.storage.sizes import parse_budget

Arrays = dict  # By name.
Opener = Callable[[Path], Callable[[Arrays], Arrays]]

_M_MMAP_THRESHOLD = -3


class Run(NamedTuple):
    #: How far the resident set rose above its size before the first run, gradients included.
    peak_bytes: int
    seconds: float
    outputs: Arrays


class Worker:
    """Lives in a process of its own, so that no other model's memory is counted."""

    run_model: Callable[[Arrays], Arrays]
    resident_before: int

    @classmethod
    def load(cls, path: Path, opener: Opener) -> None:
        cls.run_model = opener(path)
        ctypes.CDLL(None).malloc_trim(0)  # Or the runs would use what loading freed, unseen.
        cls.resident_before = _status("VmRSS")

    @classmethod
    def run(cls, feeds: Arrays) -> Run:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        start = time.process_time()
        outputs = cls.run_model(feeds)
        seconds = time.process_time() - start
        return Run(_status("VmHWM") - cls.resident_before, seconds, outputs)


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _our_session(path: Path) -> Callable[[Arrays], Arrays]:
    return pad.Session(path, "cpu", threads=1).run


def _session_without_gaps(path: Path) -> Callable[[Arrays], Arrays]:
    """Each tensor is mapped by itself and unmapped when freed, so only live bytes are resident."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    return _stock_session(path, options)


def _stock_session(path: Path, options: Any = None) -> Callable[[Arrays], Arrays]:
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds)))


def measure(paths: list[Path], feeds: Arrays, rounds: int, opener: Opener) -> list[Run]:
    """The models take turns. Each gets its highest peak and its shortest time."""
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in paths]
    try:
        for pool, path in zip(pools, paths):
            pool.submit(Worker.load, path, opener).result()
        runs = [[pool.submit(Worker.run, feeds).result() for pool in pools] for _ in range(rounds)]
    finally:
        for pool in pools:
            pool.shutdown()
    return [
        Run(max(run.peak_bytes for run in own), min(run.seconds for run in own), own[-1].outputs)
        for own in zip(*runs)
    ]


def largest_difference(found: Arrays, expected: Arrays) -> float:
    """By relative norm. A key's bias has no true gradient, so it is judged against the largest."""
    norms = {name: np.linalg.norm(array) for name, array in expected.items()}
    return max(
        np.linalg.norm(found[name] - array)
        / (max(norms.values()) if ".key.bias" in name else norms[name])
        for name, array in expected.items()
    )


def exported_minilm(cache: Path) -> Path:
    if not (cache / "minilm").exists():
        from real_model_cache import CachedCase
        from real_model_cases import CASES

        CachedCase(CASES["minilm"], cache)
    return cache / "minilm" / "model.onnx"


def random_feeds(batch: int, length: int) -> Arrays:
    rng = np.random.default_rng(0)
    mask = np.ones((batch, length), np.int64)
    mask[-1, -3:] = 0
    return {
        "input_ids": rng.integers(1000, 20000, (batch, length)),
        "attention_mask": mask,
        "token_type_ids": rng.integers(0, 2, (batch, length)),
        "target": rng.standard_normal((batch, 384), dtype=np.float32),
    }


def compare(arguments: Any, scratch: Path) -> bool:
    forward = pad.Model(exported_minilm(arguments.cache or scratch))
    shapes = {"batch": arguments.batch, "sequence": arguments.length}
    budgets, paths = [None, arguments.budget], [scratch / "plain.onnx", scratch / "fitted.onnx"]
    for budget, path in zip(budgets, paths):
        pad.grad(forward, shapes=shapes, memory_budget=budget).save(path)
    estimates = [pad.explain(forward, shapes=shapes, memory_budget=each) for each in budgets]
    feeds = random_feeds(arguments.batch, arguments.length)
    opener = _stock_session if arguments.stock else _our_session
    runs = measure(paths, feeds, arguments.rounds, opener)
    peaks = {
        "live": [run.peak_bytes for run in measure(paths, feeds, 1, _session_without_gaps)],
        "resident": [run.peak_bytes for run in runs],
    }
    # A budget and an estimate leave out the results, which the process holds too.
    results = sum(array.nbytes for array in runs[0].outputs.values())
    peaks = {kind: [size - results for size in sizes] for kind, sizes in peaks.items()}
    estimated = [each.bytes["peak_activations"] for each in estimates]

    titles = ("estimate (MB)", "live (MB)", "resident (MB)", "GFLOP", "CPU (s)")
    print("budget  " + "".join(f"{title:>15}" for title in titles))
    for budget, estimate, run, *sizes in zip(budgets, estimates, runs, estimated, *peaks.values()):
        cells = [*(size / 1e6 for size in sizes), sum(estimate.arithmetic.values()) / 1e9]
        print(f"{budget or 'none':<8}", *(f"{x:14.0f}" for x in cells), f"{run.seconds:14.2f}")
    plain, fitted = runs
    difference = largest_difference(fitted.outputs, plain.outputs)
    checks = [
        ("time, as a ratio", fitted.seconds / plain.seconds, 1.4),
        ("largest difference in a gradient", difference, 1e-4),
    ]
    share = peaks["resident"][1] / parse_budget(arguments.budget)
    checks.append(("resident memory, as a share of the budget", share, 1))
    for kind, measured in peaks.items():
        checks.append((f"{kind} memory, as a ratio", measured[1] / measured[0], 0.35))
        error = max(abs(ours / found - 1) for ours, found in zip(estimated, measured))
        checks.append((f"largest error of an estimate, against {kind} memory", error, 0.2))
    for name, value, limit in checks:
        print(f"{name}: {value:.3g} (at most {limit:g}: {'ok' if value <= limit else 'MISS'})")
    return all(value <= limit for _, value, limit in checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cache", type=Path, help="keep the exported model here")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--budget", default="900MB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stock", action="store_true", help="use ONNX Runtime's default options")
    warnings.filterwarnings("ignore", "PyTorch's exporter seems")
    with tempfile.TemporaryDirectory() as scratch:
        return 0 if compare(parser.parse_args(), Path(scratch)) else 1


if __name__ == "__main__":
    sys.exit(main())

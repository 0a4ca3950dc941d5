"""Show where a float32 step of `speed.py` spends its time, by ONNX Runtime's profiler.

    python benchmarks/speed_profile.py [--cache DIR] [--threads N] CASE ...

Needs torch and transformers for the export.
"""

from __future__ import annotations

import argparse
import collections
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime
import speed_cases
from speed_worker import OURS, trainer_step

STEPS = 7
PRODUCTS = ("Conv", "ConvTranspose", "FusedConv", "FusedGemm", "FusedMatMul", "Gemm", "MatMul")
MOST_ROWS = 8


def profiled_steps(folder: Path, threads: int, scratch: Path) -> tuple[float, list[Any]]:
    """Gives a step's median time in ms, and the runtime's events."""
    sessions, stock = [], onnxruntime.InferenceSession

    def profiled(model: bytes, options: Any, *args: Any, **kwargs: Any) -> Any:
        options.enable_profiling = True
        options.profile_file_prefix = str(scratch / str(len(sessions)))
        sessions.append(stock(model, options, *args, **kwargs))
        return sessions[-1]

    feeds, times = dict(np.load(folder / "feeds.npz")), []
    wrt = list(json.loads((folder / "parameters.json").read_text()))
    with mock.patch.object(onnxruntime, "InferenceSession", profiled):
        step = trainer_step(OURS, folder, feeds, wrt, "float32", threads)
        for _ in range(STEPS):
            start = time.perf_counter()
            step()
            times.append((time.perf_counter() - start) * 1e3)
    logs = [json.loads(Path(session.end_profiling()).read_text()) for session in sessions]
    return statistics.median(times), max(logs, key=len)


def report(case: str, step: float, events: list[Any]) -> None:
    by_node = collections.defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            by_node[event["args"]["op_name"], event["name"]].append(event["dur"] / 1e3)
    by_type: Any = collections.Counter()
    for (op_type, _), times in by_node.items():
        by_type[op_type] += statistics.median(times)
    graph = statistics.median(x["dur"] / 1e3 for x in events if x["name"] == "model_run")
    products = sum(by_type.pop(op_type, 0) for op_type in PRODUCTS)
    rate = speed_cases.product_flops(case) / products / 1e6
    rows = [(f"products, at {rate:.0f} GFLOP/s", products), ("update", step - graph)]
    rows += [("all other ops", graph - products), *by_type.most_common(MOST_ROWS)]
    print(f"{case}: {step:.4g} ms")
    for name, spent in rows:
        print(f"  {name:<28} {spent:7.1f} ms {spent / step:5.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", choices=speed_cases.CASES)
    parser.add_argument("--cache", type=Path, help="keep the exports here")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for case in options.cases:
            folder = speed_cases.prepare(case, options.cache or Path(name))
            report(case, *profiled_steps(folder, options.threads, Path(name)))


if __name__ == "__main__":
    main()

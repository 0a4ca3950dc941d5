"""Time popart-autodiff against its peers, each in a process of its own, taking turns.

    python benchmarks/speed.py [--cache DIR] [--threads N ...] [--peer NAME ...] [--cpu-time] [WORK ...]

Needs Linux, Python 3.11, torch, transformers, onnxscript, jax and OpenVINO. It installs the ONNX
peers in virtual environments of their own, and exits with 1 if the tools' results differ.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import real_models
import speed_cases
from speed_worker import MATRIX_SIZE, OURS, OURS_ON_OPENVINO

PEERS = {
    "onnx-ad": ["onnx-ad==0.3.0", "onnxruntime"],
    "onnxruntime-training": ["onnxruntime-training-cpu==1.19.2", "numpy==1.26.4", "onnx==1.16.2"],
}
TORCH = "PyTorch"
#: In bfloat16 the first two run under autocast.
STEP_PEERS = (TORCH, "torch.compile", "JAX")
LOSS_TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
CHAIN_OPS = 10_000
SCALING_OPS = (10_000, 100_000, 1_000_000)
WORK = [*speed_cases.CASES, "gradients", "transform", "scaling"]
#: Short steps are repeated for about this long in each turn.
TURN_SECONDS = 0.2
#: A runtime's threads spin for a while after a step, and would slow the next tool's.
SETTLING_SECONDS = 0.1
ROW = "{:<34} {:<21} {:>10} {:>7} {:>8} {:>9}  {}"


class RefusalError(Exception):
    pass


class Worker:
    def __init__(self, tool: str, job: str, case: str, cache: Path, threads: int) -> None:
        folder = speed_cases.prepare(case, cache) if case in speed_cases.CASES else cache
        script = Path(__file__).with_name("speed_worker.py")
        self._log = (cache / f"{tool}.log").open("w")
        self._process = subprocess.Popen(
            [python_of(tool, cache), script, tool, job, case, folder, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={**os.environ, "OMP_NUM_THREADS": str(threads)},
        )

    def ask(self, request: str, argument: Any = None) -> Any:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):  # It has said why, and left.
            print(json.dumps([request, argument]), file=self._process.stdin, flush=True)
        reply = json.loads(self._process.stdout.readline() or '{"error": "its process died"}')
        if "error" in reply:
            raise RefusalError(" ".join(reply["error"].split())[:160])
        return reply["value"]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()


def python_of(tool: str, cache: Path) -> Path:
    if tool not in PEERS:
        return Path(sys.executable)
    folder = cache / "peers" / tool
    if not (folder / "installed").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *PEERS[tool]], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


@contextlib.contextmanager
def started(
    tools: list[str], job: str, case: str, cache: Path, threads: int, label: str
) -> Iterator[dict[str, Worker]]:
    """The workers of the tools that can do the job, each after a first step."""
    with contextlib.ExitStack() as stack:
        workers = {}
        for tool in tools:
            worker = Worker(tool, job, case, cache, threads)
            stack.callback(worker.close)
            try:
                worker.ask("forget peak")
                worker.ask("seconds", 1)
                workers[tool] = worker
            except RefusalError as error:
                if tool in (OURS, TORCH):
                    raise
                print(ROW.format(label, tool, "refuses", "", "", "", error))
        yield workers


def gradient_errors(workers: dict[str, Worker], reference: str, cache: Path) -> dict[str, float]:
    """Each tool's worst weight, by relative norm."""
    path = cache / "gradients.npz"

    def gradients_of(tool: str) -> dict[str, np.ndarray]:
        workers[tool].ask("gradients", str(path))
        found = {name: array.ravel() for name, array in np.load(path).items()}
        path.unlink()
        return found

    expected = gradients_of(reference)
    same = {name: {name: False} for name in expected}
    return {
        tool: max(real_models.relative_errors(gradients_of(tool), same, expected).values())
        for tool in workers
        if tool != reference
    }


def take_turns(workers: dict[str, Worker], rounds: int, clock: str) -> dict[str, list[float]]:
    calls = {tool: max(1, int(TURN_SECONDS / w.ask("seconds", 1))) for tool, w in workers.items()}
    seconds: dict[str, list[float]] = {tool: [] for tool in workers}
    for _ in range(rounds):
        for tool, worker in workers.items():
            time.sleep(SETTLING_SECONDS)
            seconds[tool].append(worker.ask(clock, calls[tool]))
    return seconds


def print_rows(
    label: str,
    workers: dict[str, Worker],
    seconds: dict[str, list[float]],
    reference: str,
    errors: dict[str, float],
) -> None:
    """A ratio is the median over the rounds, so that a slow spell of the machine cancels."""
    for tool, times in seconds.items():
        ratios = sorted(own / other for own, other in zip(times, seconds[reference]))
        quartiles = ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4]
        cells = (
            f"{statistics.median(times) * 1e3:.4g}",
            f"{statistics.median(ratios):.2f}",
            f"{workers[tool].ask('peak') / 1e6:.0f}",
            f"{errors[tool]:.1e}" if tool in errors else "",
            "" if tool == reference else "quartiles {:.2f} to {:.2f}".format(*quartiles),
        )
        print(ROW.format(label, tool, *cells), flush=True)


def compare_gradients(case: str, threads: int, options: argparse.Namespace) -> bool:
    label = f"{case} gradients, threads {threads}"
    with started([TORCH, OURS, *PEERS], "step", case, options.cache, threads, label) as workers:
        seconds = take_turns(workers, options.rounds, options.clock)
        errors = gradient_errors(workers, TORCH, options.cache)
        print_rows(label, workers, seconds, TORCH, errors)
    return errors[OURS] <= speed_cases.CASES[case].tolerance


@functools.lru_cache(maxsize=None)
def matrix_rate(precision: str, threads: int, cache: Path, clock: str) -> float:
    """The most operations a second that a library reaches on one large product."""
    tools = [TORCH, OURS, *(["NumPy", OURS_ON_OPENVINO] if precision == "float32" else [])]
    with started(tools, precision, "product", cache, threads, "") as workers:
        return 2 * MATRIX_SIZE**3 / min(map(min, take_turns(workers, 5, clock).values()))


def has_bfloat16_instructions() -> bool:
    return bool(
        {"avx512_bf16", "amx_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split())
    )


def compare_steps(case: str, precision: str, threads: int, options: argparse.Namespace) -> bool:
    """Times a whole step with AdamW, as a ratio to the fastest peer's."""
    label = f"{case} {precision}, threads {threads}"
    if precision == "bfloat16" and not has_bfloat16_instructions():
        print(f"{label}: skipped, since this CPU has no bfloat16 instructions")
        return True
    ours = [OURS, OURS_ON_OPENVINO] if precision == "float32" else [OURS]
    tools = list(dict.fromkeys([TORCH, *(options.peer or STEP_PEERS), *ours]))
    with started(tools, precision, case, options.cache, threads, label) as workers:
        losses = {tool: worker.ask("loss") for tool, worker in workers.items()}
        errors = {tool: abs(losses[tool] / losses[TORCH] - 1) for tool in losses if tool != TORCH}
        seconds = take_turns(workers, options.rounds, options.clock)
        medians = {tool: statistics.median(times) for tool, times in seconds.items()}
        fastest = min(medians.keys() - set(ours), key=medians.__getitem__)
        print_rows(label, workers, seconds, fastest, errors)
    rate = matrix_rate(precision, threads, options.cache, options.clock)
    floor = speed_cases.product_flops(case) / rate
    cells = (f"{floor * 1e3:.4g}", f"{floor / medians[fastest]:.2f}", "", "")
    print(ROW.format(label, "floor", *cells, f"its products at {rate / 1e9:.0f} GFLOP/s"))
    return max(errors.values()) <= LOSS_TOLERANCES[precision]


def compare_transforms(options: argparse.Namespace) -> bool:
    tools, label = [OURS, *PEERS], f"differentiating {CHAIN_OPS:,} ops"
    # ONNX Runtime takes minutes to load the long chain, so a short one is run.
    with started(tools, "chain", "200", options.cache, 1, label) as workers:
        errors = gradient_errors(workers, OURS, options.cache)
    with started(tools, "transform", str(CHAIN_OPS), options.cache, 1, label) as workers:
        seconds = take_turns(workers, options.rounds, options.clock)
        faster = min(workers.keys() - {OURS}, key=lambda tool: statistics.median(seconds[tool]))
        print_rows(label, workers, seconds, faster, errors)
    return min(errors.values()) <= 1e-4


def measure_scaling(options: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        workers = {
            f"{ops:,} ops": stack.enter_context(
                started([OURS], "transform", str(ops), options.cache, 1, "")
            )[OURS]
            for ops in SCALING_OPS
        }
        seconds = take_turns(workers, min(options.rounds, 3), options.clock)
        print_rows("differentiating longer chains", workers, seconds, next(iter(workers)), {})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORK)} (default: all)")
    parser.add_argument("--cache", type=Path, help="keep the peers and the exports here")
    parser.add_argument("--threads", type=int, action="append", help="default: 1, and all cores")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--peer", choices=STEP_PEERS, action="append", help="default: all")
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const="CPU seconds",
        default="seconds",
        help="for one thread of a busy machine",
    )
    options = parser.parse_args()
    for name in set(options.work) - set(WORK):
        parser.error(f"unknown work '{name}': choose from {', '.join(WORK)}")

    agree = []
    with tempfile.TemporaryDirectory() as scratch:
        options.cache = (options.cache or Path(scratch)).resolve()
        options.cache.mkdir(parents=True, exist_ok=True)
        print(ROW.format("work", "tool", "ms", "ratio", "peak MB", "error", ""))
        counts = options.threads or sorted({1, len(os.sched_getaffinity(0))})
        for name in options.work or WORK:
            if name == "transform":
                agree.append(compare_transforms(options))
            elif name == "scaling":
                measure_scaling(options)
            elif name == "gradients":
                runs = itertools.product(speed_cases.CASES, counts)
                agree += [compare_gradients(*run, options) for run in runs]
            else:
                steps = itertools.product(LOSS_TOLERANCES, counts)
                agree += [compare_steps(name, *step, options) for step in steps]
    return 0 if all(agree) else 1


if __name__ == "__main__":
    sys.exit(main())

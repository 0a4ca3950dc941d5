"""Compare every weight's gradient with PyTorch's, on pretrained models from Hugging Face.

    python benchmarks/real_models.py [--cache DIR] [--float64] [MODEL ...]

Needs torch, transformers and onnxscript. Exits with 1 if any gradient is missing or wrong.
"""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Mapping

import numpy as np
from real_model_cache import CachedCase
from real_model_cases import CASES, Case

import popart_autodiff_py as pad

# A key's bias adds the same number to a whole row of attention scores, which softmax ignores.
# Both sides give rounding noise for it, so it is judged against the largest gradient.
MATHEMATICALLY_ZERO = re.compile(r"\.(key|k_proj)\.bias$")

ROW = "{:<21} {:<18} {:<15} {:>7} {:>8} {:>9} {:>6}  {}"


@dataclass(frozen=True)
class Comparison:
    input_shape: tuple[int, ...]
    seconds_to_differentiate: float
    errors: dict[str, float]
    # Against float64 only: how far off PyTorch's own float32 gradients are.
    pytorch_error: float | None = None


def compare(case: Case, cache: Path, float64: bool) -> Iterator[Comparison]:
    """Differentiate the case's file once, and compare on each of its feeds."""
    files = CachedCase(case, cache)
    forward = pad.Model(files.model_path)
    start = time.perf_counter()
    model = pad.vjp(forward, of=case.seeded_output) if case.seeded_output else pad.grad(forward)
    seconds = time.perf_counter() - start
    session = pad.Session(model)
    for feeds, expected in files.runs():
        results = session.run(feeds)
        gradients = {weight: results[output] for weight, output in model.gradients.items()}
        pytorch_error = None
        if float64:
            narrow, expected = expected, case.load().double().gradients(feeds)
            themselves = {name: {name: False} for name in expected}
            pytorch_error = max(relative_errors(narrow, themselves, expected).values())
        errors = relative_errors(gradients, files.copies, expected)
        yield Comparison(next(iter(feeds.values())).shape, seconds, errors, pytorch_error)


def relative_errors(
    gradients: Mapping[str, np.ndarray],
    copies: Mapping[str, Mapping[str, bool]],
    expected: Mapping[str, np.ndarray],
) -> dict[str, float]:
    """The error of each parameter's gradient, which is infinite if it is missing or not finite."""
    largest = max(norm(gradient) for gradient in expected.values())
    errors = dict.fromkeys(expected, np.inf)
    for name, reference in expected.items():
        parts = [
            gradients[weight].T if transposed else gradients[weight]
            for weight, transposed in copies[name].items()
            if weight in gradients
        ]
        if parts and all(part.shape == reference.shape for part in parts):
            scale = largest if MATHEMATICALLY_ZERO.search(name) else norm(reference)
            error = norm(sum(parts) - reference) / scale
            errors[name] = error if np.isfinite(error) else np.inf
    return errors


def norm(array: np.ndarray) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).sum()))


def report(case: Case, cache: Path, float64: bool) -> Iterator[tuple[bool, str]]:
    """Whether each run of the case passed, with its row of the table."""
    try:
        for run in compare(case, cache, float64):
            worst = max(run.errors, key=run.errors.__getitem__)
            passed = run.errors[worst] <= case.tolerance
            row = ROW.format(
                case.name,
                case.exporter,
                "x".join(map(str, run.input_shape)),
                len(run.errors),
                f"{run.seconds_to_differentiate:.2f}",
                f"{run.errors[worst]:.1e}",
                f"{case.tolerance:.0e}",
                "ok" if passed else f"MISS at {worst}",
            )
            if run.pytorch_error is not None:
                row += f" (PyTorch in float32: {run.pytorch_error:.1e})"
            yield passed, row
    except pad.AutodiffError as error:
        yield False, f"{case.name:<21} FAILED: {error}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--cache", type=Path, help="keep exports and PyTorch's gradients here")
    parser.add_argument("--float64", action="store_true", help="compare with PyTorch in float64")
    arguments = parser.parse_args()
    for name in arguments.models:
        if name not in CASES:
            parser.error(f"unknown model '{name}': choose from {', '.join(CASES)}")

    # The stock file's weights are renamed and transposed, which `copies` undoes.
    warnings.filterwarnings("ignore", "PyTorch's exporter seems")
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models or CASES:
            print(f"Checking {name}", file=sys.stderr)
            results += report(CASES[name], arguments.cache or Path(scratch), arguments.float64)
    print(ROW.format("model", "export", "input", "weights", "grad (s)", "worst", "limit", "result"))
    print("\n".join(row for _, row in results))
    return 0 if all(passed for passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())

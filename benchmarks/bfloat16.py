"""Measure what `precision="bfloat16"` costs in accuracy, beside PyTorch's autocast.

    python benchmarks/bfloat16.py [--cache DIR] [--threads N] [WORK ...]

Needs what `speed.py` and `fine_tuning.py` do, and OpenVINO. It times nothing, so a CPU that only
emulates bfloat16 will do. Exits with 1 if the median weight's gradient is over 1.5 times as far from
float32's as autocast's is, or if the fine-tune loses over two points of accuracy.
"""

from __future__ import annotations

import popart_autodiff_py as pad  # isort: skip  # Where there is a Poplar SDK, it must precede onnx.

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import fine_tuning
import numpy as np
import real_models
import speed_cases
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from popart_autodiff_py.backends.openvino.bfloat16 import shortfall
from popart_autodiff_py.training import AdamW, Loss

WORK = ["minilm", "distilgpt2", "resnet-50", "fine-tune"]
MOST_RATIO, MOST_ACCURACY_LOST, STEPS = 1.5, 0.02, 10


def compare_gradients(name: str, cache: Path, threads: int | None) -> bool:
    folder, module = speed_cases.prepare(name, cache), speed_cases.CASES[name].load()
    feeds = dict(np.load(folder / "feeds.npz"))
    parameters = json.loads((folder / "parameters.json").read_text())
    expected = module.gradients(feeds)
    module.zero_grad(set_to_none=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss = module(*module.arguments(feeds))
    loss.backward()
    theirs = {k: p.grad.numpy() for k, p in module.named_parameters() if p.grad is not None}

    model = pad.grad(folder / "fed.onnx", wrt=list(parameters), target="openvino")
    with pad.Session(model, precision="bfloat16", threads=threads) as session:
        found = session.run({**feeds, **np.load(folder / "weights.npz")})
    ours = {parameters[weight]: found[output] for weight, output in model.gradients.items()}

    same, medians = {key: {key: False} for key in expected}, []
    for tool, gradients in (("ours", ours), ("autocast", theirs)):
        errors = real_models.relative_errors(gradients, same, expected).values()
        medians.append(statistics.median(errors))
        print(f"{name}, {tool}: median error {medians[-1]:.2e}, worst {max(errors):.2e}")
    print(f"{name}: ratio of the medians {medians[0] / medians[1]:.2f}", flush=True)
    return medians[0] <= MOST_RATIO * medians[1]


def compare_fine_tunes(scratch: Path, threads: int | None) -> bool:
    stock = hf_hub_download(fine_tuning.REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(fine_tuning.REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    held_out = fine_tuning.triples(tokenizer, fine_tuning.HELD_OUT_WORDS, 100, seed=0)
    loss = Loss(fine_tuning.triplet_loss, ["last_hidden_state", "attention_mask"])
    words, size = fine_tuning.TRAINING_WORDS, fine_tuning.TRIPLES_IN_A_BATCH

    def accuracy(label: str, path: str) -> float:
        value, share = fine_tuning.on_plain_runtime(path, held_out)
        print(f"held out, {label}: loss {value:.3g}, accuracy {share:.0%}", flush=True)
        return share

    accuracy("stock file", stock)
    found = []
    for precision in (None, "bfloat16"):
        settings = {"clip_norm": 1, "precision": precision, "device": "cpu", "threads": threads}
        trainer = pad.Trainer(stock, loss, AdamW(1e-4), **settings)
        for seed in range(STEPS):
            trainer.step(fine_tuning.triples(tokenizer, words, size, seed))
        trainer.export(tuned := scratch / f"{precision}.onnx")
        found.append(accuracy(f"tuned in {precision or 'float32'}", str(tuned)))
    return found[1] >= found[0] - MOST_ACCURACY_LOST


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORK)} (default: all)")
    parser.add_argument("--cache", type=Path, help="keep the exports here")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    for name in set(options.work) - set(WORK):
        parser.error(f"unknown work '{name}': choose from {', '.join(WORK)}")
    if "computes in float32" in (shortfall() or ""):
        parser.exit(2, f"There is nothing to measure: {shortfall()}.\n")
    with tempfile.TemporaryDirectory() as scratch:
        passed = [
            compare_fine_tunes(Path(scratch), options.threads)
            if name == "fine-tune"
            else compare_gradients(name, options.cache or Path(scratch), options.threads)
            for name in options.work or WORK
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Fine-tune the stock Xenova/all-MiniLM-L6-v2 file with no torch, and run it on ONNX Runtime alone.

    python benchmarks/fine_tuning.py [--steps 40] [--threads N]

Needs huggingface_hub and tokenizers. The task is who did what to whom: "the cat chased the dog"
should lie nearer to "the dog was chased by the cat" than to "the cat was chased by the dog". The
held-out sentences share no noun or verb with the others. Exits with 1 if that was not learnt.
"""

from __future__ import annotations

import popart_autodiff_py as pad  # isort: skip  # Where there is a Poplar SDK, it must precede onnx.

import argparse
import importlib.util
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from popart_autodiff_py import Value, ops
from popart_autodiff_py.training import AdamW, Loss

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TRAINING_WORDS = (
    "cat dog doctor farmer child pilot horse king teacher robot sailor wolf judge singer".split(),
    "chased helped called pushed watched followed warned thanked".split(),
)
HELD_OUT_WORDS = (
    "nurse lion driver queen baker student fox soldier".split(),
    "visited kicked praised blamed".split(),
)
TRIPLES_IN_A_BATCH, SHARPNESS = 8, 20.0


def triples(tokenizer: Tokenizer, words: tuple, count: int, seed: int) -> dict[str, np.ndarray]:
    """Three rows for each: a sentence, its passive, and the passive of the opposite."""
    (nouns, verbs), random, texts = words, np.random.default_rng(seed), []
    for verb in random.choice(verbs, count):
        a, b = random.choice(nouns, 2, replace=False)
        texts += [f"the {a} {verb} the {b}"]
        texts += [f"the {x} was {verb} by the {y}" for x, y in ((b, a), (a, b))]
    encoded = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([each.ids for each in encoded], np.int64),
        "attention_mask": np.array([each.attention_mask for each in encoded], np.int64),
        "token_type_ids": np.array([each.type_ids for each in encoded], np.int64),
    }


def triplet_loss(states: Value, mask: Value) -> Value:
    sums = ops.ReduceSum(states * ops.Unsqueeze(ops.CastLike(mask, states), [2]), [1], keepdims=0)
    grouped = ops.Reshape(ops.LpNormalization(sums), [-1, 3, 384])
    anchor, same, opposite = ops("Split", grouped, outputs=3, axis=1, num_outputs=3)
    return ops.Softplus(SHARPNESS * ops.ReduceSum(anchor * (opposite - same), [2]))


def on_plain_runtime(path: str, batch: dict[str, np.ndarray]) -> tuple[float, float]:
    """The loss and the accuracy, with nothing of this package involved."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    sums = (session.run(None, batch)[0] * batch["attention_mask"][..., None]).sum(axis=1)
    units = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    margins = (units[::3] * (units[1::3] - units[2::3])).sum(axis=1)
    return np.logaddexp(0, -SHARPNESS * margins).mean(), (margins > 0).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    stock = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    held_out = triples(tokenizer, HELD_OUT_WORDS, 100, seed=0)
    batches = [
        triples(tokenizer, TRAINING_WORDS, TRIPLES_IN_A_BATCH, seed)
        for seed in range(arguments.steps)
    ]

    loss = Loss(triplet_loss, ["last_hidden_state", "attention_mask"])
    trainer = pad.Trainer(stock, loss, AdamW(1e-4), clip_norm=1, threads=arguments.threads)
    size = sum(array.size for array in trainer.weights.values())
    start = time.process_time()
    losses = [trainer.step(batch) for batch in batches]
    seconds = (time.process_time() - start) / trainer.steps
    print(f"torch is {'installed' if importlib.util.find_spec('torch') else 'absent'}")
    print(f"{len(trainer.weights)} weights of {size:,} elements on {trainer.device}")
    print(f"{trainer.steps} steps of {seconds:.2f} CPU seconds")
    print(f"training loss: {losses[0]:.3g} at first, {losses[-1]:.3g} at last")

    with tempfile.TemporaryDirectory() as folder:
        tuned = str(Path(folder, "tuned.onnx"))
        trainer.export(tuned)
        before, after = (on_plain_runtime(path, held_out) for path in (stock, tuned))
    own = trainer.evaluate([held_out])["loss"]
    for name, (value, accuracy) in (("stock", before), ("tuned", after)):
        print(f"held out, {name} file on ONNX Runtime: loss {value:.3g}, accuracy {accuracy:.0%}")
    print(f"held out, Trainer.evaluate: loss {own:.3g}")
    sys.exit(int(not (after[0] < before[0] / 2 and abs(own / after[0] - 1) < 0.01)))


if __name__ == "__main__":
    main()

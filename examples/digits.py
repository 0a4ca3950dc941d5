"""Builds a forward-only CNN as an ONNX file, checks its gradients, and trains it on digits.

Run it with `python examples/digits.py [FOLDER]`. It leaves its models in any folder given.
"""

import popart_autodiff_py as pad  # isort: skip  # Where there is a Poplar SDK, it must precede onnx.

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from popart_autodiff_py.training import AdamW

CNN = """
<ir_version: 8, opset_import: ["" : 18]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] logits) {
    edges = Conv <pads = [1, 1, 1, 1]> (image, conv1_weight, conv1_bias)
    edges_on = Relu(edges)
    strokes = Conv <pads = [1, 1, 1, 1]> (edges_on, conv2_weight, conv2_bias)
    strokes_on = Relu(strokes)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (strokes_on)
    features = Flatten(pooled)
    logits = Gemm <transB = 1> (features, head_weight, head_bias)
}
"""
LAYERS = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "head": (10, 32 * 4 * 4)}


def build_model(path: Path) -> None:
    model, random = onnx.parser.parse_model(CNN), np.random.default_rng(0)
    for layer, shape in LAYERS.items():
        weight = random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        bias = random.normal(0, 0.01, shape[0])
        for name, array in ((f"{layer}_weight", weight), (f"{layer}_bias", bias)):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    onnx.save(model, path)


def main(folder: Path) -> None:
    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        digits.images[:, None] / 16, digits.target, test_size=0.2, random_state=0
    )
    forward = folder / "digits.onnx"
    build_model(forward)

    backward = pad.vjp(forward, of="logits")
    backward.save(folder / "digits_backward.onnx")
    print(f"Grew the gradients of {', '.join(backward.gradients)}")

    report = pad.check(forward, {"image": images[:2]}, of="logits")
    if not report.ok:
        sys.exit(str(report))
    print("They agree with finite differences")

    trainer = pad.Trainer(forward, "cross_entropy(logits, labels)", AdamW(lr=5e-3))
    trainer.fit({"image": images, "labels": labels}, epochs=15, schedule="cosine")
    trainer.export(folder / "digits_trained.onnx")
    accuracy = trainer.evaluate({"image": test_images, "labels": test_labels})["accuracy"]
    print(f"Held-out accuracy: {accuracy:.1%} after {trainer.steps} steps on {trainer.device}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        folder.mkdir(parents=True, exist_ok=True)
        main(folder)

"""Twenty steps beside PyTorch's own."""

import copy
import functools

import numpy as np
import pytest

import popart_autodiff_py as pad
from popart_autodiff_py.training import SGD, Adam, AdamW, Loss
from tests.support.models import assert_close
from tests.training.samples import LOSS, arrays_of, labelled, mlp, trainer

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

OPTIMIZERS = {
    "sgd": (SGD, torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
    "adam": (Adam, torch.optim.Adam, {"lr": 0.003, "weight_decay": 0.01}),
    "adamw": (AdamW, torch.optim.AdamW, {"lr": 0.003, "weight_decay": 0.1}),
}


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 5)
        self.query, self.key, self.value, self.mix = (nn.Linear(8, 8) for _ in range(4))
        self.norm1, self.norm2 = nn.LayerNorm(8), nn.LayerNorm(8)
        self.feed = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x):
        h = self.embedding(x)
        q, k, v = (
            layer(h).reshape(-1, 6, 2, 4).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = (q @ k.transpose(2, 3) / 2).softmax(-1) @ v
        h = self.norm1(h + self.mix(mixed.transpose(1, 2).reshape(-1, 6, 8)))
        return self.head(self.norm2(h + self.feed(h)))


def cnn():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16, 5))


def batch_for(kind, step):
    random = np.random.default_rng(step)
    if kind == "cnn":
        x = random.normal(size=(8, 2, 6, 6)).astype(np.float32)
        return {"x": x, "labels": random.integers(5, size=8)}
    labels = np.where(random.random((8, 6)) < 0.2, -100, random.integers(5, size=(8, 6)))
    return {"x": random.integers(11, size=(8, 6)), "labels": labels}


@functools.lru_cache(maxsize=None)
def exported(kind):
    torch.manual_seed(0)
    module = cnn() if kind == "cnn" else Transformer()
    example = torch.tensor(batch_for(kind, 0)["x"])
    names = {"input_names": ["x"], "output_names": ["logits"]}
    return module, pad.from_torch(module, example, dynamic_axes={"x": {0: "batch"}}, **names)


def torch_loss(module, batch):
    logits = module(torch.tensor(batch["x"]))
    return functional.cross_entropy(logits.flatten(0, -2), torch.tensor(batch["labels"]).flatten())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("kind", ["cnn", "transformer"])
def test_twenty_steps_track_pytorch(kind, optimizer):
    module, model = exported(kind)
    module, (ours, theirs, settings) = copy.deepcopy(module), OPTIMIZERS[optimizer]
    training, reference = (
        trainer(model, LOSS, ours(**settings)),
        theirs(module.parameters(), **settings),
    )
    for step in range(20):
        batch = batch_for(kind, step)
        reference.zero_grad()
        loss = torch_loss(module, batch)
        loss.backward()
        reference.step()
        assert training.step(batch) == pytest.approx(loss.item(), abs=1e-4)

    found = arrays_of(training)
    expected = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    if kind == "cnn":
        del expected["1.num_batches_tracked"]
        # ONNX takes the biased variance of the batch's 8 * 4 * 4 values.
        first = 0.9**20
        expected["1.running_var"] = first + (expected["1.running_var"] - first) * 127 / 128
    if optimizer == "adamw":
        # The gradient of this bias is zero but for rounding, which Adam magnifies. The running
        # mean follows the bias.
        for name in ["0.bias", "1.running_mean"] if kind == "cnn" else ["key.bias"]:
            del expected[name]
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=0, atol=1e-4, err_msg=name)


def test_nesterov_clipping_accumulation_and_a_schedule_track_pytorch():
    module, model = exported("transformer")
    module, settings = copy.deepcopy(module), {"lr": 0.2, "momentum": 0.8, "nesterov": True}
    reference = torch.optim.SGD(module.parameters(), **settings)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 6)
    batches = [batch_for("transformer", step) for step in range(12)]
    for first, second in zip(batches[::2], batches[1::2]):
        reference.zero_grad()
        torch_loss(module, {k: np.concatenate([first[k], second[k]]) for k in first}).backward()
        assert nn.utils.clip_grad_norm_(module.parameters(), 0.1) > 0.1
        reference.step()
        schedule.step()
    training = trainer(model, LOSS, SGD(**settings), clip_norm=0.1)
    training.fit(batches, accumulate=2, schedule="cosine")
    for name, parameter in module.named_parameters():
        assert_close(training.weights[name], parameter.detach(), 1e-5, name)


def test_trained_weights_load_back_into_the_module(tmp_path):
    module, model = exported("cnn")
    module, batch = copy.deepcopy(module).eval(), batch_for("cnn", 0)
    before = torch_loss(module, batch).item()
    training = trainer(model, LOSS, Adam(0.02))
    training.fit(batch, steps=15)
    training.export(tmp_path / "tuned.onnx")
    pad.load_weights(module, tmp_path / "tuned.onnx")
    after = torch_loss(module, batch).item()
    assert after == pytest.approx(training.evaluate(batch)["loss"], abs=1e-5)
    assert after < before / 2


def huber(y, target):
    error = pad.ops.Abs(y - target)
    return pad.ops.Where(error < 1, 0.5 * error * error, error - 0.5)


@pytest.mark.parametrize(
    "loss, reference",
    [
        ("mse(logits, t)", lambda y, t, _: functional.mse_loss(y, t)),
        ("l1(logits, t)", lambda y, t, _: functional.l1_loss(y, t)),
        (
            "binary_cross_entropy(logits, t)",
            lambda y, t, _: functional.binary_cross_entropy_with_logits(y, t),
        ),
        (
            ["cross_entropy(logits, labels, ignore_index=1)", "0.25 * mse(logits, t)"],
            lambda y, t, c: (
                functional.cross_entropy(y, c, ignore_index=1) + 0.25 * functional.mse_loss(y, t)
            ),
        ),
        (Loss(huber, "logits", "t", weight=2), lambda y, t, _: 2 * functional.huber_loss(y, t)),
    ],
)
@pytest.mark.parametrize("rows", ["batch", 8])
def test_losses_and_their_gradients_are_pytorchs(loss, reference, rows):
    data = {**labelled(13), "t": np.random.default_rng(1).random((13, 3))}
    w = {k: torch.tensor(v, requires_grad=True) for k, v in arrays_of(mlp()).items()}
    logits = (torch.tensor(data["x"]) @ w["w1"] + w["b1"]).tanh() @ w["w2"] + w["b2"]
    expected = reference(logits, torch.tensor(data["t"]).float(), torch.tensor(data["labels"]))
    expected.backward()
    training = trainer(mlp(rows), loss, SGD(lr=1))
    assert training.evaluate(data, batch_size=5)["loss"] == pytest.approx(expected.item(), abs=1e-6)
    assert training.step(data) == pytest.approx(expected.item(), abs=1e-6)
    for name, weight in w.items():
        assert_close(training.weights[name], (weight - weight.grad).detach(), 1e-6, name)

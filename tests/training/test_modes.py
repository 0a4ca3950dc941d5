"""Dropout and BatchNormalization in training."""

import numpy as np
import pytest

import popart_autodiff_py as pad
from popart_autodiff_py.training import SGD, Loss
from tests.support.models import assert_close, f32, parse, run
from tests.training.samples import arrays_of, labelled, layered, trainer

SIZE = 256


def masks_of(body, steps=1, ratio=0.25, functions="", **settings):
    """Each step's derivative of y by w, elementwise: the product of the scaled masks."""
    model = parse(
        f"g (float[n, {SIZE}] x) => (float[n, {SIZE}] y) {{ h = Mul(x, w) {body} }} {functions}",
        domains=["local"] if functions else [],
        w=np.zeros((SIZE, SIZE), np.float32),
        ratio=f32(ratio),
    )
    training = trainer(model, Loss(lambda y: y, "y", weight=-(SIZE**2)), SGD(1), **settings)
    weights = [training.weights["w"].copy()]
    for _ in range(steps):
        training.step({"x": np.ones((SIZE, SIZE))})
        weights.append(training.weights["w"].copy())
    return np.diff(weights, axis=0)


@pytest.mark.parametrize("ratio", [0.1, 0.5, 0.9])
def test_masks_look_independent(ratio):
    masks = masks_of("y = Dropout(h, ratio)", 2, ratio)
    assert_close(masks, (masks > 0) / (1 - ratio), 1e-5)
    draws = ((masks > 0) - (1 - ratio)) / np.sqrt(ratio * (1 - ratio))
    first = draws[0]
    assert abs(first.mean()) < 4 / SIZE
    neighbours = [np.roll(first, 1, 0), np.roll(first, 1, 1), np.roll(first, 1, (0, 1))]
    for other in (draws[1], np.triu(first.T, 1), *neighbours, np.prod(neighbours, axis=0)):
        assert abs((first * other).mean()) < 4 / SIZE
    for lines in (first, first.T):
        assert (lines.mean(axis=1) * SIZE**0.5).std() == pytest.approx(1, abs=0.2)
        pairs = (lines @ lines.T / SIZE**0.5)[np.triu_indices(SIZE, 1)]
        assert pairs.std() == pytest.approx(1, abs=0.05)


def test_masks_follow_the_seed():
    first, again, other = (masks_of("y = Dropout(h, ratio)", seed=seed) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).mean() > 0.3


@pytest.mark.parametrize(
    "body, functions",
    [
        ("a = Dropout(h, ratio) y = Dropout(a, ratio)", ""),
        (
            "a = local.Drop(h, ratio) y = local.Drop(a, ratio)",
            '<domain: "local", opset_import: ["" : 18]> Drop (a, r) => (b) { b = Dropout(a, r) }',
        ),
        (
            """two = Constant<value = int64 {2}>() go = Constant<value = bool {1}>()
            y = Loop(two, go, h) <body = b (int64 i, bool c, float[n, 256] a) => (bool d, float[n, 256] z) {
                d = Identity(c) z = Dropout(a, ratio) }>""",
            "",
        ),
        (
            """a = Dropout(h, ratio) top = ReduceMax<keepdims=0>(x) c = Cast<to=9>(top)
            y = If(c) <then_branch = t () => (float[n, 256] p) { p = Dropout(a, ratio) },
                else_branch = e () => (float[n, 256] q) { q = Identity(a) }>""",
            "",
        ),
    ],
    ids=["ops", "calls", "iterations", "branch"],
)
def test_each_use_has_its_own_mask_and_can_be_repeated(body, functions):
    masks = masks_of(body, functions=functions)
    assert (masks > 0).mean() == pytest.approx(0.75**2, abs=0.01)
    assert_close(masks, (masks > 0) / 0.75**2, 1e-5)
    assert (masks == masks_of(body, functions=functions)).all()


def test_modes_that_were_chosen_are_kept():
    body = "on = Constant<value = bool {1}>() a = Dropout(h, ratio, on) y = Dropout(a, ratio)"
    kept = [(masks_of(body, training_mode=mode) > 0).mean() for mode in (None, True, False)]
    assert kept == pytest.approx([0.75, 0.75**2, 1], abs=0.01)


def test_a_ratio_of_one_drops_everything():
    assert not masks_of("y = Dropout(h, ratio)", ratio=1).any()


def normalising(body, opset=18):
    ones = f32([1])
    return parse(
        f"g (float[n, 1] x) => (float[n, 1] y) {{ {body} y = Add(h, bias) }}",
        opset,
        scale=ones,
        shift=0 * ones,
        mean=0 * ones,
        var=ones,
        bias=ones,
    )


def statistics_after_a_step(model, **settings):
    training = trainer(model, "mse(y, x)", SGD(0), **settings)
    training.step({"x": [[1], [2], [3]]})
    return [arrays_of(training)[name].item() for name in ("mean", "var")]


ONE = "h = BatchNormalization<momentum=0.5>(x, scale, shift, mean, var)"


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize(
    "settings, expected",
    [
        ({}, [1, 5 / 6]),
        ({"wrt": "bias"}, [1, 5 / 6]),
        ({"freeze": "mean"}, [0, 1]),
        ({"training_mode": False}, [0, 1]),
    ],
)
def test_running_statistics(settings, expected, opset):
    assert statistics_after_a_step(normalising(ONE, opset), **settings) == pytest.approx(expected)


def test_a_layer_that_is_applied_twice_updates_twice():
    twice = f"{ONE.replace('h =', 'a =')} {ONE.replace('h =', 'b =')} h = Add(a, b)"
    assert statistics_after_a_step(normalising(twice)) == pytest.approx([1.5, 0.75])


def test_a_statistic_that_an_exporter_merged_with_a_weight_is_not_overwritten():
    with pytest.warns(pad.AutodiffWarning, match="stays in inference mode"):
        found = statistics_after_a_step(normalising(ONE.replace("shift", "mean")))
    assert found == [0, 1]


def test_evaluation_is_in_inference_mode_and_changes_nothing():
    training, data = trainer(layered()), labelled()
    training.fit(data, steps=3)
    logits = run(training.export(), {"x": data["x"]})["logits"]
    expected = np.log(np.exp(logits).sum(1)) - logits[np.arange(20), data["labels"]]
    assert training.evaluate(data)["loss"] == pytest.approx(expected.mean(), abs=1e-6)
    assert training.evaluate(data) == training.evaluate(data)
    assert training.left_out["mean"] == "a running statistic"

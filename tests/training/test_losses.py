import numpy as np
import pytest

import popart_autodiff_py as pad
from popart_autodiff_py.training import SGD, Adam, Loss
from tests.support.models import f32, parse
from tests.training.samples import LOSS, assert_same_weights, labelled, mlp, part, trainer, wave


def with_tail(tail, rows="batch", output="float loss", **weights):
    """The sample network, with more ops after its logits."""
    return parse(
        f"""tailed (float[{rows}, 4] x, int64[{rows}] labels) => ({output}) {{
            h = Gemm(x, w1, b1)
            h2 = Tanh(h)
            logits = Gemm(h2, w2, b2)
            {tail}
        }}""",
        **{name: weight.array() for name, weight in pad.Model(mlp()).weights.items()},
        **weights,
    )


def stepped(model, loss, *batches, **settings):
    training = trainer(model, loss, SGD(0.5), **settings)
    return training, training.step(*batches)


@pytest.mark.parametrize("rows", ["batch", 8])
def test_a_loss_in_the_model_joins_batches_by_their_labels(rows):
    data = labelled(13)
    data["labels"][[0, 1, 2, 3, 9]] = -100
    model = with_tail("loss = SoftmaxCrossEntropyLoss<ignore_index=-100>(logits, labels)", rows)
    # The first batch has no label at all.
    own, loss = stepped(model, None, part(data, 0, 4), part(data, 4, 6), part(data, 6, 13))
    attached, expected = stepped(mlp(), LOSS, data)
    assert loss == pytest.approx(expected, abs=1e-6)
    assert_same_weights(own, attached, 1e-6)
    assert own.evaluate(data) == pytest.approx(attached.evaluate(data), abs=1e-6)


@pytest.mark.parametrize(
    "tail",
    [
        "loss = SoftmaxCrossEntropyLoss(logits, labels, class_costs)",
        'loss = SoftmaxCrossEntropyLoss<reduction="sum">(logits, labels)',
        "squares = Mul(logits, logits) loss = ReduceMean<keepdims=0>(squares)",
    ],
)
def test_a_step_of_two_batches_follows_the_gradient_of_the_joined_one(tail):
    model, data = with_tail(tail, class_costs=f32([0.01, 0.02, 0.05])), labelled(9)
    training, loss = stepped(model, "loss", part(data, 0, 2), part(data, 2, 9), wrt="[wb]?")
    expected = pad.Session(pad.grad(model, wrt="w1"), "cpu").run(data)
    assert loss == pytest.approx(expected["loss"], rel=1e-5)
    np.testing.assert_allclose(
        training.weights["w1"], wave(4, 6) - 0.5 * expected["w1_grad"], atol=1e-5
    )


def test_a_short_batch_that_an_opaque_loss_cannot_mask_is_warned_of():
    model = with_tail("squares = Mul(logits, logits) loss = ReduceMean<keepdims=0>(squares)", 8)
    with pytest.warns(pad.AutodiffWarning, match="filled up to 8 rows"):
        stepped(model, None, labelled(5))


@pytest.mark.parametrize(
    "op, loss",
    [("Softmax", "cross_entropy({}, labels)"), ("Sigmoid", "binary_cross_entropy({}, t)")],
)
def test_probabilities_are_not_squashed_twice(op, loss):
    model = with_tail(f"p = {op}(logits)", output="float[batch, 3] p")
    data = {**labelled(), "t": np.eye(3)[labelled()["labels"]]}
    assert_same_weights(*(stepped(model, loss.format(y), data)[0] for y in ("p", "logits")))


def test_classes_on_another_axis():
    model = parse("g (float[n, 3, 5] x) => (float[n, 3, 5] y) { y = Mul(x, w) }", w=wave(3, 1))
    x, labels = wave(2, 3, 5), np.arange(10).reshape(2, 5) % 3
    y = x * wave(3, 1)
    expected = np.log(np.exp(y).sum(1)) - np.take_along_axis(y, labels[:, None], 1)[:, 0]
    found = trainer(model, "cross_entropy(y, c, axis=1)").evaluate({"x": x, "c": labels})
    assert found == pytest.approx(
        {"loss": expected.mean(), "accuracy": (y.argmax(1) == labels).mean()}
    )


def test_an_input_may_be_the_target():
    model = parse("g (float[n, 4] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=wave(4, 4))
    training = trainer(model, "mse(y, x)", SGD(1))
    training.fit({"x": labelled(64)["x"]}, steps=60)
    np.testing.assert_allclose(training.weights["w"], np.eye(4), atol=1e-4)


def test_own_loss_with_a_target_of_its_own_type_and_a_penalty_on_a_weight():
    def picked(logits, index):
        return -pad.ops.GatherElements(pad.ops.LogSoftmax(logits), index, axis=1)

    losses = [
        Loss(picked, "logits", "labels", target_dtype="int64", target_shape=[1]),
        Loss(lambda w: w * w, "w1", weight=3),
    ]
    data = labelled()
    own, loss = stepped(mlp(), losses, part(data, 0, 3), part(data, 3, 20))
    plain, expected = stepped(mlp(), LOSS, data)
    w1 = wave(4, 6)
    assert loss == pytest.approx(expected + 3 * (w1 * w1).mean(), abs=1e-6)
    np.testing.assert_allclose(own.weights["w1"], plain.weights["w1"] - 3 * w1 / 24, atol=1e-6)


@pytest.mark.parametrize(
    "loss, message",
    [
        (None, r"not one scalar loss.*cross_entropy\(logits, labels\)"),
        ("logits", "needs a scalar"),
        ("cross_entropy", "is not like"),
        ("mse(logits)", "is not like"),
        ("mse(logits, a) + l1(logits, b)", "term by term"),
        ("crossentropy(logits, labels)", "Did you mean 'cross_entropy'"),
        ("mse(logit, t)", "Did you mean 'logits'"),
        ("mse(logits, h)", "'h' is the name of a tensor inside"),
        ("mse(logits, x)", "needs a target of shape"),
        ("cross_entropy(logits, c, axis=2)", "classes on axis 2"),
        ("cross_entropy(logits, c, smooth=1)", "'smooth=1'"),
        (3, "a loss is a Loss"),
        (Loss(lambda y: 1.0, "logits"), "must return a float value"),
        (Loss(lambda y: y.nothing, "logits"), "failed with AttributeError"),
    ],
)
def test_bad_losses(loss, message):
    with pytest.raises(pad.AutodiffError, match=message):
        trainer(loss=loss)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: SGD(lr=-1), "lr must be"),
        (lambda: SGD(nesterov=True), "needs a momentum"),
        (lambda: Adam(lr=float("nan")), "lr must be"),
        (lambda: Adam(betas=(0.9, 1)), "below 1"),
        (lambda: trainer(optimizer="adamv"), "Did you mean"),
        (lambda: trainer(clip_norm=0), "above 0"),
        (lambda: trainer(precision="int8"), "precision is"),
        (lambda: trainer(replicas=2), "mpirun"),
        (lambda: trainer(optimizer=SGD(lambda _: None)).step(labelled()), "rate at step 0"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(pad.AutodiffError, match=message):
        make()


def test_own_loss_reads_an_integer_input_of_the_model():
    model = parse(
        """g (float[n, 2] x, int64[n, 2] mask) => (float[n, 2] y) { y = Mul(x, w) }""",
        w=np.ones(2, np.float32),
    )
    loss = Loss(lambda y, mask: y * pad.ops.CastLike(mask, y), ["y", "mask"])
    training = trainer(model, loss, SGD(1))
    assert training.step({"x": [[4, 6]], "mask": [[1, 0]]}) == 2
    assert training.weights["w"].tolist() == [-1, 1]

"""Each rewrite of a provider's target against the op that it replaces, on the CPU and on WebGPU."""

import numpy as np
import pytest

import popart_autodiff_py as pad
from tests.devices import judging
from tests.devices.runtimes import RUNTIMES, on_webgpu
from tests.support.models import checked, f32, op_types, parse, run

EDGES = f32([[-89, -2.5, -1e-6, 0], [np.nan, 1, 1, 89], [3, 3, -np.inf, 0.5]])
TIES = f32(np.random.default_rng(0).integers(0, 3, (2, 2, 5, 4)))
GROUPS = np.tile(TIES, (1, 4, 1, 1))
WEIGHTS = {"w": f32(np.arange(48).reshape(8, 1, 2, 3)), "b": f32([1, 2, 3, 4])}
BOTH = "p = Cast <to=9> (x) q = Cast <to=9> (m) r = And(p, q)"
POOL = "MaxPool <kernel_shape=[3,2], strides=[2,1], dilations=[1,2], pads=[1,0,1,1]{}> (x)"


def ints(name, *values):
    return f"{name} = Constant <value_ints = {list(values)}> ()\n"


BOUNDS = ints("s", 4, 1) + ints("e", 0, 4) + ints("a", -2, 3) + ints("k", -3, 2)
#: The target, the op that must be gone, the input and the body.
REWRITES = [
    ("webgpu", "LogSoftmax", TIES * 200, "y = LogSoftmax <axis = 1> (x)"),
    ("webgpu", "Max", EDGES, "n = Neg(x) s = Sqrt(x) y = Max(x, n, s)"),
    ("webgpu", "Min", EDGES, "s = Sqrt(x) y = Min(s, x)"),
    ("webgpu", "Mean", EDGES, "s = Abs(x) y = Mean(x, s, x)"),
    ("webgpu", "Sign", np.nan_to_num(EDGES), "y = Sign(x)"),
    ("webgpu", "Or", TIES, "a = Sin(x) b = Cos(x) p = Less(a, b) q = Less(x, b) r = Or(q, p) y = Cast <to=1> (r)"),
    ("webgpu", "ConstantOfShape", TIES, "s = Shape(x) y = ConstantOfShape <value = float[1] {2}> (s)"),
    ("webgpu", None, TIES, f"m, i = {POOL.format('')} y = Cast <to=1> (i)"),
    ("webgpu", None, TIES, f"m, i = {POOL.format(', storage_order=1')} y = Cast <to=1> (i)"),
    ("webgpu", None, TIES, f"{ints('a', 0, 1, 2)} v = ReduceSum <keepdims=0> (x, a) y = MatMul(x, v)"),
    ("webgpu", None, TIES, f"{ints('a', 0, 1, 2)} v = ReduceSum <keepdims=0> (x, a) y = Sub(v, x)"),
    ("webgpu", None, TIES, f"{BOUNDS} y = Slice(x, s, e, a, k)"),
    ("webgpu", None, TIES[0], f"{ints('p', 0, -1, 1, 0, 2, -1)} y = Pad <mode=\"reflect\"> (x, p)"),
    ("webgpu", "Softmax", TIES, f"{ints('z', 0)} none = ConstantOfShape(z) y = Softmax(none)"),
    ("webgpu", "ReduceLogSumExp", TIES * 200, f"{ints('a', 1, 3)} y = ReduceLogSumExp <keepdims=0> (x, a)"),
    ("webgpu", "LayerNormalization", TIES[0, :1, :4], "s = Sqrt(x) y = LayerNormalization <axis=-2> (x, s, x)"),
    ("webgpu", None, GROUPS, "y = ConvTranspose <group=4, strides=[2,2]> (x, w, b)"),
    ("webgpu", None, TIES * 0 + 1000, "h = Cast <to=10> (x) m = ReduceMean(h) y = Cast <to=1> (m)"),
    ("webgpu", "And", TIES, f"{ints('a', 0, 2)} m = ReduceMax(x, a) {BOTH} y = Cast <to=1> (r)"),
    ("cuda", "Tan", EDGES, "y = Tan(x)"),
    ("cuda", "Sinh", EDGES.clip(-88, 88), "y = Sinh(x)"),
    ("cuda", "Cosh", EDGES.clip(-88, 88), "y = Cosh(x)"),
    ("cuda", "Pad", TIES[0, 0], f"{ints('p', 1, 0, 2, 3)} i = Cast <to=7> (x) j = Pad(i, p) y = Cast <to=1> (j)"),
]  # fmt: skip


def model_of(x, body):
    sizes = ", ".join(f"size{axis}" for axis in range(x.ndim))
    model = parse(
        f"g (float[{sizes}] x) => (float y) {{ {body} }}", **(WEIGHTS if "w, b" in body else {})
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(("target", "gone", "x", "body"), REWRITES, ids=lambda x: str(x)[:12])
def test_a_rewrite_keeps_the_values(target, gone, x, body):
    model = model_of(x, body)
    spelled = pad.vjp(model, "y", "x", allow_unused=True, target=target)
    expected = run(model, {"x": x})["y"]
    found = run(spelled, {"x": x, "y_grad": np.ones_like(expected)})["y"]
    np.testing.assert_allclose(found, expected, 1e-6)
    assert gone not in op_types(spelled)
    assert op_types(spelled) != op_types(pad.vjp(model, "y", "x", allow_unused=True))


@on_webgpu
@pytest.mark.parametrize(("x", "body"), [row[2:] for row in REWRITES if row[0] == "webgpu"])
def test_a_session_on_webgpu_gives_the_cpus_values(x, body):
    model = model_of(x, body)
    found = pad.Session(model, providers=["webgpu"]).run({"x": x})["y"]
    np.testing.assert_allclose(found, run(model, {"x": x})["y"], 1e-5, 1e-5)


@pytest.mark.parametrize("provider", ["cpu", pytest.param("webgpu", marks=on_webgpu)])
def test_a_wrapping_pad_crops_first(provider):
    text = 'g (float[4] x) => (float[5] y) { y = Pad <mode = "wrap"> (x, pads) }'
    spelled = pad.vjp(parse(text, 19, pads=np.array([-1, 2])), target="webgpu")
    feeds = {"x": f32([1, 2, 3, 4]), "y_grad": f32([1, 2, 4, 8, 16])}
    found = pad.Session(spelled, providers=[provider]).run(feeds)
    assert found["y"].tolist() == [2, 3, 4, 2, 3]
    assert found["x_grad"].tolist() == [0, 9, 18, 4]


@on_webgpu
def test_layer_normalization_keeps_a_small_variance_under_a_large_mean():
    x = f32(np.random.default_rng(0).normal(300, 1, (3, 64)))
    model = model_of(x, "one = Div(x, x) y = LayerNormalization <axis=0> (x, one)")
    found, wide = pad.Session(model, providers=["webgpu"]).run({"x": x})["y"], np.float64(x)
    np.testing.assert_allclose(found, (wide - wide.mean()) / np.sqrt(wide.var() + 1e-5), 0, 1e-4)


def test_max_pools_gradient_needs_no_indices_and_breaks_ties_as_its_definition_does():
    model = model_of(TIES, f"y = {POOL.format('')}")
    seed = f32(np.random.default_rng(1).normal(size=run(model, {"x": TIES})["y"].shape))
    spelled, feeds = checked(pad.vjp(model, target="webgpu")), {"x": TIES, "y_grad": seed}
    np.testing.assert_allclose(
        run(spelled, feeds)["x_grad"], run(pad.vjp(model), feeds)["x_grad"], 1e-6
    )
    assert [len(n.output) for n in spelled.structure.graph.node if n.op_type == "MaxPool"] == [1]


def test_where_on_booleans():
    """The CPU's provider has no kernel for it either, so NumPy is the reference."""
    model = parse(
        """g (float[8] x, bool[8] c, bool[8] a, bool[8] b) => (float[8] y) {
            m = Where(c, a, b) f = Cast <to=1> (m) y = Mul(x, f) }"""
    )
    c, a, b = (np.arange(8) & bit > 0 for bit in (1, 2, 4))
    feeds = {"x": f32([1] * 8), "y_grad": f32([1] * 8), "c": c, "a": a, "b": b}
    spelled = pad.vjp(model, target="cuda")
    assert "Where" not in op_types(spelled)
    np.testing.assert_array_equal(run(spelled, feeds)["x_grad"], np.where(c, a, b))


@pytest.mark.parametrize("name", ["grad", "jvp", "hvp", "jacobian", "hessian", "vmap"])
def test_every_transform_takes_a_target(name):
    model = parse(
        "g (float[3] x) => (float y) { s = LogSoftmax(x) y = ReduceSum <keepdims=0> (s) }"
    )
    assert "LogSoftmax" not in op_types(getattr(pad, name)(model, target="webgpu"))
    with pytest.raises(pad.AutodiffError, match="no target 'webgl'"):
        getattr(pad, name)(model, target="webgl")


@on_webgpu
@pytest.mark.parametrize(
    "op_type",
    "Attention Einsum FusedConv MultiHeadAttention STFT SimplifiedLayerNormalization".split(),
)
def test_a_layer_that_no_gradient_passes_is_right_on_webgpu(op_type):
    names = [k for k in judging.cases_of("table") if k.startswith(f"{op_type}-")]
    found = {judging.judge_frozen("table", k, RUNTIMES["webgpu"]).outcome for k in names}
    assert judging.RIGHT in found and judging.WRONG not in found

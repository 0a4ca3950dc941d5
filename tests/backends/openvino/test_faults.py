"""What OpenVINO would get wrong is respelled, or refused by name."""

import numpy as np
import pytest

from popart_autodiff_py.errors import SessionError
from tests.backends.openvino.test_backend import session
from tests.conformance.judging import REFUSED, RIGHT
from tests.devices import judging
from tests.devices.runtimes import RUNTIMES
from tests.support.models import assert_close, f32, parse, run
from tests.training.samples import wave

pytestmark = pytest.mark.thorough

RESPELLED = (
    "ArrayFeatureExtractor AveragePool Binarizer Compress Conv ConvTranspose CumProd DFT Det Gather "
    "GatherND LRN LpPool MaxPool Pad ReduceSum Resize STFT ScatterND SpaceToDepth ThresholdedRelu"
)


@pytest.mark.parametrize("op_type", RESPELLED.split())
def test_the_rows_of_a_respelled_op_are_right(op_type):
    names = [
        k
        for k in judging.cases_of("table")
        if k.startswith(f"{op_type}-") and k.endswith("-static")
    ]
    verdicts = [judging.judge("table", name, RUNTIMES["openvino"]) for name in names]
    assert verdicts
    others = [each.outcome for each in verdicts if each.outcome not in (RIGHT, judging.NOT_RUN)]
    assert others == [REFUSED] * (op_type in ("DFT", "Resize")), (
        verdicts
    )  # Sizes found at run time.


MISREAD = (
    "Attention DynamicQuantizeLinear FusedGemm FusedMatMul GroupQueryAttention MultiHeadAttention "
    "RoiAlign RotaryEmbedding SkipSimplifiedLayerNormalization"
)


@pytest.mark.parametrize("op_type", MISREAD.split())
def test_a_layer_that_no_gradient_passes_is_right(op_type):
    suite, start = ("table", f"{op_type}-")
    if op_type == "DynamicQuantizeLinear":
        suite, start = "conformance", "test_dynamicquantizelinear"
    names = [k for k in judging.cases_of(suite) if k.startswith(start) and "-symbolic" not in k]
    names = [k for k in names if "softmax_precision=11" not in k]  # Float64 is refused.
    verdicts = [judging.judge_frozen(suite, name, RUNTIMES["openvino"]) for name in names]
    assert {each.outcome for each in verdicts} - {judging.NOT_RUN} == {RIGHT}, verdicts


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_a_quantiser_saturates(dtype):
    text = """g (float[4] x) => (float[4] y) {
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale, zero)
    }"""
    model, ends = parse(text, 21, scale=f32(0.5), zero=np.array(3, dtype)), np.iinfo(dtype)
    found = session(model).run({"x": f32([-1e5, -0.9, 7.4, 1e5])})["y"]
    assert found.tolist() == [(ends.min - 3) / 2, -1, 7.5, (ends.max - 3) / 2]


def test_a_pad_crops_into_its_own_padding():
    model = parse("g (float[3] x, int64[2] pads) => (float[n] y) { y = Pad(x, pads) }")
    assert session(model).run({"x": [1, 2, 3], "pads": [-4, 2]})["y"].tolist() == [0]


def test_an_empty_range_is_no_scalar():
    model = parse(
        """g (int64[2] new) => (int64[n] y) {
            old = Range(zero, zero, one)
            y = Concat <axis = 0> (old, new)
        }""",
        zero=np.array(0),
        one=np.array(1),
    )
    assert session(model).run({"new": [4, 5]})["y"].tolist() == [4, 5]


def test_integers_divide_exactly():
    model = parse(
        """g (int32[n] a, int32[n] b) => (int32[n] q, int32[n] r, int32[n] s) {
            q = Div(a, b)
            r = Mod(a, b)
            s = Mod <fmod = 1> (a, b)
        }"""
    )
    rng = np.random.default_rng(0)
    a, b = (rng.integers(1 - 2**31, 2**31, 50_000) >> rng.integers(0, 31, 50_000) for _ in "ab")
    a[:2], b[:2] = 2**31 - 1, (1, 2**31 - 1)
    feeds = {"a": a.astype(np.int32), "b": np.where(b, b, 1).astype(np.int32)}
    np.testing.assert_equal(session(model).run(feeds), run(model, feeds))


def test_a_threshold_turns_nan_into_zero():
    model = parse("g (float[3] x) => (float[3] y) { y = ThresholdedRelu(x) }")
    assert session(model).run({"x": f32([np.nan, -np.inf, 2])})["y"].tolist() == [0, 0, 2]


def test_infinities_are_reduced_and_float64_scales_are_folded():
    model = parse(
        """g (float[4,2] x) => (float[4,1] high, float[4,1] low, bool[4,2] above) {
            wide = Constant <value = double {0.25}> ()
            root = Sqrt(wide)
            half = Cast <to = 1> (root)
            axes = Constant <value_ints = [1]> ()
            high = ReduceMax(x, axes)
            low = ReduceMin(x, axes)
            zero = Sub(x, x)
            above = GreaterOrEqual(zero, half)
        }"""
    )
    feeds = {"x": f32([[-np.inf] * 2, [np.inf] * 2, [np.finfo("f").min, -np.inf], [1, 2]])}
    np.testing.assert_equal(session(model).run(feeds), run(model, feeds))


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMean", "ReduceProd"])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_a_reduction_is_scaled_along_the_right_axis(op_type, keepdims):
    model = parse(
        f"""g (float[3,2,2] x) => (float[3,2{",1" * keepdims}] y) {{
            total = {op_type} <keepdims = {keepdims}> (x, axes)
            t = Tanh(total)
            y = Mul(t, scale)
        }}""",
        axes=np.array([2]),
        scale=f32([2, -3]).reshape([2, 1][: 1 + keepdims]),
    )
    feeds = {"x": wave(3, 2, 2)}
    np.testing.assert_allclose(session(model).run(feeds)["y"], run(model, feeds)["y"], atol=1e-6)


LOOKUP = "g (float[3] x, int64[2] i) => (float[2] y) { y = Gather(x, i) }"


@pytest.mark.parametrize(
    ("text", "feeds", "message"),
    [
        (LOOKUP, {"x": [1, 2, 3], "i": [0, 3]}, "'i' is out of range"),
        (LOOKUP, {"x": [1, 2, 3], "i": [0, 2**32]}, "'i' has values beyond int32"),
        (
            "g (float[1] x, int64[1] n) => (float[k] y) { y = Tile(x, n) }",
            {"x": [1], "n": [2]},
            "repeats",
        ),
        ("g (float[2] x) => (float[n] y) { y = Unique <sorted = 0> (x) }", {"x": [2, 1]}, "sorts"),
        (
            """g (float[1,1,1] x, float[1,4,1] w) => (float[1,1,1,1] y) {
                y = LSTM <hidden_size = 1, input_forget = 1> (x, w, w)
            }""",
            {"x": [[[1]]], "w": np.ones((1, 4, 1))},
            "LSTM .* ignores peepholes and input_forget",
        ),
        ("g (double[1] x) => (double[1] y) { y = Sin(x) }", {"x": [1]}, "float64 as float32"),
        ("g (uint8[1] x) => (uint8[1] y) { y = Add(x, x) }", {"x": [200]}, "saturates"),
        ("g (float[9,9] x) => (float y) { y = Det(x) }", {"x": np.eye(9)}, "Det .* lacks it"),
        ("g (string[1] x) => (string[1] y) { y = Identity(x) }", {"x": ["a"]}, "OpenVINO lacks"),
        (
            "g (float[1] x) => (float[1] y) { y = com.microsoft.Inverse(x) }",
            {"x": [1]},
            "OpenVINO has no com.microsoft.Inverse; use ONNX Runtime",
        ),
    ],
)
def test_what_it_cannot_do_is_said(text, feeds, message):
    model = parse(text)
    model.opset_import.add(domain="com.microsoft", version=1)
    with pytest.raises(SessionError, match=message):
        session(model).run(feeds)


@pytest.mark.parametrize(
    "image, kernel, attrs",
    [
        ([2, 1, 9, 3], [4, 1, 3, 3], "strides = [1, 2]"),
        ([3, 4, 1, 1], [4, 4, 3, 1], "pads = [1, 1, 1, 1], strides = [2, 2], dilations = [1, 2]"),
    ],
)
def test_a_convolution_with_a_lone_or_an_empty_window(image, kernel, attrs):
    text = f"g (float{image} x) => (float[n, c, h, w] y) {{ y = Conv <{attrs}> (x, k, bias) }}"
    model, feeds = parse(text, k=wave(*kernel), bias=wave(4, phase=1)), {"x": wave(*image, phase=2)}
    np.testing.assert_allclose(session(model).run(feeds)["y"], run(model, feeds)["y"], atol=1e-5)


@pytest.mark.parametrize(
    "inputs, body, rank",
    [
        ({"x": [3, 3], "s": [3, 1]}, "y = LayerNormalization(x, s)", 2),
        ({"x": [2, 3], "s": [3], "b": []}, "y = LayerNormalization(x, s, b)", 2),
        ({"x": [2, 7]}, "a, b, y = Split <axis = -1, num_outputs = 3> (x)", 2),
        ({"x": [3, 1], "s": [0]}, "n = Cast <to = 7> (s)  y = Expand(x, n)", 2),
        ({"x": [0, 4, 4, 4]}, "y = Det(x)", 2),
        ({"x": [0, 2, 3]}, "y = Flatten <axis = -1> (x)", 2),
        ({"x": [0, 4, 2, 4]}, "y = MaxPool <kernel_shape = [2, 1]> (x)", 4),
    ],
)
def test_unusual_shapes(inputs, body, rank):
    declared = ", ".join(f"float{shape or ''} {name}" for name, shape in inputs.items())
    model = parse(f"g ({declared}) => (float[{', '.join('?' * rank)}] y) {{ {body} }}")
    rng = np.random.default_rng(0)
    feeds = {name: f32(rng.normal(size=shape)) for name, shape in inputs.items()}
    assert_close(session(model).run(feeds)["y"], run(model, feeds)["y"], 1e-5)


def test_a_packed_embedding_that_is_tied_to_a_head():
    text = """g (int64[3] ids) => (float[3, 8] y) {
        table = Reshape(w, rows)
        h = com.microsoft.GatherBlockQuantized <bits = 4, block_size = 32> (table, ids, scales)
        y = com.microsoft.MatMulNBits <K = 64, N = 8, bits = 4, block_size = 32> (h, w, scales) }"""
    rng = np.random.default_rng(0)
    w, scales = rng.integers(0, 256, (8, 2, 16), np.uint8), rng.random((8, 2), np.float32)
    model = parse(text, 21, ["com.microsoft"], w=w, scales=scales, rows=np.array([8, 32]))
    codes = np.stack([w & 15, w >> 4], -1).reshape(8, 2, 32)
    table, ids = ((codes - 8.0) * scales[..., None]).reshape(8, 64), np.array([7, 0, 2])
    assert_close(session(model).run({"ids": ids})["y"], table[ids] @ table.T, 1e-5)

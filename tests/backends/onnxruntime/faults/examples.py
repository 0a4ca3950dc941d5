"""For each row of the table, models that have its fault, with their right values from NumPy."""

from typing import NamedTuple

import numpy as np
import onnx

from tests.support.models import f32, parse

_RANDOM = np.random.default_rng(0)
M, V, IMAGE = (_RANDOM.normal(size=s).astype("f") for s in [(3, 3), 3, (2, 2, 2, 2)])
NO_AXES = np.zeros(0, np.int64)


class Example(NamedTuple):
    model: onnx.ModelProto
    feeds: dict
    expected: np.ndarray


def example(body, feeds, expected, opset=18, **weights):
    """The body computes `y`. No size is declared for it, so that a wrong one is not refused."""
    names = {"float32": "float", "float64": "double", "int64": "int64"}
    inputs = ", ".join(f"{names[v.dtype.name]}{list(v.shape)} {k}" for k, v in feeds.items())
    output = f"{names[expected.dtype.name]}[{', '.join('?' * expected.ndim)}] y"
    text = f"g ({inputs}) => ({output}) {{ {body} }}"
    return Example(parse(text, opset, **weights), feeds, expected)


def between_transposes(body, function, opset=18, **weights):
    """The body computes `r` from `a`, and `function` does the same."""
    text = f"a = Transpose<perm = [0, 2, 3, 1]>(x)  {body}  y = Transpose<perm = [0, 3, 1, 2]>(r)"
    expected = function(IMAGE.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    return example(text, {"x": IMAGE}, expected.astype("f"), opset, **weights)


def _thirds(a):
    """The last axis, from its two ends to three points."""
    return np.stack([a[..., 0], a.mean(-1), a[..., 1]], -1)


def _with_runtime_axes(op_type, x, expected, axes, keepdims=1):
    body = f"y = {op_type}<noop_with_empty_axes = 1, keepdims = {keepdims}>(x, axes)"
    made = example(body, {"x": x, "axes": np.array(axes, np.int64)}, expected)
    made.model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "n"
    return made


def _with_named_zeros(made):
    model = onnx.ModelProto.FromString(made.model.SerializeToString())
    for each in model.graph.input:
        for dim in each.type.tensor_type.shape.dim:
            if not dim.dim_value:
                dim.dim_param = "n"
    return made._replace(model=model)


_EMPTY_SUM = example("y = ReduceSum(x, axes)", {"x": M[:, :0]}, np.zeros((3, 1), "f"), axes=[-1])
_EMPTY_PRODUCTS = [
    example(
        "y = Gemm<transA = 1, beta = 2.0>(a, b, c)",
        {"a": M[:0], "b": M[:0], "c": V},
        np.tile(2 * V, (3, 1)),
    ),
    example("g = Gemm(a, b)  m = MatMul(a, b)  y = Add(g, m)", {"a": M[:, :0], "b": M[:0]}, M * 0),
]
_BLOCKS = np.abs(IMAGE[:, :1]) + 1
_ROWS = 1_000_000

EXAMPLES = {
    "dropout_removed": [
        # Whatever is drawn, each element becomes 0 or 2.
        example(
            "a = Abs(x)  d = Dropout(a, half, on)  e = Sub(d, a)  y = Abs(e)",
            {"x": M},
            np.abs(M),
            half=f32(0.5),
            on=True,
        )
    ],
    "batch_norm_overwrites_inputs": [
        example(
            """z, p, q = BatchNormalization<training_mode = 1, epsilon = 0.0>(x, s, b, m, v)
            y = Neg(z)""",
            {"x": M},
            (M.mean(0) - M) / M.std(0),
            **{name: f32([value] * 3) for name, value in zip("sbmv", (1, 0, 0, 1))},
        )
    ],
    "scatter_nd_race": [
        example(
            'y = ScatterND<reduction = "add">(x, i, u)',
            {"x": f32([[0]]), "i": np.zeros((_ROWS, 1), np.int64), "u": np.ones((_ROWS, 1), "f")},
            f32([[_ROWS]]),
        )
    ],
    "empty_einsum": [
        example(
            'y = Einsum<equation = "ij,jk->ik">(a, b)',
            {"a": M[:, :0], "b": M[:0]},
            M[:, :0] @ M[:0],
        )
    ],
    "reduce_over_no_axes": [
        example("y = ReduceL1<noop_with_empty_axes = 1>(x, a)", {"x": M}, np.abs(M), a=NO_AXES),
        _with_runtime_axes("ReduceSumSquare", M, M * M, [], keepdims=0),
        _with_runtime_axes("ReduceSum", M[:0], M[:0], []),
    ],
    "expand_to_zero": [
        example("a = Neg(x)  e = Expand(a, s)  y = Sin(e)", {"x": M[:, :1]}, M[:, :0], s=[3, 0])
    ],
    "empty_operand": [
        example("a = Neg(x)  e = Mul(a, c)  y = Sin(e)", {"x": V[:1]}, V[:0], c=V[:0])
    ],
    "constant_optional": [
        example("o = Optional(c)  e = OptionalGetElement(o)  y = Add(e, x)", {"x": V}, V + V, c=V)
    ],
    "float64_cos": [example("y = Cos(x)", {"x": V.astype("d")}, np.cos(V.astype("d")))],
    "identity_transpose": [
        example("t = Transpose<perm = [0, 1]>(x)  y = Gemm(t, w)", {"x": M, "w": M}, M @ M)
    ],
    "transposed_matrix_by_vector": [
        example("t = Transpose<perm = [1, 0]>(x)  y = MatMul(t, v)", {"x": M, "v": V}, M.T @ V)
    ],
    "float64_fused_matmul": [
        example(
            "t = Transpose<perm = [1, 0]>(x)  y = MatMul(t, x)",
            {"x": M.astype("d")},
            (M.T @ M).astype("d"),
        )
    ],
    "transpose_pushed_through": [
        between_transposes(
            "n = Neg(a)  r = Pad(n, pads, , axes)",
            lambda a: np.pad(-a, [(0, 0), (0, 0), (0, 0), (1, 0)]),
            pads=[1, 0, 0, 0, 0, 0, 0, 0],
            axes=[3, 1, 0, 2],
        ),
        between_transposes(
            "r = Resize<axes = [3]>(a, , scales)", lambda a: a.repeat(2, 3), scales=f32([2])
        ),
        between_transposes(
            """r = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(
                a, , , sizes)""",
            lambda a: _thirds(_thirds(a).swapaxes(2, 3)).swapaxes(2, 3),
            sizes=[2, 2, 3, 3],
        ),
        between_transposes(
            "q = Cast<to = 3>(a)  r = DequantizeLinear<axis = 1, block_size = 2>(q, scales)",
            lambda a: np.trunc(a) * _BLOCKS,
            21,
            scales=_BLOCKS,
        ),
    ],
    "transpose_requantised": [
        example(
            "q = Cast<to = 3>(x)  r = DequantizeLinear(q, scales)  y = Transpose<perm = [1, 0]>(r)",
            {"x": M * 9},
            (np.trunc(M * 9) * np.abs(V)).T,
            scales=np.abs(V),
        )
    ],
    "broadcast_einsum": [
        example(
            """n = Neg(a)  s = Abs(n)  e = Einsum<equation = "ij,ij->ij">(s, b)  y = Neg(e)""",
            {"a": M[:1], "b": M},
            -np.abs(M[:1]) * M,
        )
    ],
    "wide_output_padding": [
        example(
            f"y = ConvTranspose<dilations = [2], output_padding = [1], pads = {pads}>(x, w, b)",
            {"x": V[None, None]},
            f32([[np.convolve(V, [2, 0, 3, 0])[pads[0] : 6 - pads[1]] + 5]]),
            w=f32([[[2, 3]]]),
            b=f32([5]),
        )
        for pads in ([0, 0], [1, 2])
    ],
    "empty_product": _EMPTY_PRODUCTS,
    "empty_product_at_run_time": list(map(_with_named_zeros, _EMPTY_PRODUCTS)),
    "negative_axis_of_empty": [
        _EMPTY_SUM,
        _with_named_zeros(_EMPTY_SUM),
        example(
            "y = ReduceSum(x, axes)", {"x": M[:, :0], "axes": np.array([-1])}, np.zeros((3, 1), "f")
        ),
    ],
    "reversed_nothing": [
        example(
            "y = ReverseSequence<time_axis = 1, batch_axis = 0>(x, n)",
            {"x": M * 3, **feeds},
            np.stack([M[0], M[1, ::-1], M[2]]) * 3,
            **weights,
        )
        for lengths in [{"n": np.array([0, 3, 1])}]
        for feeds, weights in ((lengths, {}), ({}, lengths))
    ],
    "signed_pair_propagated": [
        example(
            f"q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  r = {step}  y = Neg(r)",
            {"x": M},
            -moved(np.round(M * 8) / 8),
            21,
            s=f32(0.125),
            z=np.int8(3),
            flat=[-1],
        )
        for step, moved in (("Transpose(d)", np.transpose), ("Reshape(d, flat)", np.ravel))
    ],
    "unnamed_slices": [
        example(
            """a = Gather(x, i)  b = Gather(x, j)  c = Gather(z, i)  d = Gather(z, j)
            y = Sum(a, b, c, d)""",
            {"x": M[:2], "z": M[1:]},
            M[:2].sum(0) + M[1:].sum(0),
            i=0,
            j=1,
        )
    ],
}

#: Models that a rewrite changes though no release gets them wrong.
BYSTANDERS = [
    _with_runtime_axes("ReduceSum", IMAGE, IMAGE.sum((0, 3), keepdims=True), [0, -1]),
    _with_runtime_axes("ReduceMax", IMAGE, IMAGE.max((1, 2)), [-2, 1], keepdims=0),
]

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import popart_autodiff_py as pad
from popart_autodiff_py.cli import main
from popart_autodiff_py.passes import default_passes
from popart_autodiff_py.storage.sizes import format_bytes, parse_budget
from tests.support.models import assert_close, checked, f32, op_types, parse, run

ROWS, WIDTH = 64, 8
ACTIVATION = ROWS * WIDTH * 4
LAYER = "m{i} = MatMul(h{p}, w{i})  t{i} = Tanh(m{i})  h{i} = Add(h{p}, t{i})"


def stack(layer=LAYER, depth=12, rows=ROWS, after="", domains=(), first="Identity(x)"):
    rng = np.random.default_rng(0)
    layers = "\n".join(layer.format(i=i, p=i - 1) for i in range(1, depth + 1))
    return parse(
        f"""g (float[{rows},{WIDTH}] x) => (float loss) {{
        h0 = {first}
        {layers}
        s = Sin(h{depth})  loss = ReduceSum<keepdims=0>(s) }} {after}""",
        domains=domains,
        **{f"w{i}": f32(rng.normal(size=(WIDTH, WIDTH)) / 4) for i in range(1, depth + 1)},
    )


def feeds_of(model, seed=1):
    rng = np.random.default_rng(seed)
    proto = model.to_proto()
    return {
        each.name: f32(
            rng.normal(size=[d.dim_value or ROWS for d in each.type.tensor_type.shape.dim])
        )
        for each in proto.graph.input
    }


def least_budget(transform, model, **arguments):
    with pytest.raises(pad.AutodiffError, match="the least that is possible") as error:
        transform(model, memory_budget=0, **arguments)
    return int(re.search(r"\((\d+) bytes\)", str(error.value)).group(1))


def recomputed(model):
    return [node for node in model.to_proto().graph.node if node.doc_string == "recomputed"]


def assert_same_bits(fitted, plain, feeds=None):
    feeds = feeds or feeds_of(plain)
    found, expected = run(checked(fitted), feeds, False), run(plain, feeds, False)
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert found[name].tobytes() == array.tobytes(), name


def peak_in_file_order(model):
    """Liveness on the exported file, with ONNX's own shapes: it shares no code with the planner."""
    graph = onnx.shape_inference.infer_shapes(model.to_proto(), data_prop=True).graph
    sizes = {
        each.name: np.prod([d.dim_value for d in each.type.tensor_type.shape.dim], dtype=int)
        * onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type).itemsize
        for each in graph.value_info
    }
    owner, spans = {}, {}
    for position, node in enumerate(graph.node):
        for name in node.input:
            spans.get(owner.get(name, name), [0, 0])[1] = position
        if node.op_type in ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
            owner[node.output[0]] = owner.get(node.input[0], node.input[0])
        elif node.op_type != "Constant":
            spans.update({name: [position, position] for name in node.output if name})
    outputs = {owner.get(each.name, each.name) for each in graph.output}
    live = np.zeros(len(graph.node), int)
    for name in spans.keys() - outputs:
        live[spans[name][0] : spans[name][1] + 1] += sizes[name]
    return live.max()


def ancestors(graph, node):
    producers = {name: each for each in graph.node for name in each.output}
    found, open = {}, list(node.input)
    while open:
        name = open.pop()
        if name in producers and name not in found:
            found[name] = producers[name]
            open += producers[name].input
    return found


def as_optimised_by_onnx_runtime(model, folder):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(
        model.to_proto().SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return onnx.load(folder / "optimised.onnx")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, None),
        (np.int64(7), 7),
        (2e9, 2_000_000_000),
        ("1024", 1024),
        ("512MB", 512_000_000),
        (" 1.5 GiB", 3 << 29),
        ("4.35mb", 4_350_000),
        ("2k", 2000),
    ],
)
def test_a_budget_is_bytes_or_a_size(given, expected):
    assert parse_budget(given) == expected


@pytest.mark.parametrize("given", ["", "lots", "-1MB", "5 MBs", -1, True, float("nan"), [1]])
def test_any_other_budget_is_refused(given):
    with pytest.raises(pad.AutodiffError, match="such as '512MB'"):
        pad.grad(stack(), memory_budget=given)


@pytest.mark.parametrize("size", [0, 999, 1001, 999_999, 607_848_496, 10**15 + 1])
def test_a_size_that_is_rounded_up_reads_back_as_enough(size):
    assert size <= parse_budget(format_bytes(size, round_up=True)) <= size * 1.01


def test_a_tighter_budget_costs_more_arithmetic_and_changes_no_bit():
    model, work = stack(), []
    plain = pad.grad(model)
    least, most = least_budget(pad.grad, model), peak_in_file_order(plain)
    assert least < 0.5 * most
    for budget in np.linspace(least, 1.1 * most, 5):
        fitted = pad.grad(model, memory_budget=budget)
        assert peak_in_file_order(fitted) <= budget
        assert_same_bits(fitted, plain)
        work.append(pad.explain(model, memory_budget=budget).arithmetic["recomputed"])
    assert work == sorted(work, reverse=True)
    assert work[0] > work[2] > work[-1] == 0


def test_the_least_budget_is_exact():
    least = least_budget(pad.grad, stack())
    pad.grad(stack(), memory_budget=least)
    with pytest.raises(pad.AutodiffError, match=f"{least} bytes"):
        pad.grad(stack(), memory_budget=least - 1)


def test_cheap_ops_are_recomputed_before_products():
    layer = "m{i} = MatMul(h{p}, w{i})  a{i} = Sin(m{i})  b{i} = Sin(a{i})  h{i} = Sin(b{i})"
    fitted = pad.grad(stack(layer), memory_budget=24 * ACTIVATION)
    assert {node.op_type for node in recomputed(fitted)} == {"Sin"}


def test_a_view_is_not_counted_again():
    layer = """m{i} = MatMul(h{p}, w{i})  t{i} = Tanh(m{i})  f{i} = Flatten<axis=0>(t{i})
        s{i} = Shape(t{i})  h{i} = Reshape(f{i}, s{i})"""
    assert not recomputed(pad.grad(stack(layer), memory_budget=16 * ACTIVATION))
    assert_same_bits(pad.grad(stack(layer), memory_budget=9 * ACTIVATION), pad.grad(stack(layer)))


@pytest.mark.parametrize("seed", range(12))
def test_any_graph_fits_its_least_budget_with_the_same_bits(seed):
    rng = np.random.default_rng(seed)
    forms = [
        "v{i} = Tanh({a})",
        "v{i} = Mul({a}, {b})",
        "v{i} = Add({a}, {b})",
        "v{i} = MatMul({a}, w1)",
        "v{i} = Softmax({a})",
        "v{i} = Identity({a})",
        "v{i} = LayerNormalization({a}, scale)",
        "c{i} = Less({a}, {b})  v{i} = Where(c{i}, {a}, {b})",
        "l{i}, r{i} = Split<axis=1, num_outputs=2>({a})  v{i} = Concat<axis=1>(r{i}, l{i})",
        "u{i} = Transpose(w1)  v{i} = MatMul({a}, u{i})",
    ]
    lines = ["v0 = MatMul(h0, w1)  scale = ReduceMean<keepdims=0>(w1, axis)"]
    for i in range(1, 40):
        other = f"v{max(0, i - int(rng.geometric(0.3)))}"
        lines.append(str(rng.choice(forms)).format(i=i, a=f"v{i - 1}", b=other))
    model = stack("axis = Constant<value_ints=[0]>()\n" + "\n".join(lines) + " h1 = Tanh(v39)", 1)
    least = least_budget(pad.grad, model)
    fitted = pad.grad(model, memory_budget=least)
    assert recomputed(fitted)
    assert peak_in_file_order(fitted) <= least
    assert_same_bits(fitted, pad.grad(model))


@pytest.mark.parametrize(
    "arguments",
    [
        {"memory_budget": 13 * ACTIVATION},
        {"stitch": "RecomputeMinimal"},
        {"stitch": "RecomputeAllNonInputs"},
    ],
)
def test_recomputation_survives_onnx_runtime_and_our_own_simplify(arguments, tmp_path):
    fitted = pad.grad(stack(), **arguments)
    assert_same_bits(fitted, pad.grad(stack()))
    count = op_types(fitted).count("Tanh")
    assert count > 12
    originals = {f"t{i}" for i in range(1, 13)}
    for model in (fitted, pad.expand_gradient_ops(fitted)):
        graph = as_optimised_by_onnx_runtime(model, tmp_path).graph
        again = [n for n in graph.node if n.op_type == "Tanh" and n.output[0] not in originals]
        assert op_types(onnx.helper.make_model(graph)).count("Tanh") == count
        assert len(again) == count - 12
        assert all("loss" in ancestors(graph, node) for node in again)


def test_a_segment_waits_for_the_gradients_of_the_segments_after_it():
    graph = pad.grad(stack(), memory_budget=13 * ACTIVATION).to_proto().graph
    first_layer = next(node for node in graph.node if node.output[0] == "t1_recomputed")
    assert {f"w{i}_grad" for i in range(7, 13)} <= set(ancestors(graph, first_layer))


@pytest.mark.parametrize("special", [np.nan, np.inf, -0.0, 1e-42])
def test_a_gate_passes_values_on_whatever_it_waits_for(special):
    layer = "h{i} = Sin(h{p})"
    fitted, plain = (
        pad.vjp(stack(layer), of="s", wrt="x", memory_budget=budget)
        for budget in (9 * ACTIVATION, None)
    )
    feeds = feeds_of(plain)
    feeds["x"][0, 0] = feeds["s_grad"][0, 0] = special
    assert recomputed(fitted)
    found, expected = (run(model, feeds)["x_grad"].ravel() for model in (fitted, plain))
    np.testing.assert_array_equal(found, expected)
    assert np.isfinite(found[1:]).all()


def test_recomputing_strategies_take_symbolic_shapes_and_empty_batches():
    model = stack(rows="n")
    fitted, plain = pad.grad(model, stitch="RecomputeMinimal"), pad.grad(model)
    assert_same_bits(fitted, plain)
    model = stack("h{i} = Sin(h{p})", rows="n")
    found = run(pad.grad(model, wrt="x", stitch="RecomputeMinimal"), {"x": np.zeros((0, 8), "f")})
    assert found["x_grad"].shape == (0, 8)


def test_what_is_random_is_never_drawn_again():
    layer = """m{i} = MatMul(h{p}, w{i})  r{i} = RandomUniformLike<seed={i}.0>(m{i})
        a{i} = Sin(m{i})  b{i} = Sin(a{i})  h{i} = Mul(b{i}, r{i})"""
    model = stack(layer)
    fitted = pad.grad(model, memory_budget=least_budget(pad.grad, model))
    assert recomputed(fitted)
    assert op_types(fitted).count("RandomUniformLike") == 12
    assert_same_bits(fitted, pad.grad(model))


def test_functions_are_cut_inside():
    body = "\n".join(f"a{i + 1} = Sin(a{i})" for i in range(16))
    function = (
        f'<domain: "my", opset_import: ["" : 18]> F (a0, w) => (y) {{ {body} y = MatMul(a16, w) }}'
    )
    model = stack("h{i} = my.F(h{p}, w{i})", 2, after=function, domains=["my"])
    fitted = pad.grad(model, wrt=["x", "w*"], memory_budget=12 * ACTIVATION)
    assert peak_in_file_order(fitted) <= 12 * ACTIVATION
    assert_same_bits(fitted, pad.grad(model, wrt=["x", "w*"]))


def test_a_branch_is_recomputed_whole():
    layer = """m{i} = MatMul(h{p}, w{i})  z{i} = ReduceSum<keepdims=0>(m{i})  n{i} = Neg(z{i})
        c{i} = Less(z{i}, n{i})
        h{i} = If(c{i}) <then_branch = a{i} () => (float[64,8] a{i}) {{ a{i} = Sin(m{i}) }},
                         else_branch = b{i} () => (float[64,8] b{i}) {{ b{i} = Tanh(m{i}) }}>"""
    model = stack(layer)
    fitted = pad.grad(model, memory_budget=least_budget(pad.grad, model))
    assert "If" in {node.op_type for node in recomputed(fitted)}
    assert_same_bits(fitted, pad.grad(model))


@pytest.mark.parametrize("transform", [pad.vjp, pad.jvp, pad.hvp, pad.jacobian])
def test_every_transform_takes_a_budget(transform):
    model = stack(depth=6)
    least = least_budget(transform, model)
    assert_same_bits(transform(model, memory_budget=least), transform(model))


@pytest.mark.parametrize("wrt", ["x", "h2"])
def test_the_result_can_be_differentiated_again(wrt):
    model, results = stack(), []
    for budget in (least_budget(pad.grad, model, wrt=wrt), None):
        first = pad.grad(model, wrt=wrt, memory_budget=budget)
        second = pad.vjp(first, of=f"{wrt}_grad", wrt=wrt)
        results.append(run(second, feeds_of(second))[second.gradients[wrt]])
    assert_close(*results, tolerance=1e-5)


def test_symbolic_shapes_ask_for_sizes():
    with pytest.raises(pad.AutodiffError, match=r"'x' .*shapes= \(--shape n=8\)"):
        pad.grad(stack(rows="n"), memory_budget="1MB")
    assert recomputed(pad.grad(stack(rows="n"), memory_budget="30kB", shapes={"n": ROWS}))


def test_a_size_that_depends_on_the_data_is_warned_of():
    model = parse(
        """g (float[4] x, bool[4] keep) => (float loss) {
        kept = Compress(x, keep)  s = Sin(kept)  loss = ReduceSum<keepdims=0>(s) }"""
    )
    with pytest.warns(pad.AutodiffWarning, match="such as 'kept'"):
        pad.grad(model, memory_budget="1MB")


def test_a_budget_is_never_ignored():
    passes = default_passes()
    passes.remove("fit_memory")
    with pytest.raises(pad.AutodiffError, match="needs the pass 'fit_memory'"):
        pad.grad(stack(), memory_budget="1MB", passes=passes)


def test_the_command_takes_a_budget_and_writes_nothing_if_it_is_impossible(tmp_path):
    source, target = tmp_path / "model.onnx", tmp_path / "out.onnx"
    onnx.save(stack(), source)
    line = ["grad", str(source), "-o", str(target), "--memory-budget"]
    refused = CliRunner().invoke(main, [*line, "1kB"], catch_exceptions=False)
    assert refused.exit_code == 1
    assert not target.exists()
    least = re.search(r"possible is (.*?) \(", refused.output).group(1)
    assert CliRunner().invoke(main, [*line, least], catch_exceptions=False).exit_code == 0
    assert recomputed(pad.Model(target))


MANY_ROWS = 2**17  # An activation takes 4 MiB.


def test_a_large_budget_leaves_the_runtime_room():
    fitted = pad.grad(stack(depth=24, rows=MANY_ROWS), memory_budget="106MB")
    assert 60e6 < peak_in_file_order(fitted) <= 76e6


def test_the_least_budget_is_met_with_no_room():
    model = stack(depth=24, rows=MANY_ROWS)
    least = least_budget(pad.grad, model)
    assert least > 32e6
    assert peak_in_file_order(pad.grad(model, memory_budget=least)) <= least

import pytest

import popart_autodiff_py as pad
from popart_autodiff_py.passes import Pass, default_passes
from tests.support.models import f32, op_types, parse, run

MODEL = parse("g (float x) => (float y) { dead = Cos(x)  h = Sin(x)  y = Mul(h, x) }")


def test_each_pass_is_timed_in_order():
    passes = default_passes()
    pad.grad(MODEL, passes=passes)
    assert list(passes.timings) == passes.names
    assert all(seconds > 0 for seconds in passes.timings.values())


def test_a_pass_can_be_added():
    def stop_at_sines(program):
        for op in program.graph.ops():
            op.outputs[0].stops_gradient = op.op_type == "Sin"

    passes = default_passes()
    passes.insert_before("grow_gradients", Pass("stop", stop_at_sines, requires=("typed",)))
    assert run(pad.grad(MODEL, passes=passes), {"x": f32(2)})["x_grad"] == pytest.approx(0.9092974)


def test_a_pass_can_be_replaced_removed_or_moved():
    assert op_types(pad.grad(MODEL)).count("Cos") == 1
    replaced, moved = default_passes(), default_passes()
    replaced.replace("simplify", Pass("nothing", lambda program: None))
    assert op_types(pad.grad(MODEL, passes=replaced)).count("Cos") == 2
    moved.insert_after("infer_shapes", moved.remove("simplify"))
    assert "Identity" in op_types(pad.grad(MODEL, passes=moved))


def test_an_order_that_breaks_a_contract_is_refused_before_any_pass_runs():
    passes = default_passes()
    passes.insert_after("infer_shapes", passes.remove("raise_opset"))
    with pytest.raises(
        pad.AutodiffError, match="'infer_shapes' requires 'opset_18'; run 'raise_op"
    ):
        pad.grad(MODEL, passes=passes)
    assert not passes.timings


def test_a_pass_that_breaks_a_fact_needs_it_restored():
    passes = default_passes()
    passes.insert_before("grow_gradients", Pass("edit", lambda program: None, breaks=("typed",)))
    with pytest.raises(pad.AutodiffError, match="'grow_gradients' requires 'typed'"):
        pad.grad(MODEL, passes=passes)


def test_a_failure_names_its_pass():
    passes = default_passes()
    passes.insert_after("simplify", Pass("mine", lambda program: {}["key"]))
    with pytest.raises(pad.AutodiffError, match=r"^\[mine\] .*KeyError") as raised:
        pad.grad(MODEL, passes=passes)
    assert isinstance(raised.value.__cause__, KeyError)
    with pytest.raises(pad.AutodiffError, match=r"^\[grow_gradients\]"):
        pad.grad(MODEL, wrt="z")


def test_dumps(tmp_path):
    passes = default_passes()
    passes.dump_after, passes.dump_dir = ["infer_shapes", "simplify"], tmp_path / "dumps"
    pad.grad(MODEL, passes=passes)
    assert "dead: float32[] = Cos(x)" in passes.dumps["infer_shapes"]
    assert "# for h" in passes.dumps["simplify"]
    assert [path.read_text() for path in sorted(passes.dump_dir.iterdir())] == [
        *passes.dumps.values()
    ]


def test_unknown_and_repeated_names():
    passes = default_passes()
    with pytest.raises(pad.AutodiffError, match="Did you mean 'simplify'"):
        passes.remove("simplfy")
    passes.passes.append(passes.passes[-1])
    with pytest.raises(pad.AutodiffError, match="two passes are named"):
        pad.grad(MODEL, passes=passes)

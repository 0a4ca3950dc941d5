import pytest

from popart_autodiff_py import _core
from popart_autodiff_py.core import BudgetStitcher, Dependence, GraphError, MemoryModel, Phase

from .graphs import build, formula, helper_for, labels, names, op

SIZE = 1000


def joined(text, pinned="", dear=""):
    """A forward graph with its backward pass, and a model in which all tensors are of one size."""
    graph = build(text)
    helper, bwd = helper_for(graph)
    info = helper.populate_bwd_graph()
    reads = [graph.tensor(each.fwd_id) for each in info.expected_inputs[1:]]
    graph.outputs += _core.inline_graph(bwd, graph, [graph.add_input("g"), *reads])
    model = MemoryModel(graph)
    for tensor in graph.tensors():
        model.set_tensor(tensor, SIZE, Dependence.Data, tensor.name in pinned.split())
    for each in graph.ops():
        model.set_op(each, 1000 if each.label in dear.split() else 1)
    return graph, model


def chain(length, op_types=("Sin",)):
    lines = (f"t{i + 1} = {op_types[i % len(op_types)]} t{i}" for i in range(length))
    return f"t0 -> t{length};" + ";".join(lines)


def copies(graph):
    return [each.label[: -len("_recomputed")] for each in graph.ops() if each.recomputed]


def least(model):
    return BudgetStitcher(model).stitch(0)[0]


def test_the_profile_counts_a_buffer_once_and_neither_inputs_nor_outputs():
    _, model = joined("x -> y; a = Sin x; v = View a; y = Sin v")
    steps, buffers = model.profile()
    assert [phase for _, phase, _, _ in steps] == [Phase.Forward] * 3 + [Phase.Backward] * 3
    assert [live / SIZE for *_, live in steps] == [1, 1, 1, 2, 1, 1]
    assert [(first, last) for _, _, first, last in buffers] == [(0, 3), (3, 5)]


def test_what_follows_a_backward_op_is_backward():
    graph, model = joined("x -> y; y = Sin x")
    graph.emit("Update", graph.outputs, [None])
    assert [step[1] for step in model.profile()[0]] == [Phase.Forward] + [Phase.Backward] * 2


def test_a_budget_that_is_enough_or_impossible_changes_nothing():
    graph, model = joined(chain(20))
    before = graph.ops()
    assert BudgetStitcher(model).stitch(100 * SIZE)[1] == 0
    assert BudgetStitcher(model).stitch(SIZE)[0] > SIZE
    assert graph.ops() == before


@pytest.mark.parametrize("length", [50, 200, 3000])
def test_a_chain_fits_in_about_twice_the_root_of_its_length(length):
    graph, model = joined(chain(length))
    budget = least(model)
    assert budget <= (2 * length**0.5 + 3) * SIZE
    peak, extra = BudgetStitcher(model).stitch(budget)
    assert max(step[3] for step in model.profile()[0]) <= peak <= budget
    assert extra == len(copies(graph)) < length


def test_it_recomputes_no_more_than_it_must_and_the_same_values():
    graph, model = joined(chain(30))
    before = formula(graph.outputs[1])
    BudgetStitcher(model).stitch(25.5 * SIZE)
    assert 5 <= len(copies(graph)) <= 6
    assert formula(graph.outputs[1]) == before


def test_the_cut_keeps_one_tensor_that_nothing_saved_in_place_of_two():
    layer = "m{i} = Copy t{p}; a{i} = Exp m{i}; b{i} = Exp m{i}; t{i} = Add a{i} b{i}"
    layers = ";".join(layer.format(i=i, p=i - 1) for i in range(1, 21))
    graph, model = joined(f"t0 -> t20; {layers}", dear=" ".join(f"m{i}" for i in range(21)))
    _, extra = BudgetStitcher(model).stitch(28 * SIZE)
    assert 0 < extra < 1000
    assert op(graph, "a1_recomputed").inputs == [graph.tensor("m1")]


@pytest.mark.parametrize(
    ("middle", "pinned"), [("Random", ""), ("Sin", " ".join(f"t{i}" for i in range(2, 30, 3)))]
)
def test_what_is_random_or_pinned_is_kept(middle, pinned):
    graph, model = joined(chain(30, ("Sin", middle, "Sin")), pinned)
    BudgetStitcher(model).stitch(least(model))
    assert copies(graph)
    assert not {f"t{i}" for i in range(2, 30, 3)} & set(copies(graph))


def test_an_op_whose_input_is_overwritten_is_not_repeated():
    graph, model = joined(chain(30))
    graph.add_op("Overwrite", ["t0"], ["new"])
    BudgetStitcher(model).stitch(least(model))
    assert "t2" in copies(graph)
    assert "t1" not in copies(graph)


def test_each_run_of_recomputed_ops_has_one_gate_which_waits_for_the_gradient():
    graph, model = joined(chain(30))
    BudgetStitcher(model).stitch(least(model))
    gates = model.gates(backward=False)
    starts = [
        each
        for each in graph.schedule()
        if each.recomputed and not each.inputs[0].name.endswith("_recomputed")
    ]
    assert labels(each for each, _, _ in gates) == labels(starts) != ""
    for each, tensor, after in gates:
        assert names([tensor]) == names(each.inputs)
        assert any(waited.producer.origin for waited in after)


def test_costs_must_be_sane():
    graph, model = joined(chain(2))
    for use in (
        lambda: model.set_tensor(graph.inputs[0], -1, Dependence.Data),
        lambda: model.set_op(graph.ops()[0], float("nan")),
        lambda: BudgetStitcher(model).stitch(-1),
    ):
        with pytest.raises(GraphError):
            use()

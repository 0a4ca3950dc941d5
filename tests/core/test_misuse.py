"""No sequence of calls crashes the core. Run it under the sanitizers too: see PAD_SANITIZE."""

import contextlib
import gc
import os
import random

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from popart_autodiff_py import _core, core
from popart_autodiff_py.core import Graph, GraphError, Ir, Op, Tensor

from .graphs import Growers, build, fwd, grad, helper_for, op, tensors, traits

CLASSES = [
    each
    for each in vars(_core).values()
    if isinstance(each, type) and each is not GraphError and not hasattr(each, "__members__")
]
INDICES = [0, 0, 0, 1, 1, 2, 3, -1, 2**31, 2**63, 2**64 - 1, 2**64]
OP_TYPES = ["Exp", "Sin", "Mul", "Add", "Floor", "Random", "View", "Overwrite", "Pick", "Call"]
TEXT = """x w -> y z; h = Mul x w; v = View h; a b = Call v w; r = Random; s = Sin a;
    t = Exp s; y = Mul t r; z = Add b h"""


class CallbackError(Exception):
    pass


def members(cls):
    """Each method and property as a function of the object alone."""
    for name, member in vars(cls).items():
        if isinstance(member, property):
            yield member.fget
        elif isinstance(member, staticmethod):
            continue
        elif not name.startswith("_") or name in ("__repr__", "__str__"):
            yield getattr(cls, name)


@pytest.mark.parametrize("cls", CLASSES)
def test_none_or_an_object_that_was_never_initialised_is_refused(cls):
    for member in members(cls):
        for this in (None, cls.__new__(cls)):
            with pytest.raises(TypeError):
                member(this)


def test_an_object_that_was_never_initialised_is_refused_as_an_argument():
    graph = build("x -> x")
    with pytest.raises(TypeError, match="never initialised"):
        graph.outputs = [Tensor.__new__(Tensor)]
    with pytest.raises(TypeError, match="never initialised"):
        core.AliasModel(Graph.__new__(Graph))


def test_a_callback_may_return_the_last_handle_to_another_ir():
    graph = build("x -> y; y = Sin x")
    bwd = graph.ir.create_graph("bwd")
    helper = core.BackwardsGraphCreatorHelper(
        graph, bwd, lambda *_: build("stranger -> stranger").inputs, Growers(bwd).sum
    )
    with pytest.raises(GraphError, match="'stranger' belongs to another Ir"):
        helper.populate_bwd_graph()


class World:
    """Two `Ir`s, each handle that they ever gave out, and calls with arguments from among them."""

    def __init__(self):
        self.rng, self.depth, self.pools = random.Random(0), 0, {}
        for _ in range(2):
            graph = build(TEXT, Ir(self.meddling(traits, self.any_traits)))
            body = build("p q -> u q; u = Mul p q", graph.ir, "body")
            op(graph, "a").callees = [core.Callee(body, direct=True)]
            helper, bwd = helper_for(graph)
            info = helper.populate_bwd_graph(None, None, {"body": core.BwdGraphInfo()})
            self.keep([graph, body, bwd, helper, info, core.Activity(graph, *self.ends(graph))])
            self.keep([core.AliasModel(bwd), core.MemoryModel(graph)])

    def keep(self, result):
        for each in result if isinstance(result, (list, tuple)) else [result]:
            if isinstance(each, (list, tuple)):
                self.keep(each)
            elif type(each) in CLASSES:
                pool = self.pools.setdefault(type(each), [])
                pool += [] if any(each is known for known in pool) else [each]
                if isinstance(each, Graph):
                    self.keep([each.ops(), each.tensors()])

    def a(self, cls):
        """Mostly one of the graph in hand, so that many calls get past the checks."""
        pool = self.pools.get(cls)
        if not pool or self.rng.random() < 0.02:
            return self.rng.choice([None, cls.__new__(cls)])
        if cls in (Op, Tensor) and self.rng.random() < 0.85:
            pool = (self.graph.ops() if cls is Op else self.graph.tensors()) or pool
        return self.rng.choice(pool)

    def some(self, make, *arguments):
        return [make(*arguments) for _ in range(self.rng.randrange(4))]

    def index(self):
        return self.rng.choice(INDICES)

    def flag(self):
        return self.rng.random() < 0.5

    def name(self):
        return self.rng.choice([*"xwyzhvabrstpqu", "", "y_grad", "fwd", "bwd", "body", "new"])

    def member(self, enum):
        return self.rng.choice([*enum.__members__.values(), enum(7)])

    def ends(self, graph):
        return graph.inputs, graph.outputs

    def info(self):
        if self.flag():
            return self.a(core.BwdGraphInfo)
        ends = (self.some(lambda: self.rng.choice([fwd, grad])(self.name())) for _ in range(2))
        return core.BwdGraphInfo(self.name(), *ends)

    def infos(self):
        return {"body": self.info(), **({self.name(): self.info()} if self.flag() else {})}

    def any_traits(self):
        return core.OpTraits(follows_callees=True, view_of=self.index(), modifies=self.index())

    def callee(self):
        feedback = self.some(lambda: (self.index(), self.index())) if self.flag() else []
        return core.Callee(self.a(Graph), "", self.index(), self.index(), self.flag(), feedback)

    def losses(self):
        return [(self.a(Op), self.a(Op), {self.index(): self.index()})] * (self.rng.random() < 0.3)

    def meddling(self, behave, wrong):
        """A callback that now and then makes other calls, raises, or gives a wrong answer."""

        def callback(*arguments):
            luck = self.rng.random() if self.depth else 1
            if luck < 0.3 and self.depth < 3:
                self.step()
            elif luck < 0.34:
                raise CallbackError
            return wrong() if 0.34 < luck < 0.4 else behave(*arguments)

        return callback

    def growers(self, bwd):
        growers = Growers(bwd)
        return (
            self.meddling(growers.op, lambda: self.some(self.a, Tensor)),
            self.meddling(growers.sum, lambda: self.a(Tensor)),
        )

    def step(self):
        graphs = self.pools[Graph]
        self.graph = self.rng.choice(graphs if self.flag() else graphs[:1])
        self.depth += 1
        try:
            with contextlib.suppress(GraphError, TypeError, CallbackError, AttributeError):
                self.keep(self.rng.choice(self.edits() + self.analyses())())
        finally:
            self.depth -= 1

    def edits(self):
        a, some, index, name, graph = self.a, self.some, self.index, self.name, self.graph
        return [
            lambda: graph.ir.create_graph(name()),
            lambda: graph.ir.stamp(name(), b""),
            lambda: graph.add_tensor(name()),
            lambda: graph.add_input(graph.unique_name(name())),
            lambda: graph.add_output(a(Tensor)),
            lambda: graph.add_op(self.rng.choice(OP_TYPES), some(name), some(name), name()),
            lambda: graph.emit(self.rng.choice(OP_TYPES), some(a, Tensor), some(lambda: None)),
            lambda: setattr(graph, self.rng.choice(["inputs", "outputs"]), some(a, Tensor)),
            lambda: setattr(a(Op), self.rng.choice(["inputs", "outputs"]), some(a, Tensor)),
            lambda: setattr(a(Op), "callees", some(self.callee)),
            lambda: setattr(a(Op), "num_captures", index()),
            lambda: setattr(a(Op), "recomputed", True),
            lambda: setattr(a(Tensor), "differentiable", self.flag()),
            lambda: setattr(a(Tensor), "to_loss", self.member(core.PathMark)),
            lambda: a(Op).set_output(index(), graph.add_tensor(graph.unique_name("output"))),
            lambda: graph.rename(a(Tensor), name()),
            lambda: graph.erase_op(a(Op)),
            lambda: graph.erase_tensor(a(Tensor)),
            lambda: graph.replace_uses(a(Tensor), a(Tensor)),
            lambda: graph.transfer_producer(a(Tensor), a(Tensor)),
            lambda: a(Graph).capture(a(Tensor)),
            lambda: _core.requeue(a(Op)),
            lambda: _core.clone_graph(graph, name()),
            lambda: _core.inline_graph(graph, a(Graph), [a(Tensor) for _ in graph.inputs]),
            lambda: _core.remove_dead(graph, self.flag()),
            lambda: _core.merge_repeated(graph),
            lambda: _core.skip_backward_copies(graph, self.rng.choice(OP_TYPES)),
            lambda: _core.spread_types(graph, self.meddling(lambda op: True, self.flag)),
            lambda: _core.add_tensors_like(graph, some(a, Tensor), name()),
            lambda: _core.add_outputs(graph, "View", some(a, Tensor), some(a, Tensor)),
            lambda: _core.inline_backward(graph, self.info(), a(Graph), {name(): a(Tensor)}),
            lambda: core.BackwardsGraphCreatorHelper.do_prune(graph, some(index)),
        ]

    def analyses(self):
        a, some, index, name, graph = self.a, self.some, self.index, self.name, self.graph
        cls = self.rng.choice(list(self.pools))
        edges, outputs, call = (
            core.TensorGradRegistry,
            core.OpGradRegistry,
            core.CalledGraphGradOpHelper,
        )
        to_grad_op = self.meddling(abs, index)
        return [
            *[lambda: self.rng.choice(list(members(cls)))(a(cls))] * 6,
            lambda: (graph.ops(index()), graph.captured_from(a(Tensor))),
            lambda: a(Op).subgraph_in_to_op_in(index(), index()),
            lambda: a(Op).op_out_to_subgraph_out(index(), index()),
            lambda: (_core.reachable_graphs(graph), _core.is_deterministic(a(Op))),
            lambda: _core.write_nodes(graph, index(), {a(Tensor): name()}, {a(Op): ("", b"")}),
            lambda: core.graph_from_loss_to_loss_updater.propagate(graph),
            lambda: core.Activity(graph, some(a, Tensor), some(a, Tensor)),
            lambda: a(core.Activity).wanted_inputs(a(Op)),
            lambda: a(core.Activity).callee_use(a(Op), index()),
            lambda: (core.AliasModel(graph), edges(graph), outputs(graph), call(a(Op))),
            lambda: a(core.AliasModel).aliases_of(a(Tensor)),
            lambda: a(core.AliasModel).readers_before(a(Op)),
            lambda: a(edges).initialize(some(a, Tensor)),
            lambda: a(edges).insert(a(Tensor), a(Tensor)),
            lambda: a(edges).decrement_number_expected_edges(a(Tensor)),
            lambda: a(outputs).insert(a(Op), index(), a(Tensor)),
            lambda: a(outputs).fail_output(a(Op), index()),
            lambda: a(call).set_called_subgraph_grad_info(self.infos()),
            lambda: a(call).get_called_graph_grad_in_info(index(), to_grad_op),
            lambda: a(call).get_called_graph_grad_out_to_non_grad_in(index(), to_grad_op),
            lambda: a(core.BackwardsGraphCreatorHelper).bwd_id_to_fwd_id(name()),
            lambda: a(core.BackwardsGraphCreatorHelper).fwd_id_to_bwd_grad_id(name()),
            lambda: self.stitch(graph, self.info()),
            lambda: a(core.MemoryModel).gates(self.flag()),
            *[self.grow, self.differentiate, self.fit] * 3,
        ]

    def grow(self):
        graph = self.graph
        bwd = build("g h -> ; l = dLoss", graph.ir, graph.ir.unique_graph_id("bwd"))
        self.keep(bwd)
        return core.GradGrower(*self.growers(bwd)).grow_grads(
            core.Activity(graph, *self.ends(graph)) if self.flag() else self.a(core.Activity),
            core.AliasModel(bwd),
            list(zip(graph.outputs, tensors(bwd, "g h"))),
            self.losses(),
            self.infos(),
        )

    def differentiate(self):
        graph = self.graph
        bwd = graph.ir.create_graph(graph.ir.unique_graph_id("bwd"))
        growers = self.growers(bwd)
        helper = core.BackwardsGraphCreatorHelper(graph, bwd, *growers, _replay=self.flag())
        self.keep([bwd, helper])
        ends = (self.some(self.name) if self.rng.random() < 0.2 else None for _ in range(2))
        self.keep(self.stitch(graph, helper.populate_bwd_graph(*ends, self.infos(), self.losses())))
        arguments = [graph.find(tensor.name) or self.a(Tensor) for tensor in bwd.inputs]
        graph.outputs += _core.inline_graph(bwd, graph, arguments)

    def stitch(self, graph, info):
        add_output = self.meddling(graph.add_output, self.index)
        stitcher = core.Stitcher(self.member(core.StitchStrategy), add_output)
        return stitcher.stitch(graph, info, self.some(self.index) if self.flag() else None)

    def fit(self):
        model = core.MemoryModel(self.graph)
        for tensor in self.graph.tensors():
            dependence = core.Dependence.Data if self.flag() else self.member(core.Dependence)
            model.set_tensor(tensor, self.rng.choice([0, 1, 999, 999, 2**50]), dependence)
        for each in self.graph.ops():
            model.set_op(each, self.rng.choice([0, 1, 1e30]))
        stitcher = core.BudgetStitcher(model)
        stitcher.stitch(stitcher.stitch(0)[0])
        return model, stitcher, model.gates(True)


class AnyCalls(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World()

    @rule(seed=st.integers(0, 2**32))
    def make_calls(self, seed):
        self.world.rng.seed(seed)
        for _ in range(5):
            self.world.step()

    @rule(cls=st.sampled_from([Op, Tensor, core.Activity, core.AliasModel, core.MemoryModel]))
    def drop_handles(self, cls):
        self.world.pools.pop(cls, None)
        gc.collect(0)

    @invariant()
    def links_run_both_ways(self):
        for graph in self.world.pools[Graph][:4]:
            for tensor in graph.tensors():
                assert graph.find(tensor.name) is tensor
                assert tensor.producer is None or tensor in tensor.producer.outputs
                for consumer in tensor.consumers:
                    assert consumer.inputs.count(tensor) == tensor.consumers.count(consumer)
            for each in graph.ops():
                assert all(t is None or t.producer is each for t in each.outputs)
                assert all(t is None or each in t.consumers for t in each.inputs)

    @invariant()
    def a_schedule_has_producers_first(self):
        for graph in self.world.pools[Graph][:4]:
            assert set(_core.op_kinds(graph)) == {(op.domain, op.op_type) for op in graph.ops()}
            with contextlib.suppress(GraphError):  # A cycle.
                done = {None}
                for each in graph.schedule():
                    assert all(t is None or t.producer in done for t in each.inputs)
                    done.add(each)
                assert done == {None, *graph.ops()}


TestAnyCalls = AnyCalls.TestCase
TestAnyCalls.settings = settings(
    max_examples=int(os.environ.get("PAD_MISUSE_EXAMPLES", "40")),
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

from onnx import TensorProto, helper

import popart_autodiff_py as pad
from tests.support.models import f32, op_types, parse, run


def test_repeated_backward_work_is_done_once():
    model = parse("g (float x) => (float y) { a = Sin(x)  b = Sin(x)  y = Mul(a, b) }")
    assert op_types(pad.grad(model)).count("Cos") == 1


def test_equal_forward_tensors_keep_their_own_gradients():
    model = parse("g (float x) => (float y) { a = Neg(x)  b = Neg(x)  c = Exp(b)  y = Mul(a, c) }")
    again = pad.grad(pad.grad(model), of="y", wrt=["a", "b"])
    found = run(again, {"x": f32(0)})
    assert (found["a_grad"], found["b_grad"]) == (1, 0)


def test_no_activation_is_read_only_for_its_shape():
    model = parse("""g (float[n,m] x) => (float y) {
        a = Neg(x)  b = Flatten<axis=0>(a)  y = ReduceSum<keepdims=0>(b) }""")
    graph = pad.grad(model).to_proto().graph
    assert "a" not in {node.input[0] for node in graph.node if node.op_type == "Shape"}


def test_backward_ops_record_their_origin_and_take_its_placement():
    model = parse("g (float[2] x) => (float[2] y) { h = Sin(x)  y = Exp(h) }")
    for ipu, node in enumerate(model.graph.node):
        node.name = f"layer{ipu}"
        node.attribute.append(helper.make_attribute("__ipu_number", ipu))
    nodes = pad.vjp(model).to_proto().graph.node
    assert {(node.doc_string, node.attribute[0].i) for node in nodes[2:]} == {
        ("gradient of layer0", 0),
        ("gradient of layer1", 1),
    }


def test_a_long_chain_needs_no_recursion():
    count = 20_000
    nodes = [helper.make_node("Neg", [f"t{k}"], [f"t{k + 1}"]) for k in reversed(range(count))]
    first, last = (
        helper.make_tensor_value_info(f"t{k}", TensorProto.FLOAT, []) for k in (0, count)
    )
    model = helper.make_model(
        helper.make_graph(nodes, "chain", [first], [last]),
        opset_imports=[helper.make_opsetid("", 18)],
    )
    assert op_types(pad.grad(model)).count("Neg") == 2 * count

"""Getting an inner value of a called graph out through the ops that call it."""

from typing import Dict, List, Optional, Tuple

from ...core import BwdGraphInfo, ExpectedConnectionType, Graph, Op, Tensor
from ...errors import UnsupportedError
from ...ir import arrays, attributes, control_flow, types
from ...ir.builder import Value, building, emit, ops
from ...ir.inference import Inference
from ...ir.types import TensorType


def is_iterated(op: Op) -> bool:
    return not op.domain and op.op_type in ("Loop", "Scan")


def carried_count(op: Op) -> int:
    return len(op.callees[0].feedback)


def varies_in_shape(op: Op, tensor: Tensor) -> bool:
    """Whether a tensor of a loop's body may have another shape in each iteration."""
    type = Value(tensor).type
    return type.shape is None or not type.without_content().roots <= control_flow.roots_in(
        op.inputs
    )


class CallSites:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        #: For a tensor of a loop's body, the output of the body that collects it in a sequence.
        self._sequences: Dict[Tensor, Tensor] = {}

    def add_output(self, tensor: Tensor) -> None:
        """Makes an inner tensor an output of its graph, and of every op that calls the graph."""
        graph = tensor.graph
        sites = graph.call_sites()
        if any(map(is_iterated, sites)):
            return  # `keep_iterations` follows, and knows how each has to be kept.
        graph.add_output(tensor)
        type = Value(tensor).type
        if sites and not sites[0].callees[0].direct:
            type = self._pad_other_branch(sites[0], tensor)
        for site in sites:
            self._add_op_output(
                site, tensor, types.seen_from_outside(type, control_flow.roots_in(site.inputs))
            )

    def retarget(self, call: Op, graph: Graph) -> None:
        """Makes a call go to a copy of its callee, which may have gained outputs since."""
        call.callees = [control_flow.retargeted(call.callees[0], graph)]
        known = control_flow.roots_in(call.inputs)
        for tensor in graph.outputs[len(call.outputs) :]:
            self._add_op_output(call, tensor, types.seen_from_outside(Value(tensor).type, known))

    def _pad_other_branch(self, site: Op, tensor: Tensor) -> TensorType:
        """The branch that is not taken gives an empty value, which nothing reads."""
        value = Value(tensor)
        other = next(each.graph for each in site.callees if each.graph is not tensor.graph)
        with building(other, self._inference):
            if "sequence" in value.type.containers:
                empty = ops.SequenceEmpty(dtype=value.dtype)
            else:
                empty = arrays.full([0] * len(value.type.shape or ()), 0, value.dtype)
            if value.type.containers[:1] == ("optional",):
                empty = ops.Optional(empty)
        other.add_output(empty.tensor)
        return TensorType(value.dtype, value.type.shape, containers=value.type.containers).map_dims(
            lambda _: None
        )

    def _add_op_output(self, site: Op, inner: Tensor, type: TensorType) -> Tensor:
        outer = site.graph.add_tensor(site.graph.unique_name(f"{site.label}_saved_{inner.name}"))
        outer.type = self._inference.complete(
            type.without_content() if type.differentiable else type
        )
        site.set_output(len(site.outputs), outer)
        return outer

    def keep_iterations(self, body: Graph, info: BwdGraphInfo) -> None:
        """Has each loop over `body` give what the backward graph reads of every iteration."""
        sites = [site for site in body.call_sites() if is_iterated(site)]
        if not sites:
            return
        site = sites[0]
        read = [
            body.tensor(each.fwd_id)
            for each in info.expected_inputs
            if each.type == ExpectedConnectionType.Fwd
        ]
        inputs = body.inputs
        carried = [inputs[index] for _, index in site.callees[0].feedback]
        if site.op_type == "Loop":
            given = {each.fwd_id for each in info.expected_outputs}
            # Where the gradient of one is zero, the zeros still need that iteration's shape.
            read += [
                tensor
                for tensor in carried
                if tensor.differentiable
                and tensor.name not in given
                and varies_in_shape(site, tensor)
                and not Value(tensor).type.containers
            ]
            self._stack(body, inputs[0])  # Its length is the number of iterations.
            outside = inputs[2 + len(carried) :]
        else:
            outside = inputs[len(carried) :]
        for tensor in dict.fromkeys(read):
            if tensor in outside:
                continue
            site = body.call_sites()[0]
            if Value(tensor).type.containers:
                raise UnsupportedError(
                    f"{site} cannot be reversed: its backward pass needs '{tensor.name}' of every "
                    f"iteration, and ONNX cannot keep a list of {Value(tensor).type}; carry a "
                    "tensor instead"
                )
            if site.op_type == "Loop" and varies_in_shape(site, tensor):
                self._collect(body, tensor)
            else:
                self._stack(body, tensor)

    def kept(self, op: Op, tensor: Tensor) -> Tuple[int, bool]:
        """The output of a loop that holds every iteration's `tensor`, and if it is a sequence."""
        slot = self._stack_slot(op, tensor)
        if slot is not None:
            return slot, False
        outputs = op.callees[0].graph.outputs
        return outputs.index(self._sequences[tensor]) - 1, True

    def _stack_slot(self, op: Op, tensor: Tensor) -> Optional[int]:
        callee = op.callees[0]
        outputs = callee.graph.outputs[callee.output_offset :]
        first = carried_count(op)
        return first + outputs[first:].index(tensor) if tensor in outputs[first:] else None

    def _stack(self, body: Graph, tensor: Tensor) -> None:
        sites = body.call_sites()
        if self._stack_slot(sites[0], tensor) is not None:
            return
        body.add_output(tensor)
        for site in sites:
            known = control_flow.roots_in(site.inputs)
            self._add_op_output(
                site, tensor, control_flow.stacked(Value(tensor).type, None, 0, known)
            )
            attrs = dict(attributes.decode(None, site.attributes))
            for name in {"scan_output_axes", "scan_output_directions"} & set(attrs):
                attrs[name] = (*attrs[name], 0)
            site.attributes = attributes.encode(self._inference.schema("", site.op_type), attrs)

    def _collect(self, body: Graph, tensor: Tensor) -> None:
        """Values of changing shape cannot be stacked, so the loop carries a sequence of them."""
        if tensor in self._sequences or self._stack_slot(body.call_sites()[0], tensor) is not None:
            return
        value, count = Value(tensor), carried_count(body.call_sites()[0])
        type = TensorType(value.dtype, value.type.shape, containers=("sequence",))
        type = type.map_dims(lambda dim: dim if isinstance(dim, int) else None)
        inputs, outputs = body.inputs, body.outputs
        so_far = body.add_input(body.unique_name(f"{tensor.name}_so_far"), type)
        with building(body, self._inference):
            self._sequences[tensor] = emit("SequenceInsert", (Value(so_far), value), [type])[
                0
            ].tensor
        body.inputs = [*inputs[: 2 + count], so_far, *inputs[2 + count :]]
        body.outputs = [*outputs[: 1 + count], self._sequences[tensor], *outputs[1 + count :]]
        for site in body.call_sites():
            self._carry_sequence(site, tensor, type)

    def _carry_sequence(self, site: Op, inner: Tensor, type: TensorType) -> None:
        graph, body, count = site.graph, site.callees[0].graph, carried_count(site)
        with building(graph, self._inference):
            empty = ops.SequenceEmpty(dtype=type.dtype).tensor
        collected = graph.add_tensor(graph.unique_name(f"{site.label}_saved_{inner.name}"))
        collected.type = type
        inputs: List[Optional[Tensor]] = site.inputs
        site.inputs = [*inputs[: 2 + count], empty, *inputs[2 + count :]]
        site.outputs = [*site.outputs[:count], collected, *site.outputs[count:]]
        site.callees = [control_flow.loop_callee(body, count + 1)]

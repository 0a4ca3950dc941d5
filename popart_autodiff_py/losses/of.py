"""The scalar that `of=` describes, where it names no tensor: losses and selections, summed."""

import fnmatch
import math
import warnings
from typing import Any, NamedTuple, Optional, Sequence, Union

from ..autodiff import selection
from ..core import Graph
from ..errors import AutodiffWarning, SelectionError, warn_caller
from ..ir import arrays, types
from ..ir.builder import Value
from ..ir.program import Program
from .parsing import KINDS, Loss, as_losses, weight_of
from .rows import Term, producer
from .selections import Selection
from .terms import Terms, objective

OUTPUT = "loss"

#: What `of=` takes.
Of = Union[selection.Names, Loss, Sequence[Union[str, Loss]]]

#: The op that each of these losses looks behind, to read the logits.
_LOOKS_BEHIND = {
    "cross_entropy": "Softmax",
    "causal_lm": "Softmax",
    "binary_cross_entropy": "Sigmoid",
}


class _Selected(NamedTuple):
    weight: float
    selection: Selection


def may_be_objective(graph: Graph, of: Sequence[Any]) -> bool:
    """Whether `of` holds anything but names and globs, as far as its spelling shows."""
    for each in of:
        if not isinstance(each, (str, Loss)):
            raise SelectionError(
                f"of takes a name or a list of names, a loss or a selection, not {each!r}"
            )
    return any(isinstance(each, Loss) or _is_expression(graph, each) for each in of)


def _is_expression(graph: Graph, text: str) -> bool:
    if graph.find(text) is not None:
        return False
    is_call = "(" in text or text in KINDS
    return is_call or weight_of(text)[1] != text.strip() or _bracket(text) is not None


def _bracket(text: str, graph: Optional[Graph] = None) -> Optional[int]:
    """Finds where an index opens. A tensor's own name may hold brackets too."""
    places = [
        k for k, letter in enumerate(text) if letter == "[" and k and text.rstrip()[-1] == "]"
    ]
    named = [k for k in places if graph and graph.find(text[:k].strip()) is not None]
    return named[-1] if named else places[0] if places else None


def _names_tensors(graph: Graph, text: Any) -> bool:
    """Whether it is a name or a glob. `y[01]` is a glob, but `y[:, 3]` never is."""
    if not isinstance(text, str) or not _is_expression(graph, text):
        return isinstance(text, str)
    bracket = _bracket(text, graph)
    if bracket is not None and set(text[bracket:]) & set(":,."):
        return False
    matches = [t.name for t in graph.tensors() if t.differentiable]
    matches = fnmatch.filter(matches, text)
    if matches and bracket is not None and graph.find(text[:bracket]) is not None:
        warnings.warn(
            f"of takes '{text}' for a glob, which matches '{matches[0]}'; for a part of "
            f"'{text[:bracket]}', write '{text[:-1]}, ...]'",
            AutodiffWarning,
            stacklevel=2,
        )
    return bool(matches)


def _parsed(graph: Graph, given: Union[str, Loss]) -> Union[Loss, _Selected]:
    if isinstance(given, Loss):
        return given
    weight, text = (1.0, given) if graph.find(given) is not None else weight_of(given)
    if graph.find(text) is not None:
        return Loss(None, text, weight=weight)
    bracket = _bracket(text, graph)
    if bracket is None:
        return as_losses(given)[0]
    return _Selected(weight, Selection.parse(text, bracket))


def attach_objective(program: Program, of: Sequence[Any], named: Sequence[str]) -> Optional[str]:
    """Adds the sum of the terms as an output, and gives its name; or None if `of` names tensors.

    `named` are the names and globs of tensors that the gradient must not go around.
    """
    graph = program.graph
    if all(_names_tensors(graph, each) for each in of):
        return None
    inputs, parts = set(graph.inputs), [_parsed(graph, each) for each in of]
    losses = [part for part in parts if isinstance(part, Loss) and part.function is not None]
    terms = [_own_term(graph, part) for part in parts if part not in losses]
    if losses:
        outputs, attached = graph.outputs, Terms(program, losses)
        for loss in losses:
            _refuse_bypassed(graph, loss, named)
        graph.outputs = [*outputs, *(term.total.tensor for term in terms), *graph.outputs]
        terms += attached.attach(is_masked=False)
        graph.outputs = outputs
        program.derivatives["labels"] = {  # `Session` holds the feeds to these.
            name: [each.highest if math.isfinite(each.highest) else None, each.ignored]
            for name, each in attached.rows.bounds.items()
            if each.what == "labels"
        }
    is_double = any(term.total.dtype == types.DOUBLE for term in terms)
    total = objective(terms, None, types.DOUBLE if is_double else types.FLOAT)
    name = graph.unique_name(OUTPUT)
    if name != OUTPUT and losses:
        message = f"the model has a tensor '{OUTPUT}' already, so the value of of= is '{name}'"
        warn_caller(message)
    program.add_output(name, total)
    program.derivatives["objective"] = {name: " + ".join(map(_described, of))}
    program.derivatives["targets"] = {t.name: name for t in graph.inputs if t not in inputs}
    return name


def _described(given: Union[str, Loss]) -> str:
    if isinstance(given, str):
        return given
    function = getattr(given.function, "__name__", given.function)
    return f"{function}({given.output})" if function else str(given.output)


def _one_tensor(graph: Graph, name: str) -> Value:
    found = selection.matching(graph, [name], "of", graph.outputs)
    if len(found) > 1:
        raise SelectionError(f"of names '{name}', which matches several tensors; name one")
    return Value(found[0])


def _own_term(graph: Graph, part: Union[Loss, _Selected]) -> Term:
    """Makes the term of a selection, or of a scalar that the model computes."""
    if isinstance(part, _Selected):
        name = part.selection.tensor
        return Term(name, part.weight, part.selection.total(_one_tensor(graph, name)), None)
    y = _one_tensor(graph, str(part.output))
    selection.require_scalar([y.tensor], "a term of of= with no index")
    return Term(y.tensor.name, part.weight, arrays.reshape(y, []), None)


def _refuse_bypassed(graph: Graph, loss: Loss, named: Sequence[str]) -> None:
    """Refuses to differentiate by probabilities, or stop at them, where the loss reads logits."""
    if loss.function not in _LOOKS_BEHIND:
        return
    y = _one_tensor(graph, str(loss.output))
    op = producer(y, _LOOKS_BEHIND[str(loss.function)])
    tensor: Any = y.tensor
    while op is not None and tensor is not op.x.tensor:
        if any(each == tensor.name or fnmatch.fnmatchcase(tensor.name, each) for each in named):
            raise SelectionError(
                f"{loss.function} reads the logits behind '{tensor.name}', so no gradient passes "
                f"through that; name '{op.x.tensor.name}' in its place"
            )
        tensor = tensor.producer.inputs[0]

"""How rules and decompositions are declared and found."""

from typing import Any, Callable, Dict, Iterable, NamedTuple, Tuple, TypeVar

from ..errors import RuleError
from ..ir.op_view import OpView, Replacement

#: An op's domain and type.
Key = Tuple[str, str]
Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    function: Callable[..., Any]
    broadcasts: bool = False
    no_gradient: Tuple[int, ...] = ()

    @property
    def is_built_in(self) -> bool:
        return (getattr(self.function, "__module__", None) or "").startswith(f"{__package__}.")


class Decomposition(NamedTuple):
    function: Callable[[OpView], Replacement]
    no_gradient: Tuple[int, ...] = ()


RULES: Dict[Key, Rule] = {}
DECOMPOSITIONS: Dict[Key, Decomposition] = {}
#: Ops whose outputs do not depend differentiably on any input.
NOT_DIFFERENTIABLE: Dict[Key, int] = {}


def rule(
    *op_types: str, domain: str = "", broadcasts: bool = False, no_gradient: Iterable[int] = ()
) -> Callable[[Function], Function]:
    """Registers `function(op, *output_gradients)` as the gradient of some types of op.

    It returns one gradient for each input: a value, None for zero, or a function of no arguments
    that is called only if that gradient is wanted. Inputs at the end that cannot have a gradient
    may be left out. Of several output gradients, those that are zero are None.

    With `broadcasts`, gradients have the output's shape and are summed down for the rule.
    `no_gradient` lists the float inputs that are settings, and not differentiable.
    """
    if not op_types or not all(isinstance(op_type, str) for op_type in op_types):
        raise RuleError('name the op that the rule is for: @rule("MyOp", domain="my.domain")')

    def register(function: Function) -> Function:
        new = Rule(function, broadcasts, tuple(no_gradient))
        for op_type in op_types:
            key = (domain, op_type)
            if not new.is_built_in and _is_built_in(key):
                raise RuleError(
                    f"{op_type} has a built-in gradient; replace it for one call, with "
                    f"rules={{'{spelled(key)}': function}}"
                )
            RULES[key] = new
        return function

    return register


def decomposition(
    *op_types: str, domain: str = "", no_gradient: Iterable[int] = ()
) -> Callable[[Function], Function]:
    """Registers `function(op)`, which computes the op's outputs from simpler ops.

    The op is replaced only where a gradient passes through it. Returning None leaves it to its
    rule, or else to its ONNX function body.
    """

    def register(function: Function) -> Function:
        new = Decomposition(function, tuple(no_gradient))
        DECOMPOSITIONS.update({(domain, op_type): new for op_type in op_types})
        return function

    return register


def not_differentiable(*op_types: str, domain: str = "", inputs: int = 1) -> None:
    """Declares that no path to a gradient leads through these ops, which have so many inputs."""
    NOT_DIFFERENTIABLE.update({(domain, op_type): inputs for op_type in op_types})


def _is_built_in(key: Key) -> bool:
    has_rule = key in RULES and RULES[key].is_built_in
    return has_rule or key in DECOMPOSITIONS or key in NOT_DIFFERENTIABLE


def inputs_without_gradient(key: Key) -> Tuple[int, ...]:
    declared = RULES.get(key) or DECOMPOSITIONS.get(key)
    return declared.no_gradient if declared else tuple(range(NOT_DIFFERENTIABLE.get(key, 0)))


def spelled(key: Key) -> str:
    return f"{key[0]}.{key[1]}" if key[0] else key[1]


def parsed(name: str) -> Key:
    """The key for "Relu" or "my.domain.MyOp"."""
    domain, _, op_type = name.rpartition(".")
    return "" if domain == "ai.onnx" else domain, op_type

"""The usual order of the passes."""

from typing import Any, Callable, Mapping, Optional, Union

import onnx

from .. import _core
from ..errors import RuleError, did_you_mean
from ..ir import traits
from ..model import Model, ModelSource
from ..rules import registry
from ..rules.registry import Rule
from .fold_shapes import FOLD_SHAPES
from .function_bodies import BackwardFunction
from .gradient_ops import EXPAND_GRADIENT_OPS
from .grow import GROW_GRADIENTS
from .infer_shapes import INFER_SHAPES
from .loading import Shapes, load
from .manager import PassManager
from .memory import FIT_MEMORY
from .program import Program
from .raise_opset import RAISE_OPSET
from .simplify import SIMPLIFY

#: By "Relu" or "my.domain.MyOp": a rule's function, or a backward graph for a function.
Rules = Mapping[str, Union[Callable[..., Any], onnx.FunctionProto, onnx.GraphProto]]

NORMALISING = (RAISE_OPSET, INFER_SHAPES, FOLD_SHAPES, EXPAND_GRADIENT_OPS)


def default_passes() -> PassManager:
    """A new manager with the passes that every transform runs, to change and pass as `passes`."""
    return PassManager([*NORMALISING, GROW_GRADIENTS, SIMPLIFY, FIT_MEMORY])


def open_program(
    model: ModelSource, shapes: Optional[Shapes] = None, rules: Optional[Rules] = None
) -> Program:
    """A program on which no pass has run."""
    program = Program(Model(model))
    for name, given in (rules or {}).items():
        program.rules[registry.parsed(name)] = _rule_of(program, name, given)
    load(program, shapes or {})
    held = (
        {kind for graph in program.graphs() for kind in _core.op_kinds(graph)} if rules else set()
    )
    for key in program.rules:
        if key not in held and not traits.is_standard(*key):
            hint = did_you_mean(registry.spelled(key), map(registry.spelled, held))
            raise RuleError(
                f"rules names '{registry.spelled(key)}', which is no op of the model.{hint}"
            )
    return program


def _rule_of(program: Program, name: str, given: Any) -> Rule:
    if isinstance(given, (onnx.FunctionProto, onnx.GraphProto)):
        return Rule(BackwardFunction(program, given))
    if not callable(given):
        raise RuleError(f"the rule for '{name}' must be a function or an ONNX graph, not {given!r}")
    # It takes the place of the built-in rule's mathematics, not of what the driver does around it.
    replaced = registry.RULES.get(registry.parsed(name))
    return replaced._replace(function=given) if replaced else Rule(given)


def prepare(
    model: ModelSource, *, shapes: Optional[Shapes] = None, rules: Optional[Rules] = None
) -> Program:
    """A typed program at opset 18 or later, ready for `Autodiff`."""
    program = open_program(model, shapes, rules)
    PassManager(NORMALISING).run(program)
    return program

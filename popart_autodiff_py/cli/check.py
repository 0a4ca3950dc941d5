"""The command that compares gradients with differences."""

import runpy
from pathlib import Path
from typing import Any, Mapping, Optional

import click

from .. import checking
from ..errors import AutodiffError, RuleError
from ..passes.pipeline import Rules
from . import common


def _import_rules(path: Path) -> Optional[Rules]:
    """Running the file registers its `@pad.rule` functions."""
    try:
        rules = runpy.run_path(str(path)).get("RULES")
    except AutodiffError:
        raise
    except Exception as error:
        raise RuleError(f"'{path}' failed with {type(error).__name__}: {error}") from None
    if rules is not None and not isinstance(rules, Mapping):
        raise RuleError(f"RULES in '{path}' must be a dict, such as {{'Relu': function}}")
    return rules


@click.command(
    epilog="\b\nExamples:\n  popart-autodiff check model.onnx --shape batch=2\n"
    "  popart-autodiff check model.onnx --inputs feeds.npz --wrt 'encoder.*' --rules rules.py"
)
@common.model_argument
@click.option(
    "--inputs",
    "feeds",
    type=click.Path(path_type=Path),
    help="An .npz file of inputs by name. Those that it lacks are generated.",
)
@common.of_option
@common.wrt_option
@common.shape_option
@click.option(
    "--rules",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A Python file to run first, with @pad.rule functions or a dict RULES.",
)
@click.option("--tolerance", type=float, help="The relative error allowed; 0.001 for float32.")
@click.option("--seed", type=int, default=0, help="For inputs, directions and random ops.")
@common.json_option
def check(model: Path, rules: Optional[Path], as_json: bool, **arguments: Any) -> None:
    """Compare the gradients of MODEL with differences. Exits with 1 if one is wrong or NaN."""
    report = checking.check(model, rules=_import_rules(rules) if rules else None, **arguments)
    if as_json:
        common.print_json(report.to_dict())
    else:
        click.echo(report)
    if not report.ok:
        raise SystemExit(1)


COMMANDS = (check,)

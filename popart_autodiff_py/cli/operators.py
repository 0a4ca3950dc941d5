"""The command that lists which ops have gradients."""

from pathlib import Path
from typing import Optional

import click

from ..passes.support import model_support, support_table
from . import common


@click.command(epilog="\b\nExamples:\n  popart-autodiff ops\n  popart-autodiff ops model.onnx")
@click.argument("model", required=False, type=click.Path(path_type=Path))
@common.json_option
def ops(model: Optional[Path], as_json: bool) -> None:
    """List how each op is differentiated. With MODEL, only its own ops."""
    table = support_table() if model is None else model_support(model)
    if as_json:
        common.print_json(table)
    else:
        common.print_table(("Op", "Gradient"), table.items())


COMMANDS = (ops,)

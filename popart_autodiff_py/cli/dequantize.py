"""The command that writes a quantised model's float form."""

from pathlib import Path

import click

from ..dequantising import dequantize
from ..errors import counted
from ..model import Model
from . import common


@click.command(
    "dequantize", epilog="\b\nExample:\n  popart-autodiff dequantize model_int8.onnx -o model.onnx"
)
@common.model_argument
@common.output_option
@common.json_option
def command(model: Path, output: Path, as_json: bool) -> None:
    """Write the quantised MODEL in floats. Every weight can then be trained."""
    source = Model(model)
    result = dequantize(source)
    result.save(output)
    added = [name for name in result.weights if name not in source.weights]
    if as_json:
        common.print_json({"output": str(output), "dequantized": added})
    else:
        click.echo(f"Wrote {output}, with {counted(len(added), 'dequantised weight')}.")


COMMANDS = (command,)

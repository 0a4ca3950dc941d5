"""The `popart-autodiff` command. Each module here adds the commands in its `COMMANDS`."""

import importlib
import pkgutil

import click

from .._version import __version__
from .common import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="popart-autodiff")
def main() -> None:
    """The gradients of any ONNX model, as a graph that you can compile and run."""


for _module in pkgutil.iter_modules(__path__):
    for _command in getattr(importlib.import_module(f"{__name__}.{_module.name}"), "COMMANDS", ()):
        main.add_command(_command)

"""The commands that prepare a model for fine-tuning, and the flags that ask for LoRA."""

import functools
from pathlib import Path
from typing import Any, Callable, Dict

import click

from .. import tuning
from ..errors import counted
from ..explaining.text import printable
from ..ir.adapters import adapters_of
from ..model import Model
from ..training.summary import summary as summarise
from ..tuning.heads import POOLS
from . import common

_TARGET_HELP = "A layer's path or its end, a glob, or a type of op such as Conv. Repeatable."
_seed_option = click.option("--seed", default=0, help="Of the starting weights.")


def lora_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --lora and its settings, which the command gets as one argument, `lora`."""

    @click.option("--lora", type=int, metavar="RANK", help="Train LoRA adapters of this rank.")
    @click.option("--lora-alpha", type=float, help="They are scaled by this, or 16, over the rank.")
    @common.names_option("--lora-target", _TARGET_HELP)
    @functools.wraps(command)
    def joined(lora: Any, lora_alpha: Any, lora_target: Any, **options: Any) -> None:
        given = {"rank": lora, "alpha": lora_alpha, "targets": lora_target}
        settings = {name: value for name, value in given.items() if value is not None}
        if settings and lora is None:
            raise click.UsageError("--lora-alpha and --lora-target need --lora RANK")
        command(lora=settings or None, **options)

    return joined


@click.command(epilog="\b\nExample:\n  popart-autodiff summary model.onnx --freeze 'encoder.*'")
@common.model_argument
@common.names_option("--wrt", "A weight or a glob to train; by default all. Repeatable.")
@common.names_option("--freeze", "A weight or a glob to keep as it is. Repeatable.")
@common.shape_option
@common.json_option
@lora_options
def summary(model: Path, as_json: bool, **options: Any) -> None:
    """List the layers and weights of MODEL, and what would be trained."""
    found = summarise(model, **options)
    if as_json:
        common.print_json(found.to_dict())
    else:
        click.echo("\n".join(map(printable, str(found).split("\n"))))


def _write(model: Model, output: Path, as_json: bool, report: Dict[str, Any], text: str) -> None:
    model.save(output)
    if as_json:
        common.print_json({"output": str(output), **report})
    else:
        click.echo(f"Wrote {output}, {text}.")


@click.command(
    "add-head",
    epilog="\b\nExample:\n  popart-autodiff add-head model.onnx --after last_hidden_state "
    "--outputs 5 --pool mean -o classifier.onnx",
)
@common.model_argument
@common.output_option
@click.option("--after", required=True, help="The tensor or the layer that the head reads.")
@click.option("--outputs", required=True, type=int, help="How many it has: one for each class.")
@click.option("--pool", type=click.Choice(POOLS), help="Make one row of a sequence or of maps.")
@click.option("--name", default="logits", show_default=True, help="The output to add or replace.")
@_seed_option
@common.json_option
def add_head(model: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Give MODEL a new last layer."""
    edited, name = tuning.add_head(model, **options), options["name"]
    outputs = [each.name for each in edited.structure.graph.output]
    _write(edited, output, as_json, {"outputs": outputs}, f"with a new head for '{name}'")


@click.command(
    "add-lora", epilog="\b\nExample:\n  popart-autodiff add-lora model.onnx --rank 8 -o lora.onnx"
)
@common.model_argument
@common.output_option
@click.option("--rank", default=8, show_default=True)
@click.option("--alpha", default=16.0, show_default=True, help="The scale is this over the rank.")
@click.option("--targets", multiple=True, metavar="NAME", help=_TARGET_HELP)
@_seed_option
@common.json_option
def add_lora(model: Path, output: Path, targets: Any, as_json: bool, **options: Any) -> None:
    """Give MODEL LoRA adapters. They go on its linear layers, but not on the head."""
    edited = tuning.add_lora(model, targets=list(targets) or None, **options)
    layers = [each.layer for each in adapters_of(edited)]
    _write(edited, output, as_json, {"layers": layers}, f"with {counted(len(layers), 'adapter')}")


@click.command(
    "merge-lora", epilog="\b\nExample:\n  popart-autodiff merge-lora lora.onnx -o merged.onnx"
)
@common.model_argument
@common.output_option
@common.json_option
def merge_lora(model: Path, output: Path, as_json: bool) -> None:
    """Add the LoRA adapters of MODEL into its float weights."""
    source = Model(model)
    merged = tuning.merge_lora(source)
    kept = [each.layer for each in adapters_of(merged)]
    layers = [each.layer for each in adapters_of(source) if each.layer not in kept]
    report = {"merged": layers, "kept": kept}
    _write(merged, output, as_json, report, f"with {counted(len(layers), 'adapter')} merged")


COMMANDS = (summary, add_head, add_lora, merge_lora)

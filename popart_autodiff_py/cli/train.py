"""The command that trains a model."""

import dataclasses
import inspect
import shlex
from itertools import count
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence

import click

from ..backends.registry import device_names, runtime_names
from ..errors import counted
from ..model import Model
from ..optimizers import OPTIMIZERS, Optimizer
from ..passes import default_passes
from ..training import Trainer
from ..training.errors import TrainingError
from ..training.fitting import SCHEDULES
from ..training.groups import Groups
from ..training.reporting import described, require_writable
from ..tuning.exporting import ADAPTER_SUFFIX, require_exportable
from . import common, ipu
from .loop_options import data_options, loop_options, take_reading
from .tuning import lora_options

_FILE = click.Path(path_type=Path)
_INTERRUPTED = 130
_EXAMPLE = """\b
Example:
  popart-autodiff train model.onnx train.npz -o tuned.onnx --epochs 3 --lr 1e-4 \\
      --loss 'cross_entropy(logits, labels)' --validation test.npz --checkpoint run.safetensors"""


def _parse_groups(_: click.Context, __: click.Parameter, given: Sequence[str]) -> Groups:
    groups: Dict[str, Dict[str, float]] = {}
    for text in given:
        glob, _colon, settings = text.rpartition(":")
        try:
            pairs = (each.split("=") for each in settings.split(","))
            parsed = {key.strip().replace("-", "_"): float(value) for key, value in pairs}
        except ValueError:
            glob = ""
        if not glob:
            raise click.BadParameter(f"'{text}' is not like 'head.*:lr=1e-3,weight_decay=0'")
        groups.setdefault(glob, {}).update(parsed)
    return groups


@click.command(epilog=_EXAMPLE)
@common.model_argument
@click.argument("data", nargs=-1, required=True, type=_FILE)
@common.output_option
@click.option(
    "--loss",
    multiple=True,
    metavar="TERM",
    help="Like 'cross_entropy(logits, labels)' or '0.5 * mse(y, target)', or a scalar output's "
    "name; by default the model's own. Also causal_lm, binary_cross_entropy and l1. Repeat it "
    "for a sum.",
)
@common.names_option("--wrt", "A weight or a glob to train; by default all. Repeatable.")
@common.names_option("--freeze", "A weight or a glob to keep as it is. Repeatable.")
@click.option(
    "--adapter", type=_FILE, help="Write the adapters too: a PEFT folder or x.onnx_adapter."
)
@click.option("--merge/--no-merge", default=None, help="Add adapters into their float weights.")
@common.stop_gradient_option
@common.rules_option
@click.option(
    "--optimizer",
    type=click.Choice(list(OPTIMIZERS), case_sensitive=False),
    default="adamw",
    show_default=True,
)
@click.option("--lr", type=float, default=1e-3, show_default=True, help="The learning rate.")
@click.option("--momentum", type=float, help="By default 0 for sgd, and 0.9 for momentum.")
@click.option("--weight-decay", type=float, help="By default 0.01 for adamw, else 0.")
@click.option(
    "--groups",
    "--group",
    multiple=True,
    metavar="GLOB:SETTINGS",
    callback=_parse_groups,
    help="Like 'head.*:lr=1e-3,weight_decay=0'. Repeatable; the first that matches decides.",
)
@click.option(
    "--schedule", type=click.Choice(list(SCHEDULES)), default="constant", show_default=True
)
@click.option("--warmup", default=0, metavar="STEPS", help="Raise the learning rate first.")
@click.option("--clip-norm", type=float, help="Scale the gradients down to this global norm.")
@click.option("--epochs", type=int, help="Stop after this epoch; by default the first.")
@click.option("--steps", type=int, help="Stop after this step.")
@click.option("--batch-size", type=int, help="Over all ranks; by default the model's, or 32.")
@click.option("--accumulate", default=1, metavar="BATCHES", help="How many make one step.")
@click.option(
    "--shuffle/--no-shuffle", default=True, help="Take the rows in a new order each epoch."
)
@click.option("--seed", default=0, help="Of the shuffles and of Dropout.")
@click.option(
    "--precision",
    type=click.Choice(["bfloat16", "float16"]),
    help="For products and convolutions; bfloat16 runs on OpenVINO.",
)
@click.option(
    "--training-mode/--no-training-mode",
    default=None,
    help="Switch every Dropout and BatchNormalization on, or off.",
)
@click.option("--validation", type=_FILE, help="Data to evaluate after each epoch.")
@loop_options
@data_options
@click.option("--checkpoint", type=_FILE, help="Resume from it if it exists, and save to it.")
@click.option("--checkpoint-every", type=int, metavar="STEPS", help="Besides after each epoch.")
@click.option("--metrics", type=_FILE, help="Write a line of JSON for each step and epoch.")
@click.option("--plot", type=_FILE, help="Draw the loss into this .png, .svg or .pdf.")
@click.option("--device", type=click.Choice(device_names()), default="auto", show_default=True)
@click.option(
    "--runtime",
    type=click.Choice(runtime_names()),
    help="What computes on the CPU; by default ONNX Runtime, unless the precision needs the other.",
)
@common.names_option(
    "--providers", "An execution provider, such as webgpu or cuda. Repeatable.", "--provider"
)
@click.option("--replicas", default=1, help="How many IPUs, or pipelines, share each batch.")
@ipu.ipus_option
@ipu.ipu_options_option
@click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep executables for IPUs in this folder.",
)
@click.option("--threads", type=int, help="How many a step uses on the CPU.")
@common.shape_option
@common.memory_budget_option
@common.stitch_option
@common.strong_zeros_option
@click.option(
    "--straight-through/--no-straight-through",
    default=None,
    help="Let gradients through QuantizeLinear and DequantizeLinear pairs, as by default.",
)
@common.names_option("--dump-after", "Print the graphs after this pass, to standard error.")
@click.option("--timings", is_flag=True, help="Print the time of each pass, to standard error.")
@common.json_option
@lora_options
def train(model: Path, data: Sequence[Path], output: Path, as_json: bool, **options: Any) -> None:
    """Train a forward-only MODEL on .npz files, tables or a folder of images."""
    source = Model(model)
    source.refuse_source(output)
    require_writable(output)
    _require_distinct(
        [output, *(options[name] for name in ("checkpoint", "metrics", "plot"))],
        [model, *data, options["validation"], options["load"]],
    )
    adapter, merge = options.pop("adapter"), options.pop("merge")
    start, weights_only = options.pop("load"), options.pop("weights_only")
    if weights_only and start is None:
        raise TrainingError("--weights-only needs a checkpoint, --load")
    optimizer, files = optimizer_from(options), take_reading(options)
    options["validation"] = options["validation"] and files([options["validation"]])
    fitting = {k: options.pop(k) for k in inspect.signature(Trainer.fit).parameters if k in options}
    trainer = _build(source, optimizer=optimizer, **options)
    if adapter is not None:
        beside = adapter.with_suffix(".onnx") if adapter.suffix == ADAPTER_SUFFIX else None
        _require_distinct([output, adapter, beside], [])
        require_exportable(trainer.export(merge=False), adapter)
    if start is not None and not (fitting["checkpoint"] and fitting["checkpoint"].exists()):
        trainer.load(start, weights_only=weights_only)
    is_told = not as_json and not trainer.rank
    if is_told:
        _print_choice(trainer)
    try:
        epochs = trainer.fit(files(data), **fitting)
    except KeyboardInterrupt:
        rest = _save_interrupted(trainer, fitting["checkpoint"], output)
        click.echo(f"Interrupted at step {trainer.steps}; {rest}", err=True)
        raise SystemExit(_INTERRUPTED) from None
    trainer.export(output, merge=merge)
    if adapter is not None:
        trainer.export_adapter(adapter)
    if is_told:
        lines = [f"Classes of {key}: {', '.join(each)}" for key, each in trainer.classes.items()]
        lines += map(described, epochs[-1:])
        lines += [f"Best: {described(trainer.best)}"] if trainer.best else []
        click.echo("\n".join([*lines, f"Wrote {output}"]))
    elif not trainer.rank:
        report = {"output": str(output), "device": trainer.device, "steps": trainer.steps}
        chosen = {"trained": list(trainer.weights), "left_out": trainer.left_out}
        found = {"epochs": epochs, "best": trainer.best, "classes": trainer.classes}
        common.print_json({**report, **chosen, **found})


def _save_interrupted(trainer: Trainer, checkpoint: Optional[Path], output: Path) -> str:
    """Saves an interrupted run that has no checkpoint, beside the output. Says how to go on."""
    if checkpoint is not None and checkpoint.exists():
        return f"the same command resumes from {checkpoint}"
    if checkpoint is not None or not trainer.steps:
        return "nothing was saved"
    names = (f"{output.stem}.interrupted{k if k > 1 else ''}.safetensors" for k in count(1))
    checkpoint = next(path for path in map(output.with_name, names) if not path.exists())
    trainer.save(checkpoint)
    return f"to resume, add --checkpoint {shlex.quote(str(checkpoint))}"


def _build(model: Model, dump_after: Optional[List[str]], timings: bool, **options: Any) -> Trainer:
    """Makes the trainer, and prints what was asked for of its passes, even if one fails."""
    passes = default_passes()
    passes.dump_after = dump_after or ()
    try:
        return Trainer(model, passes=passes, **options)
    finally:
        for name, text in passes.dumps.items():
            click.echo(f"# after {name}\n{text}", err=True)
        for name, seconds in passes.timings.items() if timings else ():
            click.echo(f"{name}: {seconds * 1e3:.1f} ms", err=True)


def optimizer_from(options: Dict[str, Any]) -> Optimizer:
    name = options.pop("optimizer")
    default: Any = OPTIMIZERS[name]
    given = {key: options.pop(key) for key in ("lr", "momentum", "weight_decay")}
    settings = {key: value for key, value in given.items() if value is not None}
    for key in settings.keys() - {field.name for field in dataclasses.fields(default)}:
        raise TrainingError(f"{name} takes no --{key}; choose --optimizer sgd")
    return dataclasses.replace(default, **settings)


def _require_distinct(written: Sequence[Optional[Path]], read: Sequence[Optional[Path]]) -> None:
    taken = {path.resolve() for path in read if path}
    for path in filter(None, written):
        if path.resolve() in taken:
            raise TrainingError(
                f"'{path}' is named twice, and would be overwritten; choose another"
            )
        taken.add(path.resolve())


def _print_choice(trainer: Trainer) -> None:
    weights = trainer.weights
    size = sum(array.size for array in weights.values())
    amount = f"{counted(len(weights), 'weight')} of {counted(size, 'element')}"
    click.echo(f"Training {amount} on {trainer.device}")
    by_reason: Dict[str, List[str]] = {}
    for name, reason in trainer.left_out.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        click.echo(f"Left out ({reason}): {', '.join(names[:3])}{more}")


COMMANDS = (train,)

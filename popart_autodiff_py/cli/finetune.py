"""The command that fine-tunes a pretrained model for a task."""

import dataclasses
import inspect
import math
import sys
import warnings
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional

import click

from ..backends.openvino.executable import MOST_COMPILED
from ..backends.ranks import find_ranks
from ..errors import AutodiffWarning
from ..explaining.text import printable
from ..finetuning import defaults
from ..finetuning.encoding import padded
from ..finetuning.output import OutputFolder
from ..finetuning.pretrained import open_pretrained
from ..finetuning.surveying import Survey
from ..finetuning.tasks import TASKS, Task, TaskConfig
from ..model import Model
from ..optimizers import AdamW
from ..training import Trainer
from ..training.checkpoints import fingerprint
from ..training.errors import require_count
from ..training.fitting import SCHEDULES
from ..training.readers import Dataset
from ..training.reporting import Record, described
from ..tuning.heads import POOLS
from . import common
from .loop_options import list_of
from .train import train

_FILE = click.Path(path_type=Path)
_INTERRUPTED, _STEPS_IN_A_LINE, _MOST_EPOCH_LINES = 130, 50, 10
#: The flags that are `train`'s own.
_SHARED = """validation classes delimiter skip_rows skip_bad freeze groups lora_alpha lora_target
    steps accumulate schedule_steps monitor patience keep_best seed plot device replicas ipus
    ipu_options cache threads runtime precision providers shapes memory_budget
    straight_through as_json""".split()
#: What a resumed run must repeat.
_DECIDING = "lora wrt freeze groups lr weight_decay batch_size accumulate seed".split()
_EXAMPLE = """\b
Examples:
  popart-autodiff finetune Xenova/all-MiniLM-L6-v2 reviews.csv -o tuned \\
      --task text-classification --text review --label stars
  popart-autodiff finetune resnet/ photos/ --task image-classification -o tuned
  popart-autodiff finetune smollm2/ chats.jsonl --task text-generation -o tuned"""


@click.command(epilog=_EXAMPLE)
@click.argument("model")
@click.argument("data", nargs=-1, required=True, type=_FILE)
@click.option("--task", required=True, type=click.Choice(list(TASKS)))
@click.option("-o", "--output", required=True, type=_FILE, help="A new folder, or one to resume.")
@common.names_option("--text", "The column of texts, chats or prompts. Repeat it for pairs.")
@click.option("--label", metavar="NAME", help="The column of classes, or of answers to prompts.")
@click.option("--file", help="The model within MODEL, like onnx/model_quantized.onnx.")
@click.option(
    "--tokenizer",
    "--preprocessor",
    "processor",
    metavar="SOURCE",
    help="A folder or a repository with those files, if MODEL lacks them.",
)
@click.option("--max-length", type=int, help="Cut longer rows to so many tokens.")
@click.option("--size", callback=list_of(int), help="Scale images to this, like 224 or 240,320.")
@click.option("--mean", callback=list_of(float), help="Of pixels from 0 to 1, like 0.5,0.5,0.5.")
@click.option("--std", callback=list_of(float), help="Likewise; by default the preprocessor's.")
@click.option("--after", help="The tensor or the layer that a new head reads.")
@click.option("--pool", type=click.Choice(POOLS), help="How it makes one row of a sequence.")
@click.option(
    "--validation-split",
    type=click.FloatRange(0, 1, max_open=True),
    help="The part of the rows to hold out; by default a tenth.",
)
@click.option(
    "--lora", type=int, metavar="RANK", help="By default 8; 0 trains the model's weights."
)
@common.names_option("--wrt", "A weight or a glob to train in place of adapters. Repeatable.")
@click.option("--lr", type=float, help="The learning rate; by default one that suits the task.")
@click.option("--weight-decay", default=0.01, show_default=True)
@click.option("--epochs", type=int, help="By default 3, or more for little data.")
@click.option("--batch-size", type=int, help="Over all ranks; by default 16, or 4 to generate.")
@click.option("--schedule", type=click.Choice(list(SCHEDULES)), default="linear", show_default=True)
@click.option("--warmup", type=int, metavar="STEPS", help="By default a tenth, up to 100.")
@click.option("--clip-norm", default=1.0, show_default=True, help="Of all the gradients.")
@click.option("--checkpoint-every", default=200, metavar="STEPS", show_default=True)
def finetune(
    model: str,
    task: str,
    output: Path,
    file: Optional[str],
    processor: Optional[str],
    as_json: bool,
    **flags: Any,
) -> None:
    """Fine-tune MODEL, a file, a folder or a Hugging Face repository, on text or images.

    The same command resumes a run that was stopped.
    """
    ranks, usual = find_ranks(None), defaults.DEFAULTS[task]
    for name in ("max_length", "epochs", "steps", "batch_size", "accumulate"):
        if flags[name] is not None:
            require_count(name, flags[name])
    require_count("seed", flags["seed"], least=0)
    if ranks.rank:
        warnings.simplefilter("ignore", AutodiffWarning)

    def say(text: str) -> None:
        if not ranks.rank:
            click.echo(printable(text), err=as_json)

    folder, pretrained = OutputFolder(output), open_pretrained(model, file, processor)
    survey = Survey(Model(pretrained.path))
    config = TaskConfig(
        **{each.name: flags.pop(each.name) for each in dataclasses.fields(TaskConfig)}
    )
    made = TASKS[task](pretrained, survey, config)
    data = defaults.held_out(made.data, flags.pop("validation_split"), usual, config.seed)
    defaults.choose_weights(made, survey, usual, flags)
    total = defaults.choose_length(len(data[0]), survey, usual, flags)
    flags["seed"] = config.seed
    run: Dict[str, Any] = {"task": task, "model": fingerprint(survey.model, ())}
    run["data"] = [each.checksum for each in data]
    run.update({name: flags[name] for name in _DECIDING})
    folder.require_same(run)

    fitting = {k: flags.pop(k) for k in inspect.signature(Trainer.fit).parameters if k in flags}
    optimizer = AdamW(flags.pop("lr"), weight_decay=flags.pop("weight_decay"))
    trainer = Trainer(made.model, made.loss, optimizer, classes=made.classes, **flags)
    if made.tokens and trainer.runtime is None:
        data = padded(data, made.tokens)
    elif made.tokens and trainer.runtime == "openvino":
        rows_at_once = math.ceil(fitting["batch_size"] / ranks.size)
        # An epoch's last batch is shorter, and doubles the shapes.
        data = padded(data, made.tokens, MOST_COMPILED // 2, rows_at_once)
    for line in _plan(made, trainer, data, total, flags["lora"], optimizer):
        say(line)
    where = f"{len(data[-1]):,} {'held-out' if data[1:] else 'training'} rows"
    before = trainer.evaluate(data[-1], batch_size=fitting["batch_size"])
    say(f"Before, on {where}: {described(before)}")
    if folder.is_resumed:
        say(f"Resuming from {folder.checkpoint}")
    if not ranks.rank:
        folder.begin(run)
    ranks.add_up()  # No rank looks for the folder before it is there.
    try:
        epochs = trainer.fit(
            data[0],
            validation=data[1] if data[1:] else None,
            checkpoint=folder.checkpoint,
            metrics=folder.metrics,
            callbacks=[] if sys.stderr.isatty() else [_logger(say, total, fitting["epochs"])],
            **fitting,
        )
    except KeyboardInterrupt:
        click.echo(f"Interrupted at step {trainer.steps}; the same command resumes", err=True)
        raise SystemExit(_INTERRUPTED) from None
    after = trainer.evaluate(data[-1], batch_size=fitting["batch_size"])
    say(f"After, on {where}: {described(after)}")
    if not ranks.rank:
        folder.finish(trainer, run, made.files)
    say(f"Wrote {output}")
    if as_json and not ranks.rank:
        report = {"output": str(output), "device": trainer.device, "steps": trainer.steps}
        rows = {"training_rows": len(data[0]), "validation_rows": sum(map(len, data[1:]))}
        found = {"before": before, "after": after, "epochs": epochs, "best": trainer.best}
        common.print_json({**report, **rows, "classes": made.classes, **found})


def _plan(
    task: Task, trainer: Trainer, data: List[Dataset], total: int, lora: Any, optimizer: AdamW
) -> List[str]:
    size = sum(array.size for array in trainer.weights.values())
    how = f", with LoRA of rank {lora['rank']}," if lora else ""
    lines = [
        f"Training {size:,} parameters{how} on {trainer.device}: {len(data[0]):,} rows, "
        f"{total:,} steps, learning rate {optimizer.lr:g}"
    ]
    if task.classes:
        more = ", ..." * (len(task.classes) > 20)
        lines.append(f"{len(task.classes):,} classes: {', '.join(task.classes[:20])}{more}")
    return lines


def _logger(say: Callable[[str], None], total: int, epochs: Optional[int]) -> Callable[..., None]:
    """Makes a callback that shows progress in lines, where there is no terminal for a bar."""
    stride = math.ceil((epochs or 1) / _MOST_EPOCH_LINES)

    def log(record: Record) -> None:
        if "mean_loss" in record and record["epoch"] % stride == 0:
            say(described(record))
        elif "loss" in record and record["step"] % _STEPS_IN_A_LINE == 0:
            say(f"step {record['step']} of {total}  loss {record['loss']:.4g}")

    return log


finetune.params += [each for each in train.params if each.name in _SHARED]

COMMANDS = (finetune,)

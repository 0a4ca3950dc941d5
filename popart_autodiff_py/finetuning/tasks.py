"""For each task, makes the model to train, its rows, its loss and the files that go with it."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional, Sequence

import numpy as np

from ..errors import AutodiffWarning, ModelError
from ..losses import Loss
from ..model import Model
from ..training.errors import DataError
from ..training.labels import tidied
from ..training.readers import Dataset, read_images, read_table
from ..training.readers.dataset import Row
from ..training.readers.lines import read_lines
from ..training.readers.scanning import Dialect, column_names
from . import pretrained as names
from .encoding import Encoder, context_length, encoded
from .preprocessing import Preprocessor, preprocessor_settings
from .pretrained import CONFIG, GENAI_CONFIG, PREPROCESSOR, Pretrained
from .surveying import LOGITS, Survey

MODEL_FILE = "model.onnx"
_MANY_ROWS = 5
_VALIDATION_FOLDERS = ("validation", "valid", "val", "test")


@dataclasses.dataclass(frozen=True)
class TaskConfig:
    """The flags that say how the data is read, and where the head goes."""

    data: Sequence[Path]
    validation: Optional[Path]
    text: Optional[List[str]]
    label: Optional[str]
    classes: Optional[List[str]]
    max_length: Optional[int]
    delimiter: Optional[str]
    skip_rows: Optional[int]
    skip_bad: bool
    size: Optional[List[int]]
    mean: Optional[List[float]]
    std: Optional[List[float]]
    after: Optional[str]
    pool: Optional[str]
    seed: int

    def refuse(self, task: str, *fields: str) -> None:
        for field in fields:
            if getattr(self, field) is not None:
                raise DataError(f"{task} has no use for --{field.replace('_', '-')}; leave it out")

    @property
    def parts(self) -> List[Sequence[Path]]:
        return [self.data, [self.validation]] if self.validation else [self.data]

    @property
    def dialect(self) -> Dialect:
        return Dialect(self.delimiter, self.skip_rows)

    def table(self, paths: Sequence[Path], text: List[str], label: Optional[str]) -> Dataset:
        dialect = self.dialect._asdict()
        return read_table(paths, text=text, label=label, skip_bad=self.skip_bad, **dialect)


@dataclasses.dataclass
class Task:
    model: Model
    loss: Loss
    #: The training rows, and then any that were given for validation.
    data: List[Dataset]
    #: What the output folder holds beside the model.
    files: Dict[str, bytes]
    #: The input of tokens, if there is one.
    tokens: Optional[str] = None
    classes: Optional[List[str]] = None
    #: The weights of a classifier's head that are trained beside any adapters.
    head: Sequence[str] = ()


def text_classification(pretrained: Pretrained, survey: Survey, config: TaskConfig) -> Task:
    config.refuse("text-classification", "size", "mean", "std")
    columns = config.text or ["text"]
    if len(columns) > 2:
        raise DataError("--text names one column, or two for pairs of texts")
    tokens, encoder = survey.tokens()[0], _encoder(pretrained, survey, config, 512)

    def encode(row: Row) -> Row:
        made = encoder.for_classifying([row[name] for name in columns])
        return {tokens: made.pop("input_ids"), **made, "labels": row["labels"]}

    tables = [config.table(paths, columns, config.label or "label") for paths in config.parts]
    _warn_of_lone_labels(tables[0])
    data = [encoded(table, encode, config.skip_bad) for table in tables]
    task = _classifier(pretrained, survey, config, data, _tokenizer_files(pretrained, encoder))
    return dataclasses.replace(task, tokens=tokens)


def text_generation(pretrained: Pretrained, survey: Survey, config: TaskConfig) -> Task:
    config.refuse("text-generation", "size", "mean", "std", "classes", "after", "pool")
    if len(config.text or ()) > 1:
        raise DataError("--text names one column; name that of the answers with --label")
    tokens, scores = survey.tokens()[0], survey.next_token_scores()
    encoder = _encoder(pretrained, survey, config, 1024)

    def read(paths: Sequence[Path]) -> Dataset:
        if all(path.suffix.lower() == ".txt" for path in paths):
            config.refuse("a .txt file", "label")
            columns, rows = ["text"], read_lines(paths)
        else:
            columns = _generation_columns(paths[0], config)
            rows = config.table(paths, columns, None)

        def encode(row: Row) -> Row:
            made = encoder.for_generating(*(row[name] for name in columns))
            return {tokens: made.pop("input_ids"), **made}

        return encoded(rows, encode, config.skip_bad)

    files = _copies(pretrained, (CONFIG, *names.TOKENIZER_FILES, *names.GENERATION_FILES))
    genai = pretrained.settings(GENAI_CONFIG)
    described = genai.get("model", {})
    if "decoder" in described:
        described["decoder"]["filename"] = MODEL_FILE
        files[GENAI_CONFIG] = as_json(genai)
    files.setdefault(
        CONFIG, as_json({"model_type": described["type"]} if "type" in described else {})
    )
    loss = Loss("causal_lm", scores, "labels")
    return Task(survey.model, loss, list(map(read, config.parts)), files, tokens)


def image_classification(pretrained: Pretrained, survey: Survey, config: TaskConfig) -> Task:
    config.refuse("image-classification", "text", "label", "max_length", "delimiter", "skip_rows")
    key, axis, channels, fixed = survey.pixels()
    settings = preprocessor_settings(
        pretrained, fixed, channels, config.size, config.mean, config.std
    )
    prepare = Preprocessor.parse(settings, channels)

    def read(folder: Path) -> Dataset:
        images = read_images(
            folder,
            channels=channels,
            transform=lambda image: np.moveaxis(prepare(image), 0, axis - 1),
            key=key,
            skip_bad=config.skip_bad,
        )
        if not images.classes:
            raise DataError(f"'{folder}' needs a folder of images for each class")
        for index in () if config.skip_bad else range(len(images)):
            images.read(index)  # An image that is cut short is met now, and not during training.
        return images

    data = list(map(read, _image_folders(config)))
    return _classifier(pretrained, survey, config, data, {PREPROCESSOR: as_json(settings)})


TASKS: Dict[str, Callable[[Pretrained, Survey, TaskConfig], Task]] = {
    "text-classification": text_classification,
    "image-classification": image_classification,
    "text-generation": text_generation,
}


def as_json(settings: Any) -> bytes:
    return f"{json.dumps(settings, indent=2)}\n".encode()


def _copies(pretrained: Pretrained, wanted: Sequence[str]) -> Dict[str, bytes]:
    found = {name: pretrained.read(name) for name in wanted}
    return {name: content for name, content in found.items() if content is not None}


def _tokenizer_files(pretrained: Pretrained, encoder: Encoder) -> Dict[str, bytes]:
    """Copies them. A tokenizer that cuts texts is made to cut them where training did."""
    files, settings = (
        _copies(pretrained, names.TOKENIZER_FILES),
        pretrained.settings(names.TOKENIZER),
    )
    if settings.get("truncation") and settings["truncation"]["max_length"] != encoder.limit:
        settings["truncation"]["max_length"] = encoder.limit
        if settings.get("padding"):  # A fixed length may no longer be the longest.
            settings["padding"]["strategy"] = "BatchLongest"
        files[names.TOKENIZER] = as_json(settings)
    return files


def _encoder(pretrained: Pretrained, survey: Survey, config: TaskConfig, usual: int) -> Encoder:
    most = min(filter(None, (survey.tokens()[1], context_length(pretrained))), default=None)
    if most and config.max_length and config.max_length > most:
        raise ModelError(f"the model takes at most {most:,} tokens; lower --max-length")
    return Encoder(pretrained, config.max_length or min(most or usual, usual))


def _generation_columns(path: Path, config: TaskConfig) -> List[str]:
    """Names the column of texts, chats or prompts, and then that of any answers."""
    if config.text or config.label:
        return [*(config.text or ["prompt"]), *filter(None, [config.label])]
    found = {name.lower() for name in column_names(path, config.dialect)}
    usual = (["messages"], ["prompt", "completion"])
    return next((each for each in usual if found.issuperset(each)), ["text"])


def _warn_of_lone_labels(table: Dataset) -> None:
    """Among classes of many rows, one of a single row is as a rule a slip, or a row of totals."""
    counts: Dict[str, int] = {}
    last = {}
    for index in range(len(table)):
        label = table[index]["labels"]
        counts[label], last[label] = counts.get(label, 0) + 1, index
    lone = [label for label, count in counts.items() if count == 1]
    if lone and len(table) - len(lone) >= _MANY_ROWS * max(len(counts) - len(lone), len(lone)):
        more = f", and so do {len(lone) - 1} more" * (len(lone) > 1)
        message = f"only {table.place_of(last[lone[0]])} has the label {lone[0][:40]!r}, which becomes a class{more}"
        warnings.warn(message, AutodiffWarning, stacklevel=2)


def _image_folders(config: TaskConfig) -> List[Path]:
    """Gives the training folder and any for validation, which may lie side by side in the data."""
    root, *more = config.data
    if more:
        raise DataError("image-classification takes one folder, with a folder for each class")
    given = [config.validation] if config.validation else []
    if not any(path.is_dir() for path in root.glob("train/[!.]*")):  # Or trains are a class.
        return [root, *given]
    beside = [root / name for name in _VALIDATION_FOLDERS if (root / name).is_dir()]
    return [root / "train", *(given or beside[:1])]


def _classifier(
    pretrained: Pretrained,
    survey: Survey,
    config: TaskConfig,
    data: List[Dataset],
    files: Dict[str, bytes],
) -> Task:
    """Keeps a head that has the data's classes, and replaces any other."""
    classes = list(map(tidied, config.classes or data[0].classes["labels"]))
    if len(classes) < 2:
        raise DataError(f"every row has the label '{classes[0]}'; a classifier needs two or more")
    for name in classes:
        whole, point, zeros = name.partition(".")
        if point and set(zeros) == {"0"} and whole in classes:
            raise DataError(f"the labels '{whole}' and '{name}' are one number; spell them alike")
    if len(classes) > max(len(data[0]) / 2, 20):
        message = f"{len(data[0]):,} rows have {len(classes):,} classes; are these the labels?"
        warnings.warn(message, AutodiffWarning, stacklevel=2)
    settings = pretrained.settings(CONFIG)
    labels = settings.get("id2label")
    own = [str(labels.get(str(k))) for k in range(len(labels))] if isinstance(labels, dict) else []
    is_same = own == classes if config.classes else sorted(own) == sorted(classes)
    if is_same and survey.has_classes(len(own)) and not (config.after or config.pool):
        model, classes, head = survey.model, own, survey.head_weights()
    else:
        model = survey.with_head(len(classes), config.after, config.pool, config.seed)
        head = [name for name in model.weights if name.startswith(f"{LOGITS}.")]
        for stale in ("architectures", "num_labels", "_num_labels"):
            settings.pop(stale, None)
    settings["id2label"] = dict(enumerate(classes))
    settings["label2id"] = {name: k for k, name in enumerate(classes)}
    settings["problem_type"] = "single_label_classification"
    loss = Loss("cross_entropy", LOGITS, "labels")
    return Task(model, loss, data, {**files, CONFIG: as_json(settings)}, None, classes, head)

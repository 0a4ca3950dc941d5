"""Turns rows of text into tokens, with a model's own tokenizer."""

import dataclasses
import functools
import marshal
import math
import warnings
import zlib
from typing import Any, Callable, Dict, List, Optional, Sequence

import numpy as np

from ..errors import AutodiffWarning, ModelError
from ..training.errors import DataError
from ..training.readers.dataset import BadRows, Dataset, Row, Spool
from .chats import ChatTemplate, Messages, messages_in, shared_length, template_source
from .pretrained import CONFIG, GENAI_CONFIG, TOKENIZER, Pretrained
from .tokenizer import Tokenizer

IGNORED = -100
#: Models whose positions start after that of their padding token.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
#: A tokenizer with no limit records a huge one.
_NO_LIMIT = 1 << 30
_MOST_NAMED = 5
#: Far more than a token has, as a rule.
_TOKEN_CHARACTERS = 64


def context_length(pretrained: Pretrained) -> Optional[int]:
    """Gives the most tokens that the model's files say it takes."""
    config = pretrained.settings(CONFIG)
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    if isinstance(positions, int) and config.get("model_type") in _OFFSET_POSITIONS:
        positions -= 2
    limits = (
        positions,
        pretrained.settings("tokenizer_config.json").get("model_max_length"),
        pretrained.settings(GENAI_CONFIG).get("model", {}).get("context_length"),
    )
    return min((n for n in limits if isinstance(n, int) and 0 < n < _NO_LIMIT), default=None)


class Encoder:
    """Makes rows of at most `limit` tokens. Under "note", a row says what it has lost."""

    def __init__(self, pretrained: Pretrained, limit: int) -> None:
        path = pretrained.find(TOKENIZER)
        if path is None:
            raise ModelError(
                f"there is no {TOKENIZER} beside '{pretrained.path}'; name a folder or a "
                "repository that has the model's with --tokenizer"
            )
        self._tokenizer = Tokenizer(path)
        self._pretrained, self.limit = pretrained, limit
        settings = pretrained.settings("special_tokens_map.json")
        settings.update(pretrained.settings("tokenizer_config.json"))
        named = {k: x.get("content") if isinstance(x, dict) else x for k, x in settings.items()}
        self._special = {k: x for k, x in named.items() if k.endswith("_token") and type(x) is str}

    def _cut_note(self, length: int) -> Row:
        note = f"its {length:,} tokens were cut to the first {self.limit:,} (--max-length)"
        return {"note": note} if length > self.limit else {}

    def for_classifying(self, texts: Sequence[Any]) -> Row:
        """Encodes a text or a pair. One that is cut keeps the special tokens at its end."""
        encode = self._tokenizer.encode
        texts = [each.strip() if isinstance(each, str) else each for each in texts]
        kept = whole = encode(*texts)
        if len(whole) > self.limit:
            if len(encode(*[""] * len(texts))) + len(texts) > self.limit:
                raise ModelError(f"a length of {self.limit} leaves no room beside special tokens")
            if texts[1:]:  # Before 1.0, `tokenizers` pairs each piece that it cuts off with each.
                texts = [each[: self.limit * _TOKEN_CHARACTERS] for each in texts]
            kept = encode(*texts, limit=self.limit)
        if not len(kept):
            raise DataError("the text has no tokens")
        return {
            "input_ids": kept.ids,
            "token_type_ids": kept.type_ids,
            **self._cut_note(len(whole)),
        }

    def for_generating(self, cell: Any, answer: Any = None) -> Row:
        """Encodes a text or a chat, or a prompt and its answer. Only answers are learnt."""
        messages = messages_in(cell)
        if answer is not None and (messages or self._template):
            messages = messages or [{"role": "user", "content": cell}]
            messages += messages_in(answer) or [{"role": "assistant", "content": answer}]
        if messages:
            return self._chat(messages)
        if answer is None:
            return self._plain(cell, None)
        if not isinstance(answer, str):
            raise DataError("the prompt is text and its answer is not")
        gap = "" if cell[-1].isspace() or answer[0].isspace() else " "
        return self._plain(cell + gap + answer, cell)

    def _plain(self, text: str, prompt: Optional[str]) -> Row:
        ids = self._tokenizer.encode(text).ids
        start = shared_length(ids, self._tokenizer.encode(prompt).ids) if prompt else 0
        counts = [place >= start for place in range(len(ids))]
        if self._end is not None:  # So that the model learns to stop.
            length = len(ids) - (ids[-1:] == [self._end])
            ids, counts = [*ids[:length], self._end], [*counts[:length], True]
        return self._labelled(ids, counts)

    def _chat(self, messages: Messages) -> Row:
        if self._template is None:
            raise ModelError(
                f"the data holds chats, and '{self._pretrained.path}' has no chat template; put "
                "a chat_template.jinja beside it, or train on plain text"
            )
        if not any(each["role"] == "assistant" for each in messages[1:]):
            raise DataError("the chat has no answer with the role 'assistant' to learn")
        text = self._template.render(messages)
        ids = self._tokenizer.encode(text, special=False).ids
        counts, note = np.zeros(len(ids), bool), {}
        for start, end, content in self._template.answers(messages, text):
            first, last = (
                shared_length(ids, self._tokenizer.encode(text[:place], special=False).ids)
                for place in (start, end)
            )
            if first >= self.limit:
                break
            counts[first:last] = True
            if content.strip() not in text[start:end]:
                note = {"note": "the template rewrites an answer, which is not all learnt"}
        return {**note, **self._labelled(ids, counts.tolist())}

    def _labelled(self, ids: List[int], counts: List[bool]) -> Row:
        kept = ids[: self.limit]
        if not any(counts[1 : self.limit]):
            where = f" in its first {self.limit:,} tokens (--max-length)" * (kept != ids)
            raise DataError(f"it has nothing to learn{where}")
        labels = [token if is_counted else IGNORED for token, is_counted in zip(kept, counts)]
        return {"input_ids": kept, "labels": labels, **self._cut_note(len(ids))}

    @functools.cached_property
    def _template(self) -> Optional[ChatTemplate]:
        source = template_source(self._pretrained)
        return ChatTemplate(source, self._special) if source else None

    @functools.cached_property
    def _end(self) -> Optional[int]:
        """The token that ends a text."""
        found = (
            self._tokenizer.id_of(self._special.get("eos_token", "")),
            self._pretrained.settings(CONFIG).get("eos_token_id"),
            self._pretrained.settings(GENAI_CONFIG).get("model", {}).get("eos_token_id"),
        )
        return next((int(np.ravel(each)[0]) for each in found if each not in (None, [])), None)


def encoded(data: Dataset, encode: Callable[[Row], Row], skip_bad: bool) -> Dataset:
    """Encodes every row now, so that a bad one is met before training. They stay on disk."""
    spool, bad, checksum = Spool(), BadRows(skip_bad), 0
    notes: List[str] = []
    noted = 0
    for index in range(len(data)):
        try:
            row = encode(data[index])
        except DataError as error:
            bad.add(f"{data.place_of(index)}: {error}")
            continue
        if "note" in row:
            noted, note = noted + 1, row.pop("note")
            notes += [f"\n  {data.place_of(index)}: {note}"] * (noted <= _MOST_NAMED)
        spool.append((index, row))
        checksum = zlib.crc32(marshal.dumps(row, 2), checksum)
    spool.finish()
    bad.report()
    if noted:
        more = f"\n  and {noted - _MOST_NAMED:,} more" * (noted > _MOST_NAMED)
        message = f"kept only part of {noted:,} of {len(data):,} rows:{''.join(notes)}{more}"
        warnings.warn(message, AutodiffWarning, stacklevel=2)
    if not spool.length:
        raise DataError("no row is left to train on")
    return dataclasses.replace(
        data,
        length=spool.length,
        read=lambda index: spool[index][1],
        place_of=lambda index: data.place_of(spool[index][0]),
        checksum=checksum,
    )


def padded(
    datasets: Sequence[Dataset], tokens: str, count: int = 1, batch_size: int = 1
) -> List[Dataset]:
    """Pads each row to the next of so many lengths, for a runtime that compiles for each shape.

    A batch takes the length of its longest row, and the lengths are about equally likely for that.
    """
    found = sorted(len(data[k][tokens]) for data in datasets for k in range(len(data)))
    shares = (((k + 1) / count) ** (1 / batch_size) for k in range(count))
    lengths = [found[math.ceil(share * len(found)) - 1] for share in shares]

    def pad(row: Row) -> Row:
        length = next(each for each in lengths if each >= len(row[tokens]))
        lists: Dict[str, List[int]] = {k: x for k, x in row.items() if isinstance(x, list)}
        lists["attention_mask"] = [1] * len(row[tokens])
        return {k: x + [IGNORED * (k == "labels")] * (length - len(x)) for k, x in lists.items()}

    return [data.map(pad) for data in datasets]

"""Tokenise conversations into a store, and read them back as samples."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

import oarlock
from oarlock.markup import printable
from oarlock.tasks.text import store
from oarlock.tasks.text.chat import formats
from oarlock.tasks.text.chat.template import Template
from oarlock.tasks.text.files import Corpus
from oarlock.tasks.text.huggingface.files import quiet
from oarlock.tasks.text.huggingface.model import LanguageModel
from oarlock.tasks.text.tokens import IGNORED, dtype_for, in_blocks

_RECORDS_A_BLOCK = 256
Sample = list[tuple[Tensor, Tensor]]
"""The (ids, next ids) of a conversation, or of the chosen and then the rejected one."""


@dataclass(frozen=True)
class Conversations(Dataset[Sample]):
    arrays: store.Arrays
    width: int
    """Sequences in a sample."""
    rows: range
    source: str = ""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Sample:
        sample = []
        for ids, trained in self.whole(index):
            sample.append((ids[:-1], ids.masked_fill(~trained, IGNORED)[1:]))
        return sample

    def describe(self, index: int) -> str:
        among = " of those with something to learn" if self.counts[1] else ""
        return f"{self.source}, record {self.rows[index] + 1}{among}"

    def whole(self, index: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each sequence's ids, and whether each is trained on."""
        ends, first = self.arrays[store.ENDS], self.rows[index] * self.width
        for number in range(first, first + self.width):
            span = slice(ends[number - 1] if number else 0, ends[number])
            yield (
                torch.from_numpy(self.arrays["tokens"][span].astype("int64")),
                torch.tensor(self.arrays["trained"][span]),
            )

    def part(self, rows: slice) -> "Conversations":
        return replace(self, rows=self.rows[rows])

    @property
    def counts(self) -> list[int]:
        """The whole store's numbers of truncated samples, dropped samples and trained tokens."""
        return [int(each) for each in self.arrays["counts"].reshape(-1, 3).sum(0)]


def read(corpus: Corpus, model: LanguageModel, template: Template, context: int, width: int) -> Conversations:
    """Tokenise a corpus, or map its cached store. `width` is 2 for preference pairs, and else 1."""
    key = ["chat", model.fingerprint, model.tokenizer.chat_template, context, width]
    dtypes: dict[str, Any] = {
        "tokens": dtype_for(model.vocabulary),
        "trained": bool,
        store.ENDS: "int64",
        "counts": "int64",
    }
    arrays = store.tokenized(
        corpus,
        key,
        dtypes,
        in_blocks(corpus.records(), _RECORDS_A_BLOCK),
        partial(_block, template, context, width),
    )
    return Conversations(arrays, width, range(len(arrays[store.ENDS]) // width), str(corpus.root))


def _block(template: Template, context: int, width: int, records: list[tuple[Any, str]]) -> store.Arrays:
    kept, truncated, empty = [], 0, 0
    for record, where in records:
        try:
            if len(conversations := formats.conversations(record)) != width:
                raise oarlock.BadInput(
                    'some records have "chosen" and "rejected", and some have not; give each kind its own run'
                )
            with quiet():
                sequences = [template.encode(each) for each in conversations]
        except oarlock.BadInput as error:
            raise oarlock.BadInput(f"{where}: {error}") from None
        if all(trained[:context].any() for _, trained in sequences):
            truncated += any(trained[context:].any() for _, trained in sequences)
            # What follows the last trained token cannot change the loss.
            lengths = [np.flatnonzero(trained[:context])[-1] + 1 for _, trained in sequences]
            kept += [
                (ids[:length], trained[:length])
                for (ids, trained), length in zip(sequences, lengths, strict=True)
            ]
        else:
            empty += 1
    tokens, trained = (
        np.concatenate([each[column] for each in kept] or [np.empty(0, bool)]) for column in (0, 1)
    )
    ends = np.cumsum([len(ids) for ids, _ in kept], dtype="int64")
    return {
        "tokens": tokens,
        "trained": trained,
        store.ENDS: ends,
        "counts": np.array([truncated, empty, trained.sum()]),
    }


def shown(data: Conversations, model: LanguageModel, most: int = 1200) -> str:
    """The first sample's text, with its trained tokens in double brackets."""
    lines: list[str] = []
    for ids, trained in data.whole(0):
        text = ""
        for is_trained, run in itertools.groupby(
            zip(ids.tolist(), trained.tolist(), strict=True), lambda each: each[1]
        ):
            piece = str(model.tokenizer.decode([number for number, _ in run]))
            piece = piece if len(piece) <= most // 3 else f"{piece[: most // 6]} … {piece[-most // 6 :]}"
            text += f"⟦{piece}⟧" if is_trained else piece
        text = text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"
        lines += map(printable, text.split("\n"))
    return "\n".join(f"    {line}" for line in lines)

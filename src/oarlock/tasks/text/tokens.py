"""Turn passages of text into one compact array of token ids, tokenizing a chunk at a time to bound memory."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from oarlock.tasks.text.files import Passage

# Not a tensor: torch cannot unpickle uint16, and a data set may be sent to another process.
Ids = NDArray[np.integer[Any]]

# In characters. A tokenizer needs some hundred bytes for each token while it works.
CHUNK = 2**16
# Tokens do not span the start of the space after a word. Scripts without spaces still have lines.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL))


class Tokenizer(Protocol):
    @property
    def vocabulary(self) -> int: ...

    def encode(self, texts: list[str]) -> list[list[int]]: ...

    def end_of_text(self) -> int: ...


def byte_ids(passages: Iterable[Passage]) -> Ids:
    """Use the UTF-8 bytes as ids. A blank line follows each document."""
    data = bytearray()
    for text, is_document in passages:
        data += (text.rstrip("\n") + "\n\n" if is_document else text).encode()
    return np.frombuffer(data, np.uint8)


def token_ids(
    passages: Iterable[Passage], tokenizer: Tokenizer, before: Sequence[int] = (), after: Sequence[int] = ()
) -> Ids:
    """Tokenize each passage between the special tokens `before` and `after`. The end-of-text token ends a document."""
    dtype = np.uint16 if tokenizer.vocabulary <= 2**16 else np.int32
    data = bytearray()
    for batch in _batches(passages):
        for ids, chunk in zip(tokenizer.encode([chunk.text for chunk in batch]), batch, strict=True):
            # Text that went through a chat template spells its start token out.
            if chunk.is_first and ids[: len(before)] != list(before):
                ids = [*before, *ids]
            if chunk.is_last:
                lacks_end = chunk.of_document and tokenizer.end_of_text() not in after
                ids = [*ids, *after, tokenizer.end_of_text()] if lacks_end else [*ids, *after]
            data += np.array(ids, dtype).tobytes()
    return np.frombuffer(data, dtype)


class _Chunk(NamedTuple):
    text: str
    is_first: bool
    is_last: bool
    of_document: bool


def _batches(passages: Iterable[Passage]) -> Iterator[list[_Chunk]]:
    """Cut the passages into chunks. Short ones share a batch, to save tokenizer calls."""
    batch, size = [], 0
    for text, is_document in passages:
        start = 0
        while start < len(text):
            end = _cut(text, start)
            batch.append(_Chunk(text[start:end], start == 0, end == len(text), is_document))
            size += end - start
            start = end
            if size >= CHUNK:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _cut(text: str, start: int) -> int:
    """Return the end of the chunk that begins at `start`: where no token is split, if there is such a place."""
    limit = start + CHUNK
    if limit >= len(text):
        return len(text)
    return next((found.end() for cut in _CUTS if (found := cut.match(text, start, limit))), limit)

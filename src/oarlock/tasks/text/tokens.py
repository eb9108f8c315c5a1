"""Turn passages of text into one compact array of token ids, tokenizing a chunk at a time to bound memory."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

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


def token_ids(passages: Iterable[Passage], tokenizer: Tokenizer) -> Ids:
    """Tokenize the passages. The end-of-text token follows each document."""
    dtype = np.uint16 if tokenizer.vocabulary <= 2**16 else np.int32
    data = bytearray()
    for batch in _batches(passages):
        for ids, (_, ends_document) in zip(tokenizer.encode([text for text, _ in batch]), batch, strict=True):
            data += np.array([*ids, tokenizer.end_of_text()] if ends_document else ids, dtype).tobytes()
    return np.frombuffer(data, dtype)


def _batches(passages: Iterable[Passage]) -> Iterator[list[tuple[str, bool]]]:
    """Yield batches of (chunk, whether it ends a document). Short chunks share a batch, to save tokenizer calls."""
    batch, size = [], 0
    for text, is_document in passages:
        start = 0
        while start < len(text):
            end = _cut(text, start)
            batch.append((text[start:end], is_document and end == len(text)))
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

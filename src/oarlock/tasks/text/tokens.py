"""Turn passages of text into one compact array of token ids, tokenizing a chunk at a time to bound memory."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from oarlock.tasks.text.files import Passage, Unfinished

# Not a tensor: torch cannot unpickle uint16, and a dataset may be sent to another process.
Ids = NDArray[np.integer[Any]]

IGNORED = -100
# In characters. A tokenizer needs some hundred bytes for each token while it works.
CHUNK = 2**16
# Tokens do not span the start of the space after a word. Scripts without spaces still have lines.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL))


class Tokenizer(Protocol):
    @property
    def vocabulary(self) -> int: ...

    def encode(self, texts: list[str]) -> list[list[int]]: ...

    def end_of_text(self) -> int: ...


def dtype_for(vocabulary: int) -> type[np.integer[Any]]:
    return np.uint16 if vocabulary <= 2**16 else np.int32


def byte_ids(passages: Iterable[Passage]) -> Ids:
    """Use the UTF-8 bytes as ids. A blank line follows each document."""
    data = bytearray()
    for passage in passages:
        text, ends_document = passage.text, passage.is_document and not isinstance(passage, Unfinished)
        if isinstance(text, str):
            data += (text.rstrip("\n") + "\n\n" if ends_document else text).encode()
        else:
            data += text.astype(np.uint8).tobytes()
    return np.frombuffer(data, np.uint8)


def token_ids(
    passages: Iterable[Passage], tokenizer: Tokenizer, before: Sequence[int] = (), after: Sequence[int] = ()
) -> Ids:
    """Tokenize each passage between the special tokens `before` and `after`. The end-of-text token ends a document."""
    return ids_of(batches(passages), tokenizer, before, after)


class Chunk(NamedTuple):
    text: Any
    is_first: bool
    is_last: bool
    of_document: bool


def ids_of(
    batches: Iterable[list[Chunk]], tokenizer: Tokenizer, before: Sequence[int], after: Sequence[int]
) -> Ids:
    dtype, data = dtype_for(tokenizer.vocabulary), bytearray()
    for batch in batches:
        texts = [chunk.text for chunk in batch if isinstance(chunk.text, str)]
        encoded = iter(tokenizer.encode(texts) if texts else [])
        for chunk in batch:
            if not isinstance(chunk.text, str):
                lacks_end = chunk.is_last and chunk.of_document and chunk.text[-1] != tokenizer.end_of_text()
                data += (
                    np.append(chunk.text, [tokenizer.end_of_text()] if lacks_end else [])
                    .astype(dtype)
                    .tobytes()
                )
                continue
            ids = next(encoded)
            # Text that went through a chat template spells its start token out.
            if chunk.is_first and ids[: len(before)] != list(before):
                ids = [*before, *ids]
            if chunk.is_last:
                lacks_end = chunk.of_document and tokenizer.end_of_text() not in after
                ids = [*ids, *after, tokenizer.end_of_text()] if lacks_end else [*ids, *after]
            data += np.array(ids, dtype).tobytes()
    return np.frombuffer(data, dtype)


def _chunks(passages: Iterable[Passage]) -> Iterator[Chunk]:
    goes_on = False
    for passage in passages:
        text, start, is_whole = passage.text, 0, not isinstance(passage, Unfinished)
        while start < len(text):
            end = _cut(text, start) if isinstance(text, str) else min(len(text), start + CHUNK)
            yield Chunk(
                text[start:end],
                start == 0 and not goes_on,
                is_whole and end == len(text),
                passage.is_document,
            )
            start = end
        goes_on = not is_whole


def batches(passages: Iterable[Passage]) -> Iterator[list[Chunk]]:
    """Cut the passages into chunks. Short ones share a batch, to save tokenizer calls."""
    return grouped(_chunks(passages), CHUNK)


def grouped(items: Iterable[Any], least: int) -> Iterator[list[Any]]:
    """Runs of passages or chunks with at least `least` characters, but for the last."""
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + len(item.text)) >= least:
            yield group
            group, size = [], 0
    if group:
        yield group


def in_blocks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])


def _cut(text: str, start: int) -> int:
    """Return the end of the chunk that begins at `start`: where no token is split, if there is such a place."""
    limit = start + CHUNK
    if limit >= len(text):
        return len(text)
    return next((found.end() for cut in _CUTS if (found := cut.match(text, start, limit))), limit)

"""Tell text files from binary ones, decode them, and normalise their text."""

import codecs
import math
import unicodedata
from pathlib import Path

import oarlock

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
HEAD_BYTES = 8192
_CONTROLS = frozenset(map(chr, range(32))) - frozenset("\t\n\v\f\r\x1a\x1b")


def decode(data: bytes, encodings: list[str], file: Path, first_line: int = 1) -> str:
    for encoding in encodings:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError as error:
            offset = error.start
    line = first_line + data[:offset].decode(encoding, "replace").count("\n")
    raise oarlock.BadInput(
        f"{file}, line {line}: byte 0x{data[offset]:02x} is not valid {encoding.upper()}; save the file "
        "as UTF-8, or name its encoding, for example with --set encoding=cp1252"
    )


def encodings_for(head: bytes, named: str | None) -> list[str]:
    """Return the encodings for a file that starts with `head`, or none for a binary file.

    A byte-order mark states the encoding. `named`, the task's `encoding`, applies only to text that
    is not UTF-8, so that it cannot garble the other files of a folder.
    """
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return [encoding]
    # A stray NUL does not make UTF-8 text binary.
    if b"\0" in head and not _is_prose(head, "utf-8"):
        if named and codecs.lookup(named).name.startswith(("utf-16", "utf-32")):
            return [named] if _is_prose(head, named) else []
        # Released commands read UTF-16 without a mark. Spaces and line ends show its byte order, in any script.
        spaces, order = max(
            (sum(map(head.decode(each, "replace").count, " \n")), each) for each in ("utf-16-le", "utf-16-be")
        )
        return [order] if spaces > len(head) / 400 and _is_prose(head, order) else []
    if head.startswith(b"%PDF-") or not _is_prose(head, "latin-1"):
        return []
    return ["utf-8", named] if named else ["utf-8"]


def _is_prose(head: bytes, encoding: str) -> bool:
    """Return whether `head` decodes to text with at most 2% control characters."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeError:
        return False
    return sum(map(text.count, _CONTROLS)) <= math.ceil(len(text) / 50)


def tidy(text: str) -> str:
    """Normalise line ends and Unicode, and drop byte-order marks."""
    # Marks turn up inside files too, where several were joined. DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    for line_end in ("\r\r\n", "\r\n", "\r"):
        text = text.replace(line_end, "\n")
    return unicodedata.normalize("NFC", text)

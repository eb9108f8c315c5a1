"""Build HTML in which a string is always text, and save a page without replacing a user's own file."""

from collections.abc import Iterable
from html import escape
from pathlib import Path

from oarlock.errors import BadInput


class Html(str):
    """Markup. Any other string that is put into an element is escaped."""


Content = str | None | Iterable["Content"]
_VOID = {"link", "meta"}


def printable(text: str) -> str:
    """Escape control characters, so that untrusted text cannot steer the terminal or reorder the text around it."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def joined(content: Content) -> Html:
    """Concatenate content as HTML, escaping plain strings."""
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(escape(printable(content), quote=False))
    return Html("".join(map(joined, content or ())))


def tag(name: str, /, *content: Content, **attributes: str | float | None) -> Html:
    """An element. `class_` and `aria_label` become class and aria-label, and an attribute of None is left out."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{pairs}>" if name in _VOID else f"<{name}{pairs}>{joined(content)}</{name}>")


def signature(command: str) -> str:
    """Return the first lines of a page that `command` writes, by which `save` recognises it later."""
    return f'<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="{command}">\n'


def save(path: Path, page: str, command: str) -> None:
    """Write a page. The only file that it may replace is an earlier page from the same command."""
    start = signature(command).encode()
    try:
        # Reading a pipe or a terminal would block.
        is_special = path.exists() and not (path.is_file() or path.is_dir())
        if is_special or (path.exists() and _head(path, len(start)) != start):
            raise BadInput(f"{path} is not from {command}, and would be lost; give another --output")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(start + page.encode())
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}; give another --output") from None


def _head(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)

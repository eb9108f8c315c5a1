"""The patterns by which `--no-decay` and `--keep-local` name a model's tensors."""

import re
from fnmatch import fnmatchcase

from torch import nn


def split(patterns: str) -> list[str]:
    return list(filter(None, map(str.strip, patterns.split(","))))


def matches(word: str, name: str, owner: type[nn.Module]) -> bool:
    """With a wildcard, `word` spans the whole name. Otherwise it is any part of it, or the class of its module."""
    if set(word) & set("*?["):
        return fnmatchcase(name.lower(), word.lower())
    # layers.1 is not layers.10.
    part = r"(?<!\d)" * word[:1].isdigit() + re.escape(word) + r"(?!\d)" * word[-1:].isdigit()
    return bool(re.search(part, name, re.IGNORECASE)) or any(
        word in (each.__name__, each.__name__.lstrip("_")) for each in owner.__mro__
    )

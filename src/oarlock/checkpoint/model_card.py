"""Write the README.md of an exported Hugging Face folder: its base, its recipe and its scores."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import yaml

from oarlock.version import __version__

# A card is published, so it says nothing of where the data lay.
_PRIVATE = ("data_dir", "init_from", "mix", "template", "reference")


def card(training: Mapping[str, Any], scores: Mapping[str, Any], base: str | None, is_adapter: bool) -> bytes:
    """`training` is a checkpoint's, and `scores` the validation of the exported weights."""
    settings = dict(training.get("settings", {}))
    arguments = settings.pop("set", {})
    base = base or arguments.get("model")
    is_on_hub = isinstance(base, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", base)
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["oarlock"]}
    header |= {"base_model": str(base)} if is_on_hub else {}
    origin = f", from {_escaped(base if is_on_hub else PurePath(base).name)}" if isinstance(base, str) else ""
    recipe = {"task": training.get("task"), **arguments, **settings, **training.get("resolved", {})}
    lines = ["---", yaml.safe_dump(header).strip(), "---", "", "# Model card", ""]
    lines += [f"{'An adapter' if is_adapter else 'A model'} trained with Oarlock {__version__}{origin}."]
    lines += _table(
        "Recipe", {key: each for key, each in recipe.items() if key not in (*_PRIVATE, "model", "lr_factor")}
    )
    lines += _table("Validation", {key: each for key, each in scores.items() if key != "split"})
    return "\n".join([*lines, ""]).encode()


def _table(title: str, rows: Mapping[str, Any]) -> list[str]:
    cells = [f"| {_escaped(key)} | {_escaped(value)} |" for key, value in rows.items() if value is not None]
    return ["", f"## {title}", "", "| | |", "|---|---|", *cells] if cells else []


def _escaped(value: object) -> str:
    text = (
        f"{value:.6g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    )
    return re.sub(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))

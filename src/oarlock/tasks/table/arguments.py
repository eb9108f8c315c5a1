"""The arguments of `table`, and whether a stored encoding agrees with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import oarlock
from oarlock.tasks.table.encoding import Encoding
from oarlock.tasks.table.files import folded, shown
from oarlock.tasks.table.fitting import Choice, Kind


@dataclass(frozen=True)
class Arguments:
    """The arguments of `Table` that decide how files become tensors."""

    root: Path | None
    target: str | None
    text: str | None
    model: str | Path | None
    context: int | None
    classes: list[str] | None
    kind: Kind | None
    id: str | None
    choice: Choice
    val_fraction: float | None
    decimal: str | None
    file_encoding: str | None

    def conflict_with(self, stored: Encoding) -> tuple[str, str] | None:
        """Return an argument that contradicts the stored encoding and what that has instead, or None."""

        def keys(*names: str) -> set[str]:
            return set(map(folded, names))

        choice, inputs, text = self.choice, keys(*stored.inputs), stored.text
        reads = f"reads {'the text' if text else 'the columns'} {shown(stored.inputs)}"
        predicts = f"predicts the classes {shown(stored.classes)}" if stored.classes else "predicts a number"
        if self.target and keys(self.target) != keys(stored.target):
            return "target", f"predicts {shown([stored.target])}"
        if keys(self.text or "") != keys(text.name if text else ""):
            return "text", reads
        if text and self.context not in (None, text.context):
            return "context", f"takes {text.context} tokens"
        if self.classes not in (None, stored.classes):
            return "classes", predicts
        if self.kind == ("number" if stored.classes else "classes"):
            return "kind", predicts
        if choice.columns and inputs != keys(*choice.columns, *choice.categorical):
            return "columns", reads
        if keys(*choice.ignore) & inputs:
            return "ignore", reads
        if self.id and not text and keys(self.id) & inputs:
            return "id", reads
        if others := keys(*choice.categorical) - keys(*(each.name for each in stored.categories)):
            return "categorical", f"has no categories for {shown(sorted(others))}"
        return None


def listed(argument: str, names: str | Sequence[object] | None) -> list[str]:
    if names is None:
        return []
    found = [str(each).strip() for each in (names.split(",") if isinstance(names, str) else names)]
    if not (found and all(found)):
        raise oarlock.BadInput(f"{argument}={names} has an empty name; give names with commas between them")
    return found

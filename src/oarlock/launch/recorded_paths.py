"""Record what a task's relative paths meant, so that its run can be used from another working directory."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel

_NAMES_A_PATH = re.compile(r"(^|_)(path|dir|file|folder|root)$")


class RecordedPath(BaseModel):
    argument: str
    given: str
    absolute: Path
    from_run: Path

    @classmethod
    def of(cls, argument: str, value: Any, run: Path) -> "RecordedPath | None":
        """None unless the argument is a relative path to something that exists."""
        if not isinstance(value, str | Path) or not value or Path(value).is_absolute():
            return None
        # In `dataset=mnist` the word is a name, even if there is a folder of that name.
        is_meant = (
            isinstance(value, Path)
            or _NAMES_A_PATH.search(argument)
            or re.search(r"[/.]", value)
            or os.path.isfile(Path(value, "config.json"))  # noqa: PTH113 (it takes any text)
        )
        if not (is_meant and os.path.exists(value)):  # noqa: PTH110 (it takes any text)
            return None
        return cls.at(argument, str(Path(value)), Path(value).resolve(), run)

    @classmethod
    def at(cls, argument: str, given: str, absolute: Path, run: Path) -> "RecordedPath":
        from_run = Path(os.path.relpath(absolute, run.resolve()))
        return cls(argument=argument, given=given, absolute=absolute, from_run=from_run)

    def moved(self, run: Path, here_first: bool) -> Path | None:
        """Where the data is, if `given` no longer leads there. With `here_first`, whatever it leads to counts."""
        here, beside_run = Path(self.given), (run / self.from_run).resolve()
        found = next((each for each in (self.absolute, beside_run) if each.exists()), None)
        return None if here.exists() and (here_first or here.resolve() == found) else found

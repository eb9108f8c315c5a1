"""The audit log."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from oarlock.federation.stored import FORMAT, append_line


class Audit:
    """The audit log: changes of membership, and who contributed to which model."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "audit.jsonl"

    def write(self, event: str, **details: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        append_line(self.path, {"format": FORMAT, "time": now, "event": event, **details})

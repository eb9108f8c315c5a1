"""check.json: what the silos told the last `fed check`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from oarlock.federation import stored
from oarlock.federation.check_messages import Survey
from oarlock.federation.statistics import compare
from oarlock.federation.statistics.messages import DataStatistics

_FILE = "check.json"


class DryStepResult(BaseModel):
    """How a silo's dry step went."""

    seconds: float | None = None
    loss: float | None = None
    failure: str | None = None
    remarks: list[str] = []


class CheckResults(BaseModel):
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    task: str
    surveys: dict[str, Survey]
    dry_steps: dict[str, DryStepResult] = {}

    def statistics(self) -> dict[str, DataStatistics]:
        return {silo: each.statistics for silo, each in sorted(self.surveys.items()) if each.statistics}

    def pooled(self) -> DataStatistics | None:
        """Pool the statistics of the silos that train."""
        found = {
            silo: each for silo, each in self.statistics().items() if not self.surveys[silo].evaluate_only
        }
        return compare.pooled(found) if found else None

    def view(self) -> dict[str, Any]:
        found = self.statistics()
        findings = [vars(each) for each in compare.findings(found)] if found else []
        findings += [
            {"silo": silo, "text": text, "is_fault": False}
            for silo, result in self.dry_steps.items()
            for text in result.remarks
        ]
        return {
            "time": self.time,
            "table": compare.side_by_side(found) if found else [],
            "findings": findings,
            "dry_steps": {
                silo: each.model_dump(exclude={"remarks"}) for silo, each in self.dry_steps.items()
            },
        }

    def write(self, home: Path) -> None:
        stored.write(home / _FILE, self)


def read(home: Path) -> CheckResults | None:
    return stored.read_if_there(home / _FILE, CheckResults, "the results of fed check")


def view(home: Path) -> dict[str, Any] | None:
    return found.view() if (found := read(home)) else None

"""Decide whether a silo may join a run: its model must be the federation's, and its task keep the contract."""

import threading
from pathlib import Path

from pydantic import BaseModel

from oarlock.federation import contract, stored
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import JoinRequest, TaskIdentity

_FILE = "silos.json"


class _Admitted(BaseModel):
    run: str
    evaluate_only: list[str] = []
    contracts: dict[str, TaskIdentity] = {}
    """Those of the first two silos that declared what the coordinator's task does not. Each checks the other."""


class Admission:
    """Checks each silo that joins, and keeps in silos.json what later checks need."""

    def __init__(
        self, folder: Path, run_config: RunConfig, lora_alpha: float | None, requires_same_task: bool
    ) -> None:
        assert run_config.study
        self._path, self._schema, self._own = folder / _FILE, run_config.outline, run_config.study.task
        self._lora_alpha, self._requires_same_task = lora_alpha, requires_same_task
        found = stored.read_if_there(self._path, _Admitted, "a record of a run's silos")
        self._admitted = found if found and found.run == run_config.run else _Admitted(run=run_config.run)
        self._lock = threading.Lock()

    @property
    def evaluate_only(self) -> list[str]:
        return self._admitted.evaluate_only

    @property
    def agreed(self) -> TaskIdentity:
        """The coordinator's task, with the silos' classes and columns where it has none."""
        own, first = self._own, next(iter(self._admitted.contracts.values()), self._own)
        return own.model_copy(
            update={"classes": own.classes or first.classes, "columns": own.columns or first.columns}
        )

    def differences(self, request: JoinRequest) -> list[str]:
        """How the silo's code or arguments differ. An older silo cannot say, which counts if a match is required."""
        is_known = request.task or self._requires_same_task
        return contract.differences(self._own, request.task) if is_known else []

    def admit(self, silo: str, request: JoinRequest) -> str | None:
        """Remember the silo, or return why it cannot join."""
        with self._lock:
            if complaint := self._complaint(silo, request):
                return complaint
            admitted, task = self._admitted.model_copy(deep=True), request.task
            admitted.evaluate_only = (
                sorted({*admitted.evaluate_only} - {silo}) + [silo] * request.evaluate_only
            )
            admitted.contracts.pop(silo, None)
            own = self._own
            adds = task and ((task.classes and not own.classes) or (task.columns and not own.columns))
            if task and adds and len(admitted.contracts) < 2:
                admitted.contracts[silo] = task
            if admitted != self._admitted:
                stored.write(self._path, admitted)
                self._admitted = admitted
        return None

    def _complaint(self, silo: str, request: JoinRequest) -> str | None:
        if request.task:
            others = {name: each for name, each in self._admitted.contracts.items() if name != silo}
            for source, due in {"the coordinator": self._own, **others}.items():
                if breach := contract.breach(due, request.task):
                    return f"the data of {silo} does not agree with that of {source}: {breach}"
        fault = self._schema.differences(request.outline)
        if not fault and self._lora_alpha and request.lora_alpha not in (None, self._lora_alpha):
            fault = f"its lora_alpha is {request.lora_alpha:g} where {self._lora_alpha:g} is expected"
        differences = ", ".join(self.differences(request))
        advice = "use the coordinator's task and --set values"
        if fault:
            advice += f" (they differ in {differences})" * bool(differences and request.task)
            return f"the model of {silo} is not the federation's: {fault}; {advice}"
        if differences and self._requires_same_task:
            return (
                f"the run has --require-same-task, and the task of {silo} differs in {differences}; {advice}"
            )
        return None

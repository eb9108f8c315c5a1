"""Metric loggers: TensorBoard always, and Weights & Biases if the user names a project."""

import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from oarlock import extras
from oarlock.checkpoint.files import writing
from oarlock.errors import BadInput


class Logger(Protocol):
    def write(self, group: str, step: int, metrics: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


class _TensorBoard:
    """Writes its events at once. `SummaryWriter` has a thread, which ends in a traceback when the disk is full."""

    def __init__(self, folder: Path, purge_step: int | None) -> None:
        # TensorBoard reads the files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = folder / "logs" / f"events.out.tfevents.{seconds}.{nanoseconds:09}"
        self._append(file_version="brain.Event:2")
        if purge_step is not None:
            self._append(step=purge_step, session_log={"status": "START"})

    def write(self, group: str, step: int, metrics: Mapping[str, float]) -> None:
        values = [{"tag": f"{group}/{name}", "simple_value": value} for name, value in metrics.items()]
        self._append(step=step, summary={"value": values})

    def _append(self, **event: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())

    def close(self) -> None:
        """No file stays open."""


class _WeightsAndBiases:
    def __init__(self, folder: Path, named: str, config: Mapping[str, Any]) -> None:
        # Its crash reports go to a host that the user has not named.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        entity, _, project = named.rpartition("/")
        # The id is kept with the logs, so a resume continues the same W&B run, and --overwrite starts another.
        if not (path := folder / "logs" / "wandb-id").exists():
            path.write_text(secrets.token_hex(6))
        try:
            self._run = wandb.init(
                entity or None,
                project,
                dir=folder / "logs",
                id=path.read_text().strip(),
                name=folder.resolve().name,
                config=dict(config),
                resume=None if os.environ.get("WANDB_MODE") == "offline" else "allow",
                reinit="create_new",
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise BadInput(
                f"--wandb cannot start ({error}); run wandb login, or set WANDB_MODE=offline"
            ) from None
        # W&B's built-in step cannot decrease, and ours does on a resume.
        self._run.define_metric("*", step_metric="step")

    def write(self, group: str, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **{f"{group}/{name}": value for name, value in metrics.items()}})

    def close(self) -> None:
        self._run.finish()


def check(wandb: str | None) -> None:
    """Raise if --wandb is set and the package is missing."""
    if wandb:
        extras.require("wandb", "--wandb")


def opened(
    folder: Path, wandb: str | None, config: Mapping[str, Any], purge_step: int | None = None
) -> list[Logger]:
    """Open a run's loggers. TensorBoard drops earlier events from `purge_step` on."""
    loggers: list[Logger] = [_TensorBoard(folder, purge_step)]
    return [*loggers, _WeightsAndBiases(folder, wandb, config)] if wandb else loggers

"""Metric loggers: TensorBoard always, and Weights & Biases if the user names a project."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from oarlock import extras
from oarlock.errors import BadInput


class Logger(Protocol):
    def write(self, group: str, step: int, metrics: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, folder: Path, purge_step: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / "logs", purge_step=purge_step, flush_secs=10)

    def write(self, group: str, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(f"{group}/{name}", value, step)

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, folder: Path, named: str, config: Mapping[str, Any]) -> None:
        # Its crash reports go to a host that the user has not named.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        entity, _, project = named.rpartition("/")
        # The id is kept with the logs, so a resume continues the same W&B run, and --overwrite starts another.
        if not (path := folder / "logs" / "wandb-id").exists():
            path.write_text(hashlib.sha256(os.urandom(16)).hexdigest()[:12])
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

"""A trainer that takes the built-in loop over steps of an earlier run again, and writes no weights on the way."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from oarlock.data.batch import Batch
from oarlock.training.trainer import Trainer


class Arrived(Exception):
    """Ends the loop. All ranks raise it together."""


class ReplayTrainer(Trainer):
    before_step: Callable[[Batch], None]
    """Gets each batch, once the callbacks and the validation of the step before are done."""
    named_callbacks: Sequence[Callable[..., object]] = ()
    last_step: float
    hands_over_to: Path | None = None
    """Where to leave a checkpoint at `last_step`, for a trainer with the settings of a later resume."""

    def batches(self, finished: Callable[[], bool]) -> Iterator[Batch]:
        for batch in super().batches(finished):
            self.before_step(batch)
            yield batch
            self._end_if_there()

    def save(self, path: Path, then: Callable[[], None] = lambda: None) -> None:
        self._end_if_there()
        if self.finished():
            raise Arrived
        self.settle()

    def export(self, *args: Any, **kwargs: Any) -> None:
        self.settle()

    def _end_if_there(self) -> None:
        if self.state.steps >= self.last_step:
            if self.hands_over_to:
                super().save(self.hands_over_to)
                self.checkpointer.wait()
            raise Arrived

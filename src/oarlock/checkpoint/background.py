"""Asynchronous checkpoints: copy the state to host memory, and write it in a thread while training continues."""

import copy
import threading
from collections.abc import Callable
from dataclasses import replace

from oarlock.checkpoint.save import Snapshot
from oarlock.shards import Part


def frozen(snapshot: Snapshot, pinned: bool) -> Snapshot:
    """Copy the shards that this rank owns to host memory, so that later steps cannot change them.

    With `pinned`, copies from a GPU only start: wait for its stream. torch keeps that memory for the next save.
    """

    def copies(parts: dict[str, Part]) -> dict[str, Part]:
        owned = {key: part for key, part in parts.items() if part.owned}
        return {
            key: replace(part, tensor=part.tensor.detach().to("cpu", non_blocking=pinned, copy=True))
            for key, part in owned.items()
        }

    model = replace(
        snapshot.model, parts=copies(snapshot.model.parts), extra=copy.deepcopy(snapshot.model.extra)
    )
    values, training = copy.deepcopy((snapshot.optimizer_values, snapshot.training))
    tensors = {kind: copies(parts) for kind, parts in snapshot.tensors.items()}
    return replace(snapshot, model=model, tensors=tensors, optimizer_values=values, training=training)


class Background:
    """Runs one save at a time in a thread. Its error is raised by the next `wait` or `check`."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._error = error

        # Not a daemon, so that a script's end waits for it.
        self._thread = threading.Thread(target=run, name="oarlock-save")
        self._thread.start()

    def check(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        self.check()

"""A run's callbacks: the task's own and then the caller's, with the state that they keep in checkpoints."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from oarlock.checkpoint import values
from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.save import Snapshot
from oarlock.comm.world import together
from oarlock.errors import BadInput, listing
from oarlock.parallel import callback_check
from oarlock.parallel.model import ParallelModel
from oarlock.task import Task
from oarlock.training.reports import RESERVED_NAMES, Report, as_float
from oarlock.training.state import Stateful

AnyCallback = Callable[..., object]
_KEY = "callbacks"


def of_task(task: Task) -> list[AnyCallback]:
    """A task that was written before `Task.callbacks` may use that name for something else."""
    method = task.callbacks
    if not callable(method) or "callbacks" in vars(task):
        return []
    made: Any = method() or ()
    callbacks = [made] if callable(made) else made
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise BadInput(
            f"{type(task).__name__}.callbacks() should return a list of what can be called as "
            f"callback(engine, report), not {made!r}"
        )
    return list(callbacks)


def _name_of(callback: AnyCallback) -> str:
    while isinstance(callback, partial):
        callback = callback.func
    return str(getattr(callback, "__name__", type(callback).__name__))


def _has_state(callback: AnyCallback) -> bool:
    return all(callable(getattr(callback, name, None)) for name in ("state_dict", "load_state_dict"))


class Callbacks(Stateful):
    """A checkpoint lists them by name, each with the states that the ranks had. It is never a source of code."""

    def __init__(self, task: Task, model: ParallelModel) -> None:
        self._model, self._world = model, model.mesh.world
        self._callbacks: dict[str, Any] = {}
        self._names: Counter[str] = Counter()
        self._first_states: dict[str, Any] = {}
        self._unclaimed: dict[str, list[Any]] = {}
        """What the loaded checkpoint has of callbacks that have not been added."""
        self._calls = 0
        self.is_paused = False
        self._add(of_task(task))

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def _add(self, callbacks: Sequence[AnyCallback]) -> None:
        for callback in callbacks:
            self._names[name := _name_of(callback)] += 1
            key = name if self._names[name] == 1 else f"{name} #{self._names[name]}"
            self._callbacks[key] = callback
            if _has_state(callback):
                self._first_states[key] = self._state_of(key)
            elif hasattr(callback, "state_dict") or hasattr(callback, "load_state_dict"):
                self._world.say_once(
                    f"warning: the callback {key} needs both state_dict() and load_state_dict() to keep its state"
                )

    def add(self, callbacks: Sequence[AnyCallback]) -> None:
        """Add all of the caller's, and give them the state that the run has resumed."""
        self._add(callbacks)
        self._hand_over()
        if self._unclaimed:
            self._world.say(
                f"warning: the run had the callback {listing(self._unclaimed)}, and goes on without; to keep it, "
                "resume with the same callbacks"
            )
        self._unclaimed = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within it, a validation is only a question, which no callback or schedule reacts to."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def call(self, engine: object, report: Report) -> None:
        if not self._callbacks:
            return
        self._calls += 1
        is_early = self._calls <= 2 or report.split == "val"
        with self.paused(), callback_check.checked(self._model, is_early):
            for callback in self._callbacks.values():
                callback(engine, report)
        for name, value in report.metrics.items():
            if not isinstance(name, str) or name in RESERVED_NAMES:
                raise BadInput(f"a callback adds the metric {name!r}, which Oarlock cannot report; rename it")
            report.metrics[name] = as_float(value, f"a callback set the metric {name} to")

    def _state_of(self, key: str) -> Any:
        state, owner = self._callbacks[key].state_dict(), f"the state of the callback {key}"
        try:
            return values.encode(state, owner)
        except RuntimeError as error:
            raise BadInput(
                f"{owner} cannot be saved ({str(error).splitlines()[0][:100]}); keep plain tensors in it, "
                "not a sharded model's"
            ) from None

    def save(self, snapshot: Snapshot) -> None:
        """No state for a callback without any, one if the ranks agree, and otherwise each rank's."""
        stored = {key: list[Any]() for key in self._callbacks}
        everyone = self._world.everyone
        for key in self._first_states:
            first, *others = together(everyone, partial(self._state_of, key))
            stored[key] = [first] if all(each == first for each in others) else [first, *others]
        if stored := stored | self._unclaimed:
            snapshot.training[_KEY] = stored

    def load(self, checkpoint: Checkpoint) -> None:
        self._unclaimed = dict(checkpoint.training.get(_KEY, {}))
        self._hand_over()

    def _hand_over(self) -> None:
        for key, callback in self._callbacks.items():
            if not ((states := self._unclaimed.pop(key, None)) and _has_state(callback)):
                continue
            if len(states) not in (1, self._world.size):
                self._world.say_once(
                    f"warning: the {len(states)} ranks had different states of the callback {key}, and all now "
                    "have the first's"
                )
            own = states[self._world.rank if len(states) == self._world.size else 0]
            callback.load_state_dict(values.decode(own))

    def reset(self) -> None:
        for key, state in self._first_states.items():
            self._callbacks[key].load_state_dict(values.decode(state))

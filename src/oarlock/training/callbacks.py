"""A run's callbacks: the task's own and then the caller's, with the state that they keep in checkpoints."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import PurePath
from typing import Any

from oarlock.checkpoint import values
from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.save import Snapshot
from oarlock.comm.world import together
from oarlock.errors import BadInput, listing
from oarlock.parallel import callback_check
from oarlock.parallel.model import ParallelModel
from oarlock.task import Task
from oarlock.training import task_hooks
from oarlock.training.reports import RESERVED_NAMES, Report, as_float
from oarlock.training.state import Stateful

AnyCallback = Callable[..., object]
_KEY = "callbacks"


def _of_task(task: Task, say: Callable[[str], None]) -> list[AnyCallback]:
    """The task's own callbacks. An older task may use that name for something else."""
    made = task_hooks.of(task, "callbacks")() or ()
    callbacks = [made] if callable(made) else made
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        say(
            f"warning: Oarlock does not call what {type(task).__name__}.callbacks() returns, {made!r:.80}, which "
            "is not a list of what can be called as callback(engine, report)"
        )
        return []
    return list(callbacks)


def _likeness(callback: Any) -> list[Any]:
    """What two callbacks share if the same code made them from the same plain values."""
    if isinstance(callback, partial):
        kind, held = _likeness(callback.func), [*callback.args, *callback.keywords.values()]
    elif inspect.ismethod(callback):
        kind, held = [callback.__func__, _likeness(callback.__self__)], []
    elif inspect.isfunction(callback):
        kind, held = [callback.__code__], [*(callback.__defaults__ or ())]
        with suppress(ValueError):  # a cell may be empty yet
            held += [cell.cell_contents for cell in callback.__closure__ or ()]
    else:
        kind, held = [type(callback)], [*getattr(callback, "__dict__", {}).values()]
    return [*kind, *(each for each in held if isinstance(each, str | int | float | PurePath))]


def _name_of(callback: AnyCallback) -> str:
    while isinstance(callback, partial):
        callback = callback.func
    return str(getattr(callback, "__name__", type(callback).__name__))


def _has_state(callback: AnyCallback) -> bool:
    return all(callable(getattr(callback, name, None)) for name in ("state_dict", "load_state_dict"))


class Callbacks(Stateful):
    """Calls the callbacks, and saves their states by name. No code is ever loaded from a checkpoint."""

    def __init__(self, task: Task, model: ParallelModel) -> None:
        self._model, self._world = model, model.mesh.world
        self._callbacks: dict[str, Any] = {}
        self._loaded: dict[str, list[Any]] = {}
        self._first_states: dict[str, Any] = {}
        self._unclaimed: dict[str, list[Any]] = {}
        """What the loaded checkpoint has of callbacks that have not been added."""
        self._calls = 0
        self.is_paused = False
        self._of_task = [(each, _likeness(each)) for each in _of_task(task, self._world.say_once)]
        self._set([each for each, _ in self._of_task])

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def _set(self, callbacks: Sequence[AnyCallback]) -> None:
        self._callbacks, self._first_states, names = {}, {}, Counter[str]()
        for callback in callbacks:
            names[name := _name_of(callback)] += 1
            key = name if names[name] == 1 else f"{name} #{names[name]}"
            self._callbacks[key] = callback
            if _has_state(callback):
                self._first_states[key] = self._state_of(key)
            elif hasattr(callback, "state_dict") or hasattr(callback, "load_state_dict"):
                self._world.say_once(
                    f"warning: the callback {key} needs both state_dict() and load_state_dict() to keep its state"
                )

    def add(self, callbacks: Sequence[AnyCallback]) -> None:
        """Add all of the caller's, and give them the state that the run has resumed.

        With `train(task, callbacks=task.callbacks())` each is called once.
        """
        given = [*map(_likeness, callbacks)]
        own = [
            each
            for each, likeness in self._of_task
            if likeness not in given and not any(each is other for other in callbacks)
        ]
        self._set([*own, *callbacks])
        self._unclaimed = dict(self._loaded)
        self._hand_over()
        if self._unclaimed:
            self._world.say(
                f"warning: the run had the callback {listing(self._unclaimed)}, and continues without; to keep it, "
                "resume with the same callbacks"
            )
        self._unclaimed = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within it, no callback or schedule reacts to a validation."""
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

    def _state_of(self, key: str) -> list[Any]:
        """A list with the state, or an empty one: a `state_dict()` may be meant for the user's own `torch.save`."""
        try:
            return [values.encode(self._callbacks[key].state_dict(), "it")]
        except (BadInput, RuntimeError, TypeError, AttributeError) as error:
            self._world.say_once(
                f"warning: checkpoints lack the state of the callback {key}, so a resume resets it: "
                f"{str(error).splitlines()[0][:200]}"
            )
            return []

    def save(self, snapshot: Snapshot) -> None:
        """Save each callback's state: once if the ranks agree, and otherwise for each rank."""
        stored = {key: list[Any]() for key in self._callbacks}
        everyone = self._world.everyone
        for key in self._first_states:
            states = together(everyone, partial(self._state_of, key))
            if all(states):
                stored[key] = (
                    states[0] if all(each == states[0] for each in states) else [each[0] for each in states]
                )
        if stored := stored | self._unclaimed:
            snapshot.training[_KEY] = stored

    def load(self, checkpoint: Checkpoint) -> None:
        self._loaded = checkpoint.training.get(_KEY, {})
        self._unclaimed = dict(self._loaded)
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
        for key, states in self._first_states.items():
            if states:
                self._callbacks[key].load_state_dict(values.decode(states[0]))

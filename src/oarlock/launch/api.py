"""`oarlock.train`, `evaluate` and `predict`: complete jobs, from Python or the command line.

This runs in the caller's process. It resolves the task and the settings, and hands a function to the launcher.
"""

import os
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from oarlock.checkpoint import weights
from oarlock.comm import host
from oarlock.compat.deepspeed import config
from oarlock.config import files
from oarlock.config.resolve import checked, flag, layered, names, only
from oarlock.config.training import NOT_FOR_EVALUATION, OF_EVALUATION, Settings, Values
from oarlock.errors import BadInput
from oarlock.launch import entry_points, launcher, task_loading
from oarlock.launch.elastic import agent
from oarlock.launch.task_loading import BUILT_IN, TaskSource
from oarlock.task import Task, own_parts
from oarlock.training import checkpointer
from oarlock.training.logging import loggers
from oarlock.training.loop import Callback
from oarlock.training.reports import Report, Result

Named = Task | type[Task] | str | os.PathLike[str]
_FOR_EVALUATION = names(*OF_EVALUATION) - set(NOT_FOR_EVALUATION)


def train(task: Named, /, *, callbacks: Iterable[Callback] = (), **settings: Any) -> Result:
    """Train a task to the end, starting any ranks that it needs. `task` is a Task, its class, or anything that
    `oarlock train` takes.

    Each callback is called on every rank as `callback(engine, report)`, after each step and evaluation.
    """
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    for callback in callbacks:
        if not callable(callback):
            raise BadInput(f"a callback is called as callback(engine, report), and {callback!r} cannot be")
    # Loading the task may make the first tensor.
    host.ask_for_huge_pages()
    source, from_file = resolve(task)
    explicit = with_files(layered(from_file, checked(settings)), source)
    loggers.check(explicit.get("wandb"))
    result = on_ranks(
        partial(entry_points.train, source, explicit, callbacks),
        source,
        explicit,
        None if callbacks else ["train", source.named],
    )
    validation = result["validation"] and Report(**result["validation"])
    return Result(Path(result["output_dir"]), result["steps"], validation, result["stopped"])


def _for_evaluation(task: Named, settings: Values) -> tuple[TaskSource, Values]:
    """The task and the settings that apply to an evaluation. Others are ignored in a file, and refused as flags."""
    flags = checked(settings)
    if unused := flags.keys() - _FOR_EVALUATION:
        raise BadInput(f"{flag(min(unused))} has no meaning in an evaluation; leave it out")
    source, from_file = resolve(task)
    return source, layered(only(from_file, _FOR_EVALUATION), flags)


def evaluate(task: Named, checkpoint: str | os.PathLike[str], /, **settings: Any) -> Report:
    """Score a checkpoint, a run's newest one, or a weights file, on the task's validation data."""
    source, explicit = _for_evaluation(task, settings)
    work = partial(entry_points.evaluate, source, explicit, Path(checkpoint))
    return Report(**on_ranks(work, source, explicit, ["eval", source.named, checkpoint]))


def predict(task: Named, checkpoint: Path, split: str, output: Path, settings: Values) -> int:
    """Write the predictions for a split, and return the number of its samples."""
    source, explicit = _for_evaluation(task, settings)
    work = partial(entry_points.predict, source, explicit, checkpoint, split, output)
    words = ["predict", source.named, checkpoint, f"--split={split}", f"--output={output}"]
    return int(on_ranks(work, source, explicit, words))


def built_in_task_of(named: str, command: str) -> tuple[str, Path]:
    """The built-in task that the checkpoint at `named` was trained with, and its path, for a command given no task.

    Only a built-in task is looked up this way, because opening data must never import code.
    """
    path = Path(named)
    if not path.exists() or path.suffix in (".py", *files.SUFFIXES):
        raise BadInput(
            f"say which weights to use: oarlock {command} TASK CHECKPOINT ({named} is not a checkpoint)"
        )
    checkpoint = checkpointer.describing(weights.locate(path, say))
    name = checkpoint.training["task"] if checkpoint else None
    for built_in, spec in BUILT_IN.items():
        if spec.endswith(f":{name}") and checkpoint and checkpoint.training["built_in"]:
            return built_in, path
    raise BadInput(f"name the task too: oarlock {command} FILE.py:{name or 'Class'} {shlex.quote(named)}")


def is_first_rank() -> bool:
    """Whether this process should print the job's results: not another rank, nor a launcher that `--hosts` started."""
    return os.environ.get("RANK", "0") == "0" and agent.OWNED not in os.environ


def say(remark: str) -> None:
    print(f"oarlock: {remark}", file=sys.stderr)


def resolve(
    task: Named, kind: type[Settings] = Settings, kinds: tuple[type[Any], ...] = (Task,)
) -> tuple[TaskSource, Values]:
    """The task and, if `task` is a settings file, that file's settings."""
    named = os.fspath(task) if isinstance(task, os.PathLike) else task
    if isinstance(named, str) and named.lower().endswith(files.SUFFIXES):
        return task_loading.from_file(Path(named).expanduser(), kind, kinds)
    return TaskSource(named, kinds), {}


def with_files(explicit: Values, source: TaskSource, ranks: int | None = None) -> Values:
    """Replace `--deepspeed` with the settings that its file means, so that ranks and other hosts need not read it."""
    count = partial(launcher.planned_ranks, explicit) if ranks is None else lambda: ranks
    return config.expanded(
        explicit, count, own_parts(source.task_class()), say if is_first_rank() else lambda _: None
    )


def on_ranks(
    work: Callable[[], Any], source: TaskSource, explicit: Values, words: Sequence[Any] | None = None
) -> Any:
    """Check the task and its arguments, run `work` on every rank, and return the first rank's result.

    `words` is the subcommand with its positional arguments, from which `--hosts` builds the command for other
    hosts.
    """
    # Importing the task here finds mistakes before any rank starts, and forked ranks share its modules.
    source.task_class()
    source.arguments(explicit)
    return launcher.start(
        work, explicit, list(map(str, words)) if words and isinstance(source.named, str) else None
    )

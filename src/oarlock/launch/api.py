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

from oarlock.comm import host
from oarlock.compat import lightning
from oarlock.compat.deepspeed import config
from oarlock.config import files
from oarlock.config.resolve import checked, flag, layered, names, only
from oarlock.config.training import NOT_FOR_EVALUATION, OF_EVALUATION, Settings, Values
from oarlock.errors import BadInput, suggest
from oarlock.launch import (
    callback_loading,
    entry_points,
    import_guard,
    launcher,
    remembered,
    scoring,
    task_loading,
)
from oarlock.launch.elastic import agent
from oarlock.launch.scoring import Choice
from oarlock.launch.task_loading import BUILT_IN, TaskSource
from oarlock.task import Task, own_parts
from oarlock.training import run_folder
from oarlock.training.logging import loggers
from oarlock.training.logging.metrics_log import result_of
from oarlock.training.loop import Callback
from oarlock.training.reports import Report, Result

StrPath = str | os.PathLike[str]
Named = Task | type[Task] | StrPath
_FOR_EVALUATION = names(*OF_EVALUATION) - set(NOT_FOR_EVALUATION)


def train(
    task: Named | None = None,
    /,
    *,
    callbacks: Iterable[Callback | str] | Callback | str = (),
    **settings: Any,
) -> Result:
    """Train a task to the end, starting any ranks that it needs. `task` is a Task, its class, or anything that
    `oarlock train` takes. To resume, the run's folder is enough.

    Each callback is called on every rank as `callback(engine, report)`, after each step and evaluation.
    It may be named as `file.py:name`.
    """
    specs, objects = callback_loading.split(callbacks)
    # Loading the task may make the first tensor.
    host.ask_for_huge_pages()
    source, explicit, named = _to_train(task, checked(settings | {"callbacks": specs}))
    with import_guard.released():
        explicit = with_files(explicit, source)
        callback_loading.named(explicit)  # finds mistakes before any rank starts
    loggers.check(explicit.get("wandb"))
    result = on_ranks(
        partial(entry_points.train, source, explicit, objects),
        source,
        explicit,
        None if objects else ["train", *named],
    )
    return result_of(result)


def _to_train(task: Named | None, flags: Values) -> tuple[TaskSource, Values, list[Any]]:
    """The task, the settings, and the words that name the task to other hosts."""
    resume, output_dir = flags.get("resume", False), flags.get("output_dir")
    if remembered.names_weights(task):
        path = Path(str(task)).expanduser()
        if resume is not True:
            raise BadInput(
                f"{task} is not a task; to continue with a run, give oarlock train --resume {shlex.quote(str(task))}"
            )
        task, resume = None, path
        flags = flags | ({"resume": path} if output_dir or not _is_run(path) else {"output_dir": path})
    earlier = resume if isinstance(resume, Path) else output_dir if resume and _is_run(output_dir) else None
    if task is None and earlier and earlier.exists():
        if remembered.is_federation(earlier):
            raise BadInput(
                f"{earlier} is a federation's folder; the same oarlock fed command continues with it"
            )
        return remembered.Run.at(earlier).task_source("oarlock train {task} --resume {run}"), flags, []
    source, from_file = resolve("digits" if task is None else task)
    return source, layered(from_file, flags), [source.named]


def _is_run(path: Path | None) -> bool:
    return path is not None and (path / run_folder.CONFIG).is_file()


def _for_evaluation(
    command: str, task: Named, checkpoint: StrPath | None, best: bool, settings: Values
) -> tuple[TaskSource, Values, Choice | None, list[Any]]:
    """The task, its settings, the weights, and the command for other hosts.

    Settings that have no meaning in an evaluation are ignored in a file, and refused as flags.
    """
    flags = checked(settings)
    if unused := flags.keys() - _FOR_EVALUATION:
        raise BadInput(f"{flag(min(unused))} has no meaning in an evaluation; leave it out")
    switches = ["--best"] if best else []
    if checkpoint is None and remembered.names_weights(task):
        run = remembered.Run.at(Path(str(task)).expanduser())
        source = run.task_source(f"oarlock {command} {{task}} {{run}}")
        return source, flags, Choice(run.path, best), [command, run.path, *switches]
    if checkpoint is None and isinstance(task, str | os.PathLike) and not _could_be_a_task(str(task)):
        raise BadInput(f"{task} is neither a task nor a run that exists{suggest(str(task), BUILT_IN)}")
    if checkpoint is None and (best or command == "predict"):
        raise BadInput(
            f"say which weights to use: oarlock {command} RUN, or oarlock {command} TASK CHECKPOINT"
        )
    if checkpoint is not None and remembered.names_weights(task) and not _could_be_a_task(str(task)):
        _refuse_data_beside_a_run(command, str(task), os.fspath(checkpoint))
    source, from_file = resolve(task)
    choice = None if checkpoint is None else Choice(Path(checkpoint).expanduser(), best)
    words = [command, source.named, *([choice.path] if choice else []), *switches]
    return source, layered(only(from_file, _FOR_EVALUATION), flags), choice, words


def _refuse_data_beside_a_run(command: str, *paths: str) -> None:
    """Advise --data-dir for `predict RUN new.csv`, which is many users' first guess."""
    for run, data in (paths, paths[::-1]):
        if remembered.Run.at(Path(run).expanduser()).recipe:
            advice = shlex.join(["oarlock", command, run, "--data-dir", data])
            raise BadInput(f"{run} is a run, which needs no task; if {data} is the data, use {advice}")


def _could_be_a_task(named: str) -> bool:
    return named in BUILT_IN or ":" in named or named.lower().endswith((".py", *files.SUFFIXES))


def evaluate(
    task: Named,
    checkpoint: StrPath | None = None,
    /,
    *,
    split: str = "val",
    best: bool = False,
    **settings: Any,
) -> Report:
    """Evaluate a checkpoint, a run's newest or `best` weights, or a weights file, on one of the task's splits.

    A run's folder alone will do for `task`. A task without a checkpoint is evaluated untrained, as a baseline.
    """
    source, explicit, choice, words = _for_evaluation("eval", task, checkpoint, best, settings)
    work = partial(scoring.evaluate, source, explicit, choice, split)
    return Report(**on_ranks(work, source, explicit, [*words, f"--split={split}"]))


def predict(
    task: Named,
    checkpoint: StrPath | None = None,
    /,
    *,
    split: str | None = None,
    best: bool = False,
    output: StrPath | None = None,
    **settings: Any,
) -> Any:
    """Return the task's `predictions` for each sample, in order. A run's folder alone will do for `task`.

    `data_dir` may hold new, unlabelled data. With `output`, a .csv, .jsonl or .safetensors file, they are written
    there, and their number is returned.
    """
    source, explicit, choice, words = _for_evaluation("predict", task, checkpoint, best, settings)
    assert choice
    if output is None and (several := explicit.keys() & {"hosts", "hostfile", "nnodes", "max_restarts"}):
        raise BadInput(f"with {min(several)}, predictions go to a file; name one as output")
    path = None if output is None else Path(output).expanduser()
    work = partial(scoring.predict, source, explicit, choice, split, path)
    result = on_ranks(
        work, source, explicit, [*words, *([f"--split={split}"] if split else []), f"--output={path}"]
    )
    return int(result) if path else scoring.decoded(result)


def is_first_rank() -> bool:
    """Whether this process should print the job's results: not another rank, nor a launcher that `--hosts` started."""
    return os.environ.get("RANK", "0") == "0" and agent.OWNED not in os.environ


def say(notice: str) -> None:
    print(f"oarlock: {notice}", file=sys.stderr)


def resolve(
    task: Named, kind: type[Settings] = Settings, kinds: tuple[type[Any], ...] = (Task,)
) -> tuple[TaskSource, Values]:
    """The task and, if `task` is a settings file, that file's settings."""
    named = os.fspath(task) if isinstance(task, os.PathLike) else task
    if isinstance(named, str) and named.lower().endswith(files.SUFFIXES):
        return task_loading.from_file(Path(named).expanduser(), kind, kinds)
    return TaskSource(named if isinstance(named, type) else lightning.as_task(named), kinds), {}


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
    with import_guard.released():
        # Importing the task here finds mistakes before any rank starts, and forked ranks share its modules.
        source.task_class()
        source.arguments(explicit)
        return launcher.start(
            work, explicit, list(map(str, words)) if words and isinstance(source.named, str) else None
        )

"""Resolve what the user named in a `fed` command: the task, the settings and any custom aggregator."""

import os
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from oarlock.compat.fedml import config
from oarlock.compat.fedml import files as fedml_files
from oarlock.config import federation, files
from oarlock.config.federation import FederationSettings
from oarlock.config.resolve import checked, flag, layered, only
from oarlock.config.training import Values
from oarlock.errors import BadInput
from oarlock.federation.array_silo import ArraySilo
from oarlock.federation.fedml import classes
from oarlock.federation.strategies.base import Aggregator
from oarlock.launch import api, task_loading
from oarlock.launch.task_loading import TaskSource
from oarlock.task import Task

Named = Task | ArraySilo | type[Task] | type[ArraySilo] | str | os.PathLike[str]
_ANY_SIDE = federation.FOR_SERVE | federation.FOR_JOIN | federation.FOR_SIMULATE


def _refuse(name: str, command: str) -> BadInput:
    """The error for a setting that belongs to another command, with advice on where it goes."""
    if name in ("epochs", "steps"):
        advice = f"give the coordinator --rounds and --local-{name}"
    elif name in federation.BY_RANKS:
        advice = "silos differ in their ranks, so give the coordinator --batch-size and --lr"
    elif name in federation.NOT_FEDERATED:
        advice = federation.NOT_FEDERATED[name]
    elif name == "resume":
        advice = "the same command, with the same folder, resumes by itself"
    elif command == "mpi":
        several = name in federation.FOR_JOIN
        advice = (
            "each rank is a silo of one process; use fed join for larger ones" if several else "leave it out"
        )
    elif name in federation.FOR_SERVE and command == "join":
        advice = "the coordinator decides it"
    else:
        advice = "each silo decides it, in fed join" if name in federation.FOR_JOIN else "leave it out"
    return BadInput(f"{flag(name)} is not a setting of fed {command}; {advice}")


def resolve(
    task: Named | None, flags: Mapping[str, Any], allowed: Set[str], command: str
) -> tuple[TaskSource, Values]:
    """Find the task, and merge the flags with any settings, FedML or DeepSpeed file.

    A flag that is not `allowed` is an error. One file can serve both sides, so keys in it that are for the other
    side are only reported.
    """
    explicit = checked(flags, kind=FederationSettings)
    if "cf" not in explicit and _is_fedml_file(task):
        task, explicit = None, explicit | {"cf": Path(str(task)).expanduser()}
    if command == "join" and "rank" in explicit:
        allowed = {*allowed, *federation.OF_PARTITIONS}
    if command == "join" and is_users(explicit.get("algorithm", "")):
        allowed = {*allowed, "algorithm"}
    if misplaced := explicit.keys() - allowed:
        raise _refuse(min(misplaced), command)
    if explicit.get("rank", 0) > 0 and command == "serve":
        raise BadInput("the coordinator is --rank 0; silos take the other ranks, in fed join")
    task, foreign = _of_fedml(task, explicit, command)
    if task is None:
        raise BadInput(
            "name the task: a built-in one, file.py:Class, a settings file, or a FedML file with --cf"
        )
    source, from_file = api.resolve(task, FederationSettings, (Task, ArraySilo))  # type: ignore[arg-type]
    if misplaced := from_file.keys() - _ANY_SIDE:
        raise _refuse(min(misplaced), command)
    source.task_class()
    from_file = layered(foreign, from_file)
    if "deepspeed" in (both := layered(from_file, explicit)):
        # The file's batch is that of a silo of one rank, unless it states the global batch size.
        from_file = layered(from_file, api.with_files(both, source, ranks=1))
        explicit = {name: value for name, value in explicit.items() if name not in ("deepspeed", "layout")}
        from_file.pop("deepspeed", None)
    if command == "join" and is_users(from_file.get("algorithm", "")):
        allowed = {*allowed, "algorithm"}
    if (others := sorted(from_file.keys() - allowed)) and api.is_first_rank():
        named = explicit.get("cf") or both.get("deepspeed") or task
        api.say(
            f"{', '.join(others)} in {named} {'are' if others[1:] else 'is'} not for fed {command}, and not used here"
        )
    values = layered(only(from_file, frozenset(allowed)), explicit)
    if isinstance(values.get("silos"), str) and command != "simulate":
        raise BadInput(f"only fed simulate takes names in --silos; give fed {command} their number")
    for role in ("trainer", "aggregator"):
        if role in values and not issubclass(source.task_class(), Task):
            raise BadInput(f"--{role} needs a Task, for its model and data; an ArraySilo trains by itself")
        if role in values:
            classes.find(role, values[role])
    return source, values


def filled(values: Values, **words: object) -> Values:
    """Fill in placeholders, such as {silo}, in `--data-dir` and `--set`."""

    def fill(value: Any) -> Any:
        if isinstance(value, str | Path):
            for key, word in words.items():
                value = type(value)(str(value).replace(f"{{{key}}}", str(word)))
        return value

    return values | {
        name: {key: fill(each) for key, each in value.items()} if name == "set" else fill(value)
        for name, value in only(values, {"set", "data_dir"}).items()
    }


def _is_fedml_file(task: Named | None) -> bool:
    named = os.fspath(task) if isinstance(task, str | os.PathLike) else ""
    return named.lower().endswith(files.SUFFIXES) and fedml_files.is_one(Path(named).expanduser())


def _of_fedml(task: Named | None, explicit: Values, command: str) -> tuple[Named | None, Values]:
    """The task and the settings that a FedML configuration gives, if there is one."""
    if "cf" not in explicit:
        if "rank" in explicit and command == "serve":
            raise BadInput("--rank applies to a FedML file; add --cf, or leave it out")
        return task or ("digits" if command == "simulate" else None), {}
    if command == "join" and not explicit.get("rank") and (task is None or "rank" in explicit):
        raise BadInput("a FedML file needs this silo's place in it; add --rank 1, 2 and so on")
    rank = explicit.get("rank", 0 if command == "serve" else None)
    # The coordinator cannot know whether the silos have a trainer. Those without one refuse what is left.
    own_keys = command == "serve" or bool(explicit.keys() & {"trainer", "aggregator"})
    conversion = config.read(explicit["cf"], rank, task is not None, "trainer" in explicit, own_keys)
    values = dict(conversion.values)
    if task is not None and command == "join":
        conversion.remarks.append(
            "this silo trains on all of its task's data; --partitions and --silos would divide it"
        )
        values = {name: value for name, value in values.items() if name not in federation.OF_PARTITIONS}
    if api.is_first_rank():
        for remark in conversion.remarks:
            api.say(remark)
    return task or conversion.task, values


def split_off_aggregator(flags: dict[str, Any]) -> tuple[dict[str, Any], Aggregator | None]:
    """Take an `Aggregator` object out of `algorithm`, where Python callers may put it.

    It cannot be stored as a setting.
    """
    if isinstance(named := flags.get("algorithm"), str | None):
        return flags, None
    return flags | {"algorithm": None}, own_aggregator(named)


def is_users(algorithm: str) -> bool:
    return ":" in algorithm or algorithm.endswith(".py")


def own_aggregator(named: Any) -> Aggregator | None:
    """Make the user's `Aggregator` from file.py:Class, a class or an instance. None for a built-in algorithm's name."""
    if isinstance(named, str) and not is_users(named):
        return None
    found = task_loading.find(named, (Aggregator,)) if isinstance(named, str) else named
    try:
        made = found() if isinstance(found, type) and issubclass(found, Aggregator) else found
    except TypeError as error:
        raise BadInput(f"{named} cannot be made without arguments ({error}); give them defaults") from None
    if not isinstance(made, Aggregator):
        raise BadInput(
            f"{named!r} is not an algorithm's name, nor a subclass of oarlock.fed.Strategy or Aggregator"
        )
    return made

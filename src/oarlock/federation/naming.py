"""From what the user named on either side to a task, its settings, and an aggregator."""

import os
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

from oarlock import federation_settings
from oarlock import settings as definitions
from oarlock.errors import BadInput
from oarlock.federation.algorithms import Aggregator
from oarlock.federation.array_silo import ArraySilo
from oarlock.federation_settings import FederationSettings
from oarlock.launch import jobs, task_loading
from oarlock.launch.task_loading import TaskSource
from oarlock.settings import Values
from oarlock.task import Task

Named = Task | ArraySilo | type[Task] | type[ArraySilo] | str | os.PathLike[str]
_ANY_SIDE = federation_settings.FOR_SERVE | federation_settings.FOR_JOIN | federation_settings.FOR_SIMULATE


def _refuse(name: str, command: str) -> BadInput:
    if name in ("epochs", "steps"):
        advice = f"give the coordinator --rounds and --local-{name}"
    elif name in federation_settings.BY_RANKS:
        advice = "silos differ in their ranks, so give the coordinator --batch-size and --lr"
    elif name == "resume":
        advice = "the same command, with the same folder, goes on by itself"
    elif command == "mpi":
        several = name in federation_settings.FOR_JOIN
        advice = (
            "each rank is a silo of one process; use fed join for larger ones" if several else "leave it out"
        )
    elif name in federation_settings.FOR_SERVE:
        advice = "the coordinator decides it"
    else:
        advice = (
            "each silo decides it, in fed join" if name in federation_settings.FOR_JOIN else "leave it out"
        )
    return BadInput(f"{definitions.flag(name)} is not a setting of fed {command}; {advice}")


def resolve(
    task: Named, flags: Mapping[str, Any], allowed: Set[str], command: str
) -> tuple[TaskSource, Values]:
    """One settings file can serve both sides: each takes its own keys, and names the others."""
    given = definitions.checked(flags, kind=FederationSettings)
    source, from_file = jobs.resolve(task, FederationSettings)  # type: ignore[arg-type]
    for name in sorted((given.keys() - allowed) | (from_file.keys() - _ANY_SIDE)):
        raise _refuse(name, command)
    if (others := sorted(from_file.keys() - allowed)) and jobs.is_first_rank():
        jobs.say(
            f"{', '.join(others)} in {task} {'are' if others[1:] else 'is'} not for fed {command}, and not used here"
        )
    source = replace(source, kinds=(Task, ArraySilo))
    source.task_class()
    return source, definitions.layered(definitions.only(from_file, frozenset(allowed)), given)


def own_aggregator(named: Any) -> Aggregator | None:
    """None for a built-in algorithm's name."""
    if isinstance(named, str) and ":" not in named and not named.endswith(".py"):
        return None
    found = task_loading.find(named, (Aggregator,)) if isinstance(named, str) else named
    try:
        made = found() if isinstance(found, type) and issubclass(found, Aggregator) else found
    except TypeError as error:
        raise BadInput(f"{named} cannot be made without arguments ({error}); give them defaults") from None
    if not isinstance(made, Aggregator):
        raise BadInput(f"{named!r} is not an algorithm's name, nor a subclass of oarlock.fed.Aggregator")
    return made

"""`oarlock fed mpi`: run the coordinator and all silos under one mpirun."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from oarlock.comm import host, schedulers
from oarlock.config import resolve
from oarlock.config.federation import FOR_MPI, FOR_SERVE, OF_MPI_SILOS, SHARED, FederationSettings
from oarlock.config.training import Values
from oarlock.errors import BadInput, listing
from oarlock.federation import naming
from oarlock.federation.array_silo import ArraySilo
from oarlock.federation.coordinator import page, run_settings, run_setup
from oarlock.federation.coordinator.auth import Authenticator
from oarlock.federation.coordinator.sessions import Members
from oarlock.federation.coordinator.store import Store
from oarlock.federation.partitions import Partition
from oarlock.federation.pki import membership
from oarlock.federation.silo import join
from oarlock.federation.strategies.base import Aggregator
from oarlock.federation.transport.mpi.client import BRIEFING, MpiConnection, MpiTransport
from oarlock.federation.transport.mpi.ranks import Ranks
from oarlock.federation.transport.mpi.server import MpiServer
from oarlock.launch import api
from oarlock.launch.task_loading import TaskSource
from oarlock.training import run_folder
from oarlock.training.reports import Result

_PLACEHOLDERS = ("{silo}", "{rank}")
_OF_DATA = frozenset({"set", "data_dir"})


def mpi(task: naming.Named | None = None, /, **settings: Any) -> Result | None:
    """Run a federation under mpirun: call it on every rank. Rank 0 coordinates and gets the result.

    An error on any rank ends all processes.
    """
    ranks = Ranks()
    with ranks.together(), schedulers.standing_alone():
        flags, own = naming.split_off_aggregator(settings)
        source, explicit = naming.resolve(task, flags, FOR_MPI, "mpi")
        if "partition" in explicit and issubclass(source.task_class(), ArraySilo):
            raise BadInput("--partition divides a Task's dataset; give an ArraySilo --set KEY={silo}")
        if explicit.get("silos", ranks.size - 1) != ranks.size - 1:
            raise BadInput(
                f"{explicit['silos']} silos and the coordinator need mpirun -n {explicit['silos'] + 1}"
            )
        if ranks.rank == 0:
            return _coordinate(ranks, source, explicit, own)
        _be_silo(ranks, source, explicit, own)
        return None


def _filled(explicit: Values, ranks: Ranks) -> Values:
    return naming.filled(explicit, silo=ranks.name, rank=ranks.rank)


def _as_json(explicit: Values) -> Values:
    return resolve.as_json(explicit, FederationSettings)


def _roster(folder: Path, silos: list[str]) -> membership.Roster:
    """Open the federation in `folder`, or create it. Its silos must be this job's ranks."""
    if not (folder / membership.ROSTER).exists():
        if folder.is_file() or any(folder.glob("*")):
            raise BadInput(f"{folder} holds other files than a federation's; choose another --output-dir")
        membership.init(folder, silos)
    roster = membership.Roster(folder)
    if (members := roster.expected()) != silos:
        raise BadInput(
            f"the federation in {folder} has the silos {listing(members)}, and these ranks are {listing(silos)}; "
            "start as many ranks as before, or choose another --output-dir"
        )
    return roster


def _coordinate(ranks: Ranks, source: TaskSource, explicit: Values, own: Aggregator | None) -> Result:
    if any(mark in str(explicit.get("output_dir")) for mark in _PLACEHOLDERS):
        raise BadInput("--output-dir takes no placeholder; each silo gets a folder of its own in it")
    folder = run_folder.choose(f"fed-{source.task_class().__name__}", explicit.get("output_dir"), False)
    mine = resolve.only(_filled(explicit, ranks), FOR_SERVE | {"partition"})
    choice = run_settings.choose(folder, source, mine, own)
    was_undivided = choice.continued and "partition" not in choice.continued.settings
    if was_undivided and "partition" in explicit and Store(folder).rounds_closed():
        raise BadInput(
            f"the run in {folder} began without --partition; keep that, or choose another --output-dir"
        )
    roster = _roster(folder, ranks.names[1:])
    briefing = {
        "folder": str(folder.absolute()),
        "given": _as_json(resolve.only(explicit, FOR_MPI - _OF_DATA - {"device"})),
        "data": _as_json(resolve.only(mine, _OF_DATA)),
        "partition": choice.values.get("partition"),
        "seed": choice.settings.seed,
    }
    with ExitStack() as cleanup:
        run = cleanup.enter_context(run_setup.open_run(folder, source, choice, Members.of(roster)))
        url = choice.settings.page and cleanup.enter_context(page.served(folder, choice.settings.page))
        if url:
            print(f"Status page: {url}")
        cleanup.enter_context(MpiServer(ranks, Authenticator(run.service, roster, api.say), briefing))
        print(
            f"Coordinating {listing(ranks.names[1:])} over MPI, into {folder}\n{run.summary()}",
            flush=True,
        )
        return run.coordinate(url)


def _share_of_host(explicit: Values, ranks: Ranks) -> Values:
    """Give this silo its share of the host.

    Each is a job of its own, and would otherwise take the first GPU and all cores.
    """
    threads = max(1, min(host.cores(), (os.cpu_count() or 1) // ranks.silos_on_host))
    share: Values = {} if "OMP_NUM_THREADS" in os.environ else {"threads": threads}
    if explicit.get("device", "auto") in ("auto", "cuda") and (gpus := torch.cuda.device_count()):
        return share | explicit | {"device": f"cuda:{ranks.place_on_host % gpus}"}
    return share | explicit


def _be_silo(ranks: Ranks, source: TaskSource, explicit: Values, strategy: Aggregator | None) -> None:
    """Get the shared settings and an invite from rank 0, and run this rank's silo."""

    def say(text: str) -> None:
        # One write, or the ranks' lines run into each other.
        print(f"{ranks.name}: {text}\n", end="", flush=True)

    with MpiConnection(ranks) as connection:
        briefing = connection.ask(BRIEFING)
        for name, value in _as_json(resolve.only(explicit, FOR_MPI - OF_MPI_SILOS)).items():
            if briefing["given"].get(name) != value:
                raise BadInput(f"the coordinator decides {resolve.flag(name)}; give it to rank 0")
        theirs = resolve.checked(briefing["given"], "rank 0", FederationSettings)
        own = resolve.only(_filled(theirs | explicit, ranks), OF_MPI_SILOS)
        own["output_dir"] = folder = Path(explicit.get("output_dir", briefing["folder"]), "silos", ranks.name)
        if issubclass(source.task_class(), ArraySilo):
            # These are the coordinator's too, whose task may well be a Task.
            own = {name: value for name, value in own.items() if name not in SHARED}
        else:
            own = _share_of_host(own, ranks)
        own, extra = join.divided(source, own)
        source.arguments(own)
        narrow = None
        if parts := theirs.get("partitions"):
            extra |= {"rank": ranks.rank, "silos": ranks.size - 1, "partitions": parts}
            extra["partition"] = briefing["partition"] or "iid"
        elif rule := briefing["partition"]:
            narrow = partial(Partition(rule, ranks.size - 1, briefing["seed"]).part, ranks.rank - 1)
        elif ranks.rank == 2 and _as_json(resolve.only(own, _OF_DATA)) == briefing["data"]:
            api.say(
                "the silos may all have the same data; give --partition, or {silo} in --data-dir or --set"
            )
        invite = connection.invite_for(folder)
        algorithm = strategy or theirs.get("algorithm")
        join.run_silo(invite, source, own, extra, algorithm, partial(MpiTransport, connection), narrow, say)

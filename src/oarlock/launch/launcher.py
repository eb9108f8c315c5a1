"""Choose how a job's ranks are started. `start` picks one of five ways:

- torchrun, srun, mpirun or Kubeflow has started this process as a rank: run here.
- `--hosts`: start a launcher on each host over ssh (`ssh.py`).
- `--nnodes` or `--max-restarts`: be one node's elastic agent (`elastic/`).
- Several ranks on this machine: start them as processes (`local.py`).
- One rank: run here.
"""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oarlock import console
from oarlock.comm import host, schedulers
from oarlock.comm.world import launched_size, note_outcome
from oarlock.config import resolve
from oarlock.config.layout import AUTO, Layout
from oarlock.config.resolve import flag
from oarlock.config.training import MOST_PROCESSES, Settings, Values
from oarlock.errors import BadInput
from oarlock.launch import local, ssh
from oarlock.launch.elastic.agent import OWNED, Agent, RendezvousClient
from oarlock.launch.elastic.rendezvous import RendezvousParameters
from oarlock.training import consistency, layout_options

PORT = 29400
_OF_NODES = ("nnodes", "node_rank", "max_restarts")


def _refuse(explicit: Values, names: Sequence[str], reason: str) -> None:
    """Raise if any of these settings was given. 0 counts as not given, except for `node_rank`."""
    for name in names:
        if explicit.get(name) not in (None, 0) or (name == "node_rank" and name in explicit):
            raise BadInput(f"{flag(name)} {reason}")


def _rendezvous(explicit: Values, nodes: int, address: tuple[str, int]) -> RendezvousClient:
    settings = Settings(**explicit)
    job = consistency.shared_settings(explicit) | {
        "--output-dir": settings.output_dir and settings.output_dir.name
    }
    min_nodes, _, max_nodes = (settings.nnodes or str(nodes)).partition(":")
    params = RendezvousParameters(
        int(min_nodes),
        int(max_nodes or min_nodes),
        settings.max_restarts,
        settings.arrival_timeout,
        settings.layout,
        job,
    )
    if params.min_nodes > params.max_nodes or (settings.node_rank or 0) >= params.max_nodes:
        raise BadInput(
            f"--nnodes is N or MIN:MAX, and --node-rank counts from 0 below it; "
            f"they are {settings.nnodes or 1} and {settings.node_rank or 0}"
        )
    return RendezvousClient(*address, params, settings.timeout)


def _explicit_endpoint(settings: Settings) -> tuple[str, int] | None:
    name, port = schedulers.split_endpoint(settings.rdzv_endpoint) if settings.rdzv_endpoint else (None, None)
    return (name, port or PORT) if name else None


def _nproc(settings: Settings, nodes: int) -> int:
    """Ranks on each node: `--nproc`, or one for each GPU under `--layout auto`, or what the layout needs."""
    gpus = torch.cuda.device_count() if settings.layout == AUTO and settings.device in ("auto", "cuda") else 0
    return settings.nproc or gpus or max(1, Layout.parse(settings.layout).least_ranks // nodes)


def _with_scheduler(explicit: Values, slot: schedulers.Slot | None) -> Values:
    """Lay the explicit settings over those that the scheduler has for a launcher."""
    if not (slot and slot.settings):
        return explicit
    given: Values = dict(slot.settings)
    # torchrun's words for one rank on each device.
    if given.get("nproc") in ("auto", "gpu", "cpu"):
        on_gpus = given["nproc"] != "cpu" and explicit.get("device", "auto") in ("auto", "cuda")
        if (gpus := on_gpus and torch.cuda.device_count()) > 1:
            given["nproc"] = gpus
        else:
            del given["nproc"]
    try:
        return resolve.checked(given) | explicit
    except BadInput as error:
        raise BadInput(f"{error} (read: {slot.read})") from None


def planned_ranks(explicit: Values) -> int:
    """The largest number of ranks that `start` will run with these settings."""
    settings = Settings(**_with_scheduler(explicit, slot := schedulers.slot()))
    if settings.hosts or settings.hostfile:
        return sum(each.slots or settings.nproc or 1 for each in ssh.hosts_of(settings))
    if (launched := launched_size() or 1) > 1 and not _launches(settings, slot):
        return launched
    nodes = int((settings.nnodes or str(launched)).rpartition(":")[2])
    return nodes * _nproc(settings, nodes)


def _launches(settings: Settings, slot: schedulers.Slot | None) -> bool:
    """Whether this process, started by a scheduler, is a launcher of ranks and not itself a rank."""
    return bool(
        slot
        and (settings.nnodes or settings.max_restarts or (slot.alone_on_host and (settings.nproc or 1) > 1))
    )


@console.unbreakable()
def start(work: Callable[[], Any], explicit: Values, words: Sequence[str] | None) -> Any:
    """Run `work` on every rank. Returns the first rank's result, or this rank's if another launcher started it.

    `words` is the `oarlock` command that does the same work on another host, or None if there is none.
    """
    explicit = _with_scheduler(explicit, slot := schedulers.slot())
    settings, layout = Settings(**explicit), Layout.parse(explicit.get("layout", ""))
    if (launched_size() or 1) > 1 and not _launches(settings, slot):
        unused = (*_OF_NODES, *ssh.OWN_SETTINGS, *(() if slot else ("rdzv_endpoint",)))
        _refuse(
            explicit,
            unused,
            f"has no effect on ranks that {slot.launcher if slot else 'torchrun'} has started; leave it out",
        )
        try:
            return work()
        finally:
            note_outcome(sys.exception())
    if settings.hosts or settings.hostfile:
        return _over_hosts(explicit, words)
    _refuse(explicit, ssh.OWN_SETTINGS, "needs --hosts or --hostfile")
    rank: int | None
    if slot and slot.size > 1 and settings.nnodes != "1":
        rank = slot.rank if settings.node_rank is None else settings.node_rank
        if slot.rank not in (None, rank):
            _refuse(explicit, ["node_rank"], f"comes from {slot.launcher}; leave it out")
        rendezvous = _rendezvous(
            explicit, slot.size, slot.endpoint(settings.rdzv_endpoint, settings.interface)
        )
    else:
        rendezvous, rank = (
            _rendezvous(explicit, 1, _explicit_endpoint(settings) or ("127.0.0.1", 0)),
            settings.node_rank,
        )
    if rendezvous.params.max_nodes > 1 and not rendezvous.port:
        raise BadInput(
            "--nnodes needs --rdzv-endpoint HOST:PORT, the same on every node: an address of the first"
        )
    nproc = _nproc(settings, rendezvous.params.min_nodes)
    if nproc > MOST_PROCESSES:
        raise BadInput(
            f"the layout {layout} needs {nproc:,} ranks on a machine, which may run at most {MOST_PROCESSES:,}; "
            "make it smaller, or add machines with --nnodes"
        )
    layout_options.check_towers(settings, nproc * rendezvous.params.max_nodes)
    host.choose_device(settings.first_device, 0, nproc)
    if rendezvous.params.max_nodes == 1:
        layout.over(nproc)
    # Under --hosts even a single node has a rendezvous, through which the job's owner follows it.
    if rendezvous.params.max_nodes > 1 or rendezvous.params.regroups or OWNED in os.environ:
        return Agent(work, nproc, rank, rendezvous).run()
    if not (slot or settings.nnodes):
        _refuse(explicit, ["rdzv_endpoint"], "needs --nnodes")
        _refuse(explicit, ["interface", "join_timeout"] * (nproc == 1), "needs several ranks; leave it out")
    return work() if nproc == 1 and not slot else local.run(work, nproc)[0]


def _over_hosts(explicit: Values, words: Sequence[str] | None) -> Any:
    if words is None:
        raise BadInput(
            "--hosts starts a command on each host, so name the task as file.py:Class, and give no callbacks"
        )
    _refuse(explicit, ["node_rank"], "comes from the order of the hosts; leave it out")
    if unsendable := explicit.get("set", {}).keys() - resolve.as_json(explicit).get("set", {}).keys():
        raise BadInput(
            f"the task's argument {min(unsendable)} cannot be sent to other hosts; "
            "give text, numbers, lists or dicts"
        )
    hosts = ssh.hosts_of(settings := Settings(**explicit))
    if settings.nproc and all(each.slots for each in hosts):
        raise BadInput(f"{settings.hostfile} gives each host its slots; leave out --nproc")
    default = ssh.endpoint_on(hosts[0], settings)
    rendezvous = _rendezvous(explicit, len(hosts), _explicit_endpoint(settings) or default)
    if rendezvous.params.max_nodes != len(hosts):
        raise BadInput(
            f"there are {len(hosts)} hosts, and --nnodes is {settings.nnodes}; leave it out, or give MIN:{len(hosts)}"
        )
    return ssh.run(words, explicit, hosts, rendezvous)

"""`World`: all the ranks of a job.

It initialises torch.distributed, picks each rank's device, and makes the groups. A group gets the fastest back end
that its ranks allow: shared memory for CPU ranks on one Linux host, a hierarchical reduction for several such
hosts, and otherwise gloo or NCCL.
"""

import atexit
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from oarlock.comm import host, init, schedulers, watchdog
from oarlock.comm.group import Group
from oarlock.comm.shm.group import NoSharedMemory, SharedMemoryGroup
from oarlock.comm.shm.hierarchical import HierarchicalGroup
from oarlock.errors import BadInput, OarlockError, TrainingFailed

# Process groups get no real timeout, because the watchdog enforces --timeout.
_NO_LIMIT = timedelta(days=7)
_started_here: list[object] = []
_jobs: list[object] = []


def launched_size() -> int | None:
    """The world size, if torchrun, a scheduler or the user has started this process as a rank. Otherwise None."""
    if dist.is_initialized():
        return dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    return slot.size if (slot := schedulers.slot()) else None


class World:
    """This rank's view of the job; get it from `join`. All ranks must make the same groups in the same order."""

    def __init__(self, device: str, shared_memory: bool) -> None:
        self._groups: dict[tuple[str, str], Group] = {}
        self._said: set[str] = set()
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        # A group of our own, because the user's default one may be NCCL alone, or in use.
        self._bootstrap = Group(self._process_group([range(self.size)], "gloo"))
        self.hosts: list[str] = self._bootstrap.all_gather_json(host.identity())
        self.local_size = self.hosts.count(self.hosts[self.rank])
        local_rank = self.hosts[: self.rank].count(self.hosts[self.rank])
        if self.size > 1 and self._has_own_gpu(device):
            self.device, self.device_remark = torch.device("cuda", 0), None
        else:
            self.device, self.device_remark = host.choose_device(device, local_rank, self.local_size)
        if len(kinds := set(self._bootstrap.all_gather_json(self.device.type))) > 1:
            raise BadInput(f"the ranks' devices differ ({', '.join(sorted(kinds))}); give all one --device")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if len(set(self._bootstrap.all_gather_json(shared_memory))) > 1:
            raise BadInput("the ranks disagree on --shared-memory; give all nodes the same settings")
        self._shares_memory = shared_memory and self.device.type == "cpu" and sys.platform == "linux"
        self.everyone = self.group("everyone")

    def _has_own_gpu(self, asked: str) -> bool:
        """Whether each rank sees exactly one GPU, and a different one, as schedulers such as Slurm can arrange."""
        sees_one = asked in ("auto", "cuda") and torch.cuda.device_count() == 1
        gpu = str(torch.cuda.get_device_properties(0).uuid) if sees_one else None
        # Every rank takes part, since nodes may have been given different devices.
        gpus = self._bootstrap.all_gather_json(gpu)
        return None not in gpus and len(set(gpus)) == self.size

    @property
    def transport(self) -> str:
        """How the ranks communicate, in words for the user."""
        if isinstance(self.everyone, SharedMemoryGroup):
            return "shared memory"
        between = "NCCL" if self.device.type == "cuda" else "gloo"
        if (hosts := len(set(self.hosts))) > 1:
            between += f" on {os.environ.get('GLOO_SOCKET_IFNAME', 'the default interface')}, {hosts} hosts"
        return between

    def group(self, purpose: str, rank_groups: Sequence[Sequence[int]] | None = None) -> Group:
        """The group that this rank belongs to, out of `rank_groups`, which partition the ranks. Default: all ranks.

        Groups are cached by `purpose`, and each purpose has its own process group, so their collectives cannot
        interleave.
        """
        return self._cached(purpose, rank_groups or [range(self.size)], self._shares_memory)

    def plain_group(self, purpose: str, rank_groups: Sequence[Sequence[int]]) -> Group:
        """As `group`, but never on shared memory, which point-to-point sends do not use."""
        return self._cached(purpose, rank_groups, shares_memory=False)

    def _cached(self, purpose: str, rank_groups: Sequence[Sequence[int]], shares_memory: bool) -> Group:
        key = (purpose, repr([list(members) for members in rank_groups]))
        if key not in self._groups:
            self._groups[key] = self._new_group(rank_groups, shares_memory)
        return self._groups[key]

    def _new_group(self, rank_groups: Sequence[Sequence[int]], shares_memory: bool) -> Group:
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        process_group = self._process_group(rank_groups, backend)
        group = Group(process_group)
        by_host = [self._by_host(members) for members in rank_groups]
        if shares_memory and any(
            1 < len(hosts) < len(members) for hosts, members in zip(by_host, rank_groups, strict=True)
        ):
            local = self._new_group([ranks for hosts in by_host for ranks in hosts], shares_memory)
            firsts = [[ranks[0] for ranks in hosts] for hosts in by_host]
            others = [[rank] for hosts in by_host for ranks in hosts for rank in ranks[1:]]
            leaders = self._new_group(firsts + others, shares_memory=False)
            if process_group and 1 < len(hosts := self._by_host(group.ranks)) < group.size:
                return HierarchicalGroup(process_group, hosts, local, leaders)
        on_one_host = len({self.hosts[rank] for rank in group.ranks}) == 1
        if process_group and group.size > 1 and on_one_host and shares_memory:
            try:
                return SharedMemoryGroup(process_group, self.say_once)
            except NoSharedMemory as shortage:
                self.say_once(f"{shortage}, so ranks communicate by gloo, which is slower")
        return group

    def _by_host(self, members: Sequence[int]) -> list[list[int]]:
        hosts: dict[str, list[int]] = {}
        for rank in members:
            hosts.setdefault(self.hosts[rank], []).append(rank)
        return list(hosts.values())

    def _process_group(self, rank_groups: Sequence[Sequence[int]], backend: str) -> dist.ProcessGroup | None:
        if all(len(members) == 1 for members in rank_groups):
            return None
        mine, _ = dist.new_subgroups_by_enumeration(
            [list(members) for members in rank_groups], _NO_LIMIT, backend
        )
        assert isinstance(mine, dist.ProcessGroup)
        return mine

    def say(self, remark: str, rank: int = 0) -> None:
        """Print a remark for the user, on one rank only."""
        if self.rank == rank:
            print(f"oarlock: {remark}", file=sys.stderr, flush=True)

    def say_once(self, remark: str, rank: int = 0) -> None:
        if remark not in self._said:
            self._said.add(remark)
            self.say(remark, rank)

    def on_first_rank(self, work: Callable[[], Any]) -> Any:
        """Run `work` on rank 0. All ranks return its result, sent as JSON, or raise its `OarlockError`."""
        return together(self.everyone, work if self.rank == 0 else lambda: None)[0]


def together(group: Group, work: Callable[[], Any]) -> list[Any]:
    """Run `work` on every rank and all-gather the results as JSON. An `OarlockError` on any rank is raised on all."""
    try:
        reply = {"result": work()}
    except OarlockError as error:
        reply = {"error": str(error), "bad_input": isinstance(error, BadInput)}
    replies = group.all_gather_json(reply)
    for each in replies:
        if "error" in each:
            raise (BadInput if each["bad_input"] else TrainingFailed)(each["error"])
    return [each["result"] for each in replies]


def join(
    device: str, shared_memory: bool, timeout: float, init_config: init.InitConfig | None = None
) -> World:
    """Join the ranks that a launcher has started, or form a world of one. Later calls reuse the same groups."""
    if not dist.is_initialized() and (size := launched_size() or 1) > 1:
        store, level = init.connect_store(init_config or init.InitConfig()), dist.get_debug_level()
        # With NCCL beside gloo, a task's own torch.distributed calls work on either kind of tensor.
        backend = "gloo" if device == "cpu" or not torch.cuda.device_count() else "cpu:gloo,cuda:nccl"
        # Only those calls use the default group. DETAIL turns a mismatch into an error, where gloo would abort.
        dist.set_debug_level(dist.DebugLevel.DETAIL if backend == "gloo" else level)
        try:
            dist.init_process_group(backend, None, _NO_LIMIT, size, int(os.environ["RANK"]), store)
        finally:
            dist.set_debug_level(level)
        _started_here.append(dist.group.WORLD)
        atexit.register(leave)
    # Watch a single rank only under a launcher: otherwise it is the user's own process, such as a notebook.
    if (launched_size() or 1) > 1 or "TORCHELASTIC_USE_AGENT_STORE" in os.environ:
        watchdog.watch(timeout)
    if not dist.is_initialized():
        return World(device, shared_memory)
    return _world_of(dist.group.WORLD, device, shared_memory)


@functools.cache
def _world_of(_default_group: object, device: str, shared_memory: bool) -> World:
    return World(device, shared_memory)


@contextmanager
def in_use() -> Iterator[None]:
    """Mark a job as running.

    When the last one ends, stop watching a process group that the user made: it has its own timeout.
    """
    _jobs.append(None)
    try:
        yield
    finally:
        _jobs.pop()
        if not _jobs and dist.is_initialized() and dist.group.WORLD not in _started_here:
            watchdog.stop()


def leave() -> None:
    """Stop the watchdog and destroy the process group that `join` made. It runs at exit."""
    watchdog.stop()
    if os.environ.get("RANK") == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        watchdog.disconnect_clients()
    _world_of.cache_clear()
    # After an uncaught error, NCCL's shutdown would wait for ranks that are not coming.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()

"""`World`: all the ranks of a job.

It initialises torch.distributed, picks each rank's device, and makes the groups. A group runs on gloo or NCCL,
unless `shm/select.py` has a faster back end for its ranks.
"""

import atexit
import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from oarlock.comm import gpus, host, init, schedulers, stats, watchdog
from oarlock.comm.group import Group
from oarlock.comm.shm import select
from oarlock.errors import BadInput, Interrupted, OarlockError, TrainingFailed

# Process groups get no real timeout, because the watchdog enforces --timeout.
_NO_LIMIT = timedelta(days=7)
_started_here: list[object] = []
_jobs: list[object] = []
_has_failed = False
_EXIT_SECONDS = 30


def launched_size() -> int | None:
    """The world size, if torchrun, a scheduler or the user has started this process as a rank. Otherwise None."""
    if dist.is_initialized():
        return dist.get_world_size()
    if slot := schedulers.slot():
        return slot.size
    return (
        schedulers.number_in("WORLD_SIZE") if "RANK" in os.environ and os.environ.get("WORLD_SIZE") else None
    )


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
        masks = zip(self.hosts, self._bootstrap.all_gather_json(host.processors()), strict=True)
        self.cores = host.cores_of_rank([mask for each, mask in masks if each == self.hosts[self.rank]])
        """This rank's share of its host's processors."""
        self._raise_any(gpus.failure_to_start() if gpus.are_wanted(device) else None)
        # Every rank takes part, since nodes may have been given different devices.
        views = [gpus.View(*each) for each in self._bootstrap.all_gather_json(gpus.view(device))]
        self.device, self.device_remark = host.choose_device(device, *gpus.place(views, self.rank))
        if len(kinds := set(self._bootstrap.all_gather_json(self.device.type))) > 1:
            raise BadInput(f"the ranks' devices differ ({', '.join(sorted(kinds))}); give all one --device")
        if self.device.type == "cuda":
            self._raise_any(gpus.failure_to_start(self.device))
        if len(set(self._bootstrap.all_gather_json(shared_memory))) > 1:
            raise BadInput("the ranks disagree on --shared-memory; give all nodes the same settings")
        self._shares_memory = shared_memory
        self.everyone = self.group("everyone")
        if self.device.type == "cuda" and self.size > 1:
            gpus.connect(self.everyone, self.device, views)

    def _raise_any(self, complaint: str | None) -> None:
        if first := next(filter(None, self._bootstrap.all_gather_json(complaint)), None):
            raise BadInput(first)

    @property
    def transport(self) -> str:
        """How the ranks communicate, in words for the user."""
        if self.everyone.shares_memory:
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
            self._groups[key] = (
                select.fastest(rank_groups, self.hosts, self.device, self._new_group, self.say_once)
                if shares_memory
                else self._new_group(rank_groups)
            )
        return self._groups[key]

    def _new_group(self, rank_groups: Sequence[Sequence[int]]) -> Group:
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        return Group(self._process_group(rank_groups, backend))

    def _process_group(self, rank_groups: Sequence[Sequence[int]], backend: str) -> dist.ProcessGroup | None:
        if all(len(members) == 1 for members in rank_groups):
            return None
        mine, _ = dist.new_subgroups_by_enumeration(
            [list(members) for members in rank_groups], _NO_LIMIT, backend
        )
        assert isinstance(mine, dist.ProcessGroup)
        return mine

    def say(self, notice: str, rank: int = 0) -> None:
        """Print a notice for the user, on one rank only."""
        if self.rank == rank:
            print(f"oarlock: {notice}", file=sys.stderr, flush=True)

    def say_once(self, notice: str, rank: int = 0) -> None:
        if notice not in self._said:
            self._said.add(notice)
            self.say(notice, rank)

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
        # Even making NCCL's process group needs CUDA.
        complaint = gpus.failure_to_start() if gpus.are_wanted(device) else None
        store, level = init.connect_store(init_config or init.InitConfig(), complaint), dist.get_debug_level()
        # With NCCL beside gloo, a task's own torch.distributed calls work on either kind of tensor.
        backend = "cpu:gloo,cuda:nccl" if gpus.are_wanted(device) else "gloo"
        # Only those calls use the default group. DETAIL turns a mismatch into an error, where gloo would abort.
        dist.set_debug_level(dist.DebugLevel.DETAIL if backend == "gloo" else level)
        try:
            dist.init_process_group(backend, None, _NO_LIMIT, size, int(os.environ["RANK"]), store)
        finally:
            dist.set_debug_level(level)
        _started_here.append(dist.group.WORLD)
        atexit.register(leave)
    stats.claim_backward_threads()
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
        note_outcome(sys.exception())
        if not _jobs and dist.is_initialized() and dist.group.WORLD not in _started_here:
            watchdog.stop()


def note_outcome(error: BaseException | None) -> None:
    """Tell `leave` how the last job ended. After an error, the other ranks may be in any collective."""
    global _has_failed
    is_orderly = isinstance(error, Interrupted) or (isinstance(error, SystemExit) and not error.code)
    _has_failed = error is not None and not is_orderly


def leave() -> None:
    """Stop the watchdog and destroy the process group that `join` made. It runs at exit."""
    is_uncaught = hasattr(sys, "last_value")
    if failed := _has_failed or is_uncaught:
        # Freeing a process group or CUDA's memory may wait for ranks that are not coming, with no watchdog left.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_SECONDS)
        watchdog.announce_failure()
    watchdog.stop()
    if os.environ.get("RANK") == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        watchdog.disconnect_clients()
    _world_of.cache_clear()
    # NCCL's shutdown first finishes the collectives that are under way.
    if dist.is_initialized() and not (is_uncaught or (failed and "nccl" in dist.get_backend())):
        dist.destroy_process_group()

"""Start ranks on this machine through torchelastic's `start_processes`, and supervise them.

The launcher hosts the ranks' TCPStore, passes Ctrl-C on as a request to save, and kills all ranks when one fails.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
from torch.distributed.elastic.multiprocessing.api import PContext

from oarlock import console, torch_private
from oarlock.comm import host, watchdog
from oarlock.errors import Interrupted
from oarlock.launch import exit_status, forking
from oarlock.training import signals

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 0.3
LAUNCH = "OARLOCK_LAUNCH"
"""The variable with the launch's id. It outlasts restarts, so that a restart can tell its own run from another."""


@dataclass(frozen=True)
class WorkerEnv:
    """What this node's ranks must know of the job.

    The node that has rank 0 hosts the store, at `address` and `port`.
    """

    first_rank: int
    world_size: int
    address: str
    port: int
    launch: str = ""


def run(work: Callable[[], Any], nproc: int) -> list[Any]:
    """Run `work` on `nproc` ranks of a one-node job.

    Returns each one's result, sent as JSON, or raises the root cause.
    """
    request, passed_on = signals.Request(), set[int]()

    def wants_save() -> bool:
        news = request.received - passed_on
        passed_on.update(news)
        if signal.SIGINT in news:
            signals.acknowledge()
        return bool(news)

    torch_private.preload()
    # Bound before anyone is told the port, so that nothing can take it, and to loopback only.
    with socket.create_server((_LOOPBACK, 0), backlog=1024) as listener, signals.handled(request):
        return run_workers(
            work, nproc, WorkerEnv(0, nproc, _LOOPBACK, listener.getsockname()[1]), listener, wants_save
        )


def run_workers(
    work: Callable[[], Any],
    nproc: int,
    env: WorkerEnv,
    listener: socket.socket,
    wants_save: Callable[[], bool],
) -> list[Any]:
    """Run `work` on this node's ranks, and return their results. The store takes over `listener`, on rank 0's node.

    `wants_save` is polled. When it returns True the ranks are asked to save and stop; if it raises, they are
    killed.
    """
    with tempfile.TemporaryDirectory(prefix="oarlock-") as scratch, _quiet_torchelastic():
        # torchelastic installs handlers of its own, and never takes them out.
        with signals.handlers_kept(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            ranks = _start(work, nproc, env, Path(scratch))
        try:
            store = None
            if env.first_rank == 0:
                store = dist.TCPStore(env.address, env.port, None, True, master_listen_fd=listener.detach())
            results = _supervise(ranks, env.first_rank, Path(scratch), wants_save)
            del store
            return results
        finally:
            _send(ranks, signal.SIGKILL)
            ranks.close()


def _start(work: Callable[[], Any], nproc: int, env: WorkerEnv, folder: Path) -> PContext:
    shared = {"WORLD_SIZE": env.world_size, "LOCAL_WORLD_SIZE": nproc, LAUNCH: env.launch}
    shared |= {"MASTER_ADDR": env.address, "MASTER_PORT": env.port}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": 0}
    places = ({"RANK": env.first_rank + rank, "LOCAL_RANK": rank} for rank in range(nproc))
    environments = {
        rank: {name: str(value) for name, value in (shared | place).items()}
        for rank, place in enumerate(places)
    }
    with forking.start_method(work) as method:
        return start_processes(
            name="oarlock",
            entrypoint=_rank_main,
            args={rank: (work, env.first_rank + rank, folder, os.getpid()) for rank in range(nproc)},
            envs=environments,
            logs_specs=DefaultLogsSpecs(log_dir=str(folder / "torchelastic")),
            start_method=method,
        )


@console.unbreakable()
def _rank_main(work: Callable[[], Any], rank: int, folder: Path, launcher: int) -> None:
    """The main function of a rank's process."""
    host.die_with_parent(launcher)
    # The launcher handles Ctrl-C, and passes it on as SIGUSR1.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    # The launcher passes a hang-up on too, unless it runs under nohup.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    watchdog.on_timeout = lambda error: exit_status.write(exit_status.of_error(error), rank, folder)
    went_well = exit_status.record(work, rank, folder)
    sys.stdout.flush()
    sys.stderr.flush()
    if not went_well:
        # Its threads may wait in a collective, which an orderly exit would wait for.
        os._exit(1)
    watchdog.stop()


def _supervise(ranks: PContext, first_rank: int, folder: Path, wants_save: Callable[[], bool]) -> list[Any]:
    """Wait until all ranks have a result, or one exits without, and then raise the root cause."""
    processes, asked = dict(enumerate(torch_private.processes_of(ranks), first_rank)), False
    while True:
        exited = any(process.exitcode is not None for process in processes.values())
        if len(ended := exit_status.read(folder)) == len(processes) and all(
            "result" in each for each in ended.values()
        ):
            ranks.wait(period=_POLL_SECONDS)
            return [ended[rank]["result"] for rank in processes]
        if exited:
            break
        if wants_save():
            asked = True
            _send(ranks, signal.SIGUSR1)
        time.sleep(_POLL_SECONDS)
    # The first rank to exit may not be the cause, and the rank that saves may still be finishing.
    interrupted = any(each.get("kind") == "Interrupted" for each in ended.values())
    deadline = time.monotonic() + (60 if interrupted else _GRACE_SECONDS)
    for process in processes.values():
        process.join(max(0, deadline - time.monotonic()))
    ended = exit_status.read(folder)
    codes = {
        rank: each.exitcode
        for rank, each in processes.items()
        if rank not in ended and each.exitcode is not None
    }
    if asked and -signal.SIGUSR1 in codes.values():
        raise Interrupted("interrupted outside the training loop; what was saved earlier is intact")
    raise exit_status.root_cause(ended, codes)


def _send(ranks: PContext, number: int) -> None:
    for process in torch_private.processes_of(ranks):
        if process.exitcode is None:
            os.kill(process.pid, number)


@contextlib.contextmanager
def _quiet_torchelastic() -> Iterator[None]:
    logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled

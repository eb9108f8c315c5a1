"""What precedes `init_process_group`: connect all ranks to a TCPStore, and choose the network interface.

The wait has a timeout, and its error names the ranks that are missing. The ranks also compare their versions here.
"""

import contextlib
import os
import socket
import time
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from oarlock.comm import gpus, network, schedulers
from oarlock.errors import BadInput, TrainingFailed, listing
from oarlock.version import __version__

_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class InitConfig:
    """The values of `--join-timeout`, `--rdzv-endpoint` and `--interface`."""

    timeout: float = 300
    endpoint: str | None = None
    interface: str | None = None


def _set_rank_variables(config: InitConfig) -> str:
    """Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT from a scheduler's variables, unless they are set already.

    Returns the variables that were read, for error messages.
    """
    if slot := schedulers.slot():
        nproc = slot.settings.get("nproc", "")
        if "nnodes" in slot.settings or (nproc.isdecimal() and int(nproc) > 1):
            raise BadInput(
                f"{slot.launcher} expects a launcher in each pod ({slot.read}), and an Engine starts no processes; "
                "start this script by torchrun"
            )
        endpoint = slot.endpoint(config.endpoint, config.interface)
        os.environ.update(zip(_RANK_VARIABLES, map(str, (slot.rank, slot.size, *endpoint)), strict=True))
        return slot.read
    if missing := [name for name in _RANK_VARIABLES if not os.environ.get(name)]:
        raise BadInput(f"RANK and WORLD_SIZE are set, but not {missing[0]}; set it, or start by torchrun")
    schedulers.port_number(os.environ["MASTER_PORT"], "MASTER_PORT")
    if (rank := schedulers.number_in("RANK")) >= (size := schedulers.number_in("WORLD_SIZE")):
        raise BadInput(f"RANK is {rank}, and with WORLD_SIZE={size} it should be from 0 to {size - 1}")
    return ", ".join(f"{name}={os.environ[name]}" for name in _RANK_VARIABLES)


def _open_store(host: str, port: int, hosting: bool, deadline: float) -> dist.Store | None:
    """Host the store, or connect to it. None if nobody listens there by the deadline."""
    timeout = timedelta(days=7)
    if hosting:
        try:
            listener = network.listen(host, port)
        except OSError as error:
            raise BadInput(
                f"rank 0 cannot listen at {host}:{port} ({os.strerror(error.errno or 0)}); "
                f"give another --rdzv-endpoint, or MASTER_PORT"
            ) from None
        return dist.TCPStore(
            host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    while time.monotonic() < deadline:
        # torch's own retries would fill the screen with stack traces.
        with contextlib.suppress(OSError), socket.create_connection((host, port), 2):
            return dist.TCPStore(host, port, None, False, timeout)
        time.sleep(0.05)
    return None


def connect_store(config: InitConfig, complaint: str | None = None) -> dist.Store:
    """Return the job's store once all ranks have connected to it, and set gloo's and NCCL's interface.

    If any rank has a `complaint`, all raise it.
    """
    read, started = _set_rank_variables(config), time.monotonic()
    rank, size, host, port = (os.environ[name] for name in _RANK_VARIABLES)
    address, deadline = network.resolved(host, config.timeout), started + config.timeout
    if config.interface:
        network.checked_interface(config.interface)

    def absent(ranks: str) -> TrainingFailed:
        return TrainingFailed(
            f"of {size} ranks, {ranks} did not arrive at {host}:{port} within {config.timeout:g} s (read: {read}); "
            "check that all were started and can reach that address, or raise --join-timeout"
        )

    hosting = rank == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if (opened := _open_store(host, int(port), hosting, deadline)) is None:
        raise absent("rank 0, which should listen there,")
    store = dist.PrefixStore(f"oarlock/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", opened)
    mine = f"Oarlock {__version__} with torch {torch.__version__.partition('+')[0]} on rank {rank}"
    first = store.compare_set("version", "", mine).decode()
    if first.partition(" on ")[0] != mine.partition(" on ")[0]:
        store.set(
            "complaint", f"the ranks run different versions: {first}, and {mine}; install the same on all"
        )
    if complaint:
        store.set("complaint", complaint)
    if not network.is_loopback(address):
        store.set("outside", address)
    store.set(f"here/{rank}", "")
    store.add("arrived", 1)
    if missing := _await_others(store, int(size), deadline):
        raise absent(f"rank{'s' * (len(missing) > 1)} {listing(missing, 16)}")
    if store.check(["complaint"]):
        complaint = store.get("complaint").decode()
        time.sleep(hosting)
        raise BadInput(complaint)
    # On the first host the address may mean loopback, and only the other hosts know better.
    outside = (
        store.get("outside").decode()
        if network.is_loopback(address) and store.check(["outside"])
        else address
    )
    _use_interface(config.interface, outside)
    return store


def _await_others(store: dist.Store, size: int, deadline: float) -> list[int]:
    """Wait for all ranks, and return those that missed the deadline.

    The first rank to time out publishes that list and lingers, because the store may exit with it.
    """
    pause = 0.002
    while store.add("arrived", 0) < size:
        if time.monotonic() > deadline:
            store.set(
                "missing", " ".join(str(rank) for rank in range(size) if not store.check([f"here/{rank}"]))
            )
        if store.check(["missing"]):
            missing = list(map(int, store.get("missing").split()))
            time.sleep(0.5)
            return missing
        time.sleep(pause := min(0.1, pause * 1.3))
    return []


def _use_interface(asked: str | None, address: str) -> None:
    if asked or not os.environ.get("GLOO_SOCKET_IFNAME"):
        os.environ["GLOO_SOCKET_IFNAME"] = asked or network.interface_towards(address)
    if asked or not gpus.nccl_is_told("NCCL_SOCKET_IFNAME"):
        # Without the "=", NCCL matches the name as a prefix.
        os.environ["NCCL_SOCKET_IFNAME"] = f"={os.environ['GLOO_SOCKET_IFNAME']}"

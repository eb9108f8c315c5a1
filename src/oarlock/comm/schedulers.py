"""Read this process's rank and the world size from the environment that `srun`, `mpirun` or Kubeflow has set.

Launchers nest, and each process inherits the variables of all those around it. The innermost one counts.
"""

import contextlib
import os
import re
import socket
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil

from oarlock.comm import network
from oarlock.errors import BadInput

_PORTS = range(20000, 30000)
_ALONE = "OARLOCK_STANDS_ALONE"


@dataclass(frozen=True)
class Slot:
    """This process's position among those that a scheduler started together."""

    launcher: str
    rank: int | None
    """None in an elastic job, whose pods are numbered as they arrive."""
    size: int
    alone_on_host: bool
    first_host: tuple[str, ...]
    """The names or addresses of rank 0's host, if the scheduler tells any."""
    job: str
    read: str
    """The variables that were read, for error messages."""
    port: int | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    """The values that the scheduler has for `nnodes`, `nproc` and `max_restarts`, which only a launcher can use."""

    def endpoint(self, explicit: str | None, interface: str | None = None) -> tuple[str, int]:
        """The address of rank 0's store.

        The default port is a hash of the job's id, so jobs on one host do not collide.
        """
        host, port = split_endpoint(explicit) if explicit else (os.environ.get("MASTER_ADDR"), None)
        if not (host or self.first_host):
            raise BadInput(
                f"{self.launcher} does not tell where rank 0 runs; give --rdzv-endpoint HOST, its address"
            )
        default = os.environ.get("MASTER_PORT") or str(_PORTS[zlib.crc32(self.job.encode()) % len(_PORTS)])
        port = port or self.port or port_number(default, "MASTER_PORT")
        return host or network.nearest(self.first_host, interface), port


def split_endpoint(endpoint: str) -> tuple[str, int | None]:
    """Split HOST, HOST:PORT or [IPV6]:PORT."""
    if not (found := re.fullmatch(r"(\[.+\]|[^:]+)(?::(\d{1,5}))?", endpoint)):
        raise BadInput(f"the rendezvous should be at HOST or HOST:PORT, not {endpoint!r}")
    return found[1].strip("[]"), port_number(found[2], f"the port of {endpoint}") if found[2] else None


def port_number(text: str, source: str) -> int:
    """Parse a TCP port. `source` names it in the error."""
    if not (text.isdecimal() and int(text) < 2**16):
        raise BadInput(f"{source} should be a number up to 65535, not {text!r}")
    return int(text)


def number_in(variable: str) -> int:
    """Read an environment variable such as RANK. Unset or empty, it is 0."""
    return _Variables(os.environ).number(variable)


def first_of(node_list: str) -> str:
    """The first host of a Slurm node list: gpu07 for gpu[07-09,12],login1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


@contextmanager
def standing_alone() -> Iterator[None]:
    """Make this process and its children ignore the scheduler's variables, and so be a job of their own."""
    os.environ[_ALONE] = "1"
    try:
        yield
    finally:
        os.environ.pop(_ALONE, None)


def slot(variables: Mapping[str, str] = os.environ) -> Slot | None:
    """This process's slot, or None unless a scheduler started it as one of several.

    A process that has been given its RANK has no slot either, unless that is a pod's number.
    """
    if _ALONE in variables:
        return None
    read = _Variables(variables)
    if "RANK" in variables:
        found = _numbered_pod(read) if _rank_counts_pods(variables) else None
    elif "OMPI_COMM_WORLD_RANK" in variables:
        found = _open_mpi(read)
    # srun sets PMI_RANK too, and MPICH starts its own daemons by srun. Only MPICH sets MPI_LOCALNRANKS.
    elif "PMI_RANK" in variables and (
        "MPI_LOCALNRANKS" in variables or "SLURM_STEP_NUM_TASKS" not in variables
    ):
        found = _mpich(read)
    elif "SLURM_PROCID" in variables:
        found = None if _is_one_process(read) else _srun(read)
    else:
        found = _pod(read) if "PET_NNODES" in variables else None
    return found if found and (found.size > 1 or ("RANK" in variables and found.settings)) else None


class _Variables:
    """The environment. Its `str` has the variables that have been read."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = values
        self._read: dict[str, str] = {}

    def first(self, *names: str) -> str:
        name = next((name for name in names if self.values.get(name)), None)
        return self._read.setdefault(name, self.values[name]) if name else ""

    def number(self, *names: str) -> int:
        if not (text := self.first(*names) or "0").isdecimal():
            raise BadInput(f"{next(filter(self.values.get, names))} should be a number, not {text!r}")
        return int(text)

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._read.items())


_THIS_HOST: tuple[str, ...] = ("127.0.0.1",)


def _first_node(read: _Variables, *lists: str) -> tuple[str, ...]:
    listed = read.first(*lists, "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    return (first_of(listed),) if listed else ()


def _step(read: _Variables) -> str:
    return f"{read.first('SLURM_JOB_ID')}.{read.first('SLURM_STEP_ID')}"


def _srun(read: _Variables) -> Slot:
    rank, size = read.number("SLURM_PROCID"), read.number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    nodes = read.number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
    host = _THIS_HOST if nodes == 1 else _first_node(read, "SLURM_STEP_NODELIST")
    return Slot("srun", rank, size, nodes == size, host, _step(read), str(read))


def _is_one_process(read: _Variables) -> bool:
    """Whether this is a batch script's command, or one typed into the shell of `srun --pty`.

    Both have the variables of a rank 0, and a step that they start inherits those that mark them. So the process
    that Slurm started as the task decides.
    """
    variables = read.values
    is_batch, has_pty = variables.get("ENVIRONMENT") == "BATCH", "SLURM_PTY_PORT" in variables
    if is_batch and "SLURM_STEP_NUM_TASKS" not in variables:
        return True
    if variables["SLURM_PROCID"] != "0" or not (is_batch or has_pty):
        return False
    try:
        task = psutil.Process(int(variables.get("SLURM_TASK_PID", "")))
        # Only an interactive shell gives each command a process group of its own.
        if has_pty and task.terminal() and os.getpgid(task.pid) != os.getpgrp():
            return True
        # A script that was submitted from within a step has that step's variables.
        return is_batch and ".batch]" in " ".join(psutil.Process(task.ppid()).cmdline())
    except (ValueError, OSError, psutil.Error):
        # In a container the task may be out of sight. srun's own tasks read from a pipe.
        return has_pty and os.isatty(0)


def _open_mpi(read: _Variables) -> Slot:
    rank, size = read.number("OMPI_COMM_WORLD_RANK"), read.number("OMPI_COMM_WORLD_SIZE")
    here = read.number("OMPI_COMM_WORLD_LOCAL_SIZE")
    # Rank 0 usually runs beside mpirun itself.
    beside = re.search(r"tcp://([\d.,]+):", read.values.get("OMPI_MCA_orte_hnp_uri", ""))
    host = _THIS_HOST if here == size else tuple(beside[1].split(",")) if beside else _first_node(read)
    job = read.values.get("PMIX_NAMESPACE") or read.values.get("OMPI_MCA_ess_base_jobid", "")
    return Slot("mpirun", rank, size, here == 1, host, job, str(read))


def _mpich(read: _Variables) -> Slot:
    rank, size, here = read.number("PMI_RANK"), read.number("PMI_SIZE"), read.number("MPI_LOCALNRANKS")
    if here == size:
        host, job = _THIS_HOST, _daemon_at(read.values.get("PMI_FD", ""))
    else:
        host, job = _first_node(read, "SLURM_STEP_NODELIST"), _step(read)
    return Slot("mpirun", rank, size, here == 1, host, job, str(read))


def _daemon_at(descriptor: str) -> str:
    """The process id of MPICH's daemon on this host. It stands in for a job id, which MPICH does not give."""
    with contextlib.suppress(OSError, ValueError):
        if sys.platform == "linux":
            with socket.fromfd(int(descriptor), socket.AF_UNIX, socket.SOCK_STREAM) as connection:
                return str(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED))
    return ""


def _rank_counts_pods(variables: Mapping[str, str]) -> bool:
    """Whether RANK comes from Kubernetes, and not from a launcher inside the pod."""
    inner = {"LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"} & variables.keys()
    in_pod = "PET_NNODES" in variables or "KUBERNETES_SERVICE_HOST" in variables
    return in_pod and "WORLD_SIZE" in variables and not inner


def _numbered_pod(read: _Variables) -> Slot:
    """In a PyTorchJob, RANK counts pods, and WORLD_SIZE counts them times a PET_NPROC_PER_NODE that is a number."""
    nproc = read.values.get("PET_NPROC_PER_NODE", "")
    if "PET_NNODES" in read.values and nproc.isdecimal() and int(nproc) > 1:
        return _pod(read)
    rank, size = read.number("RANK"), read.number("WORLD_SIZE")
    return Slot("Kubernetes", rank, size, True, (), "", str(read))


def _pod(read: _Variables) -> Slot:
    """Kubeflow passes torchrun's flags as PET_* variables."""
    if not (found := re.fullmatch(r"(?:\d+:)?(\d+)", nnodes := read.first("PET_NNODES"))):
        raise BadInput(f"PET_NNODES should be N or MIN:MAX, not {nnodes!r}")
    ranked = ("PET_NODE_RANK", "RANK")
    rank = read.number(*ranked) if read.first(*ranked) else None
    endpoint = read.first("PET_RDZV_ENDPOINT", "PET_MASTER_ADDR")
    host, port = split_endpoint(endpoint) if endpoint else (None, None)
    settings = {
        "nnodes": nnodes if ":" in nnodes or rank is None else "",
        "nproc": read.first("PET_NPROC_PER_NODE"),
        "max_restarts": read.first("PET_MAX_RESTARTS"),
    }
    port = port or port_number(read.first("PET_MASTER_PORT") or "0", "PET_MASTER_PORT")
    given = {name: value for name, value in settings.items() if value}
    return Slot("Kubeflow", rank, int(found[1]), True, (host,) if host else (), "", str(read), port, given)

"""Read this process's rank and the world size from the environment that `srun` or `mpirun` has set."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from oarlock.errors import BadInput

_PORTS = range(20000, 30000)
_ALONE = "OARLOCK_STANDS_ALONE"


@dataclass(frozen=True)
class Slot:
    """This process's position among those that a scheduler started together."""

    launcher: str
    rank: int
    size: int
    alone_on_host: bool
    first_host: str | None
    job: str
    read: str
    """The variables that were read, for error messages."""

    def endpoint(self, explicit: str | None) -> tuple[str, int]:
        """The address of rank 0's store.

        The default port is a hash of the job's id, so jobs on one host do not collide.
        """
        host, port = (
            split_endpoint(explicit) if explicit else (os.environ.get("MASTER_ADDR") or self.first_host, None)
        )
        if not host:
            raise BadInput(
                f"{self.launcher} does not tell where rank 0 runs; give --rdzv-endpoint HOST, its address"
            )
        return host, port or int(
            os.environ.get("MASTER_PORT") or _PORTS[zlib.crc32(self.job.encode()) % len(_PORTS)]
        )


def split_endpoint(endpoint: str) -> tuple[str, int | None]:
    """Split a validated HOST, HOST:PORT or [IPV6]:PORT."""
    found = re.fullmatch(r"(\[.+\]|[^:]+)(?::(\d+))?", endpoint)
    assert found
    return found[1].strip("[]"), int(found[2]) if found[2] else None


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
    """This process's slot, or None unless a scheduler started it as one of several."""
    if _ALONE in variables:
        return None
    read: dict[str, str] = {}

    def first(*names: str) -> str:
        name = next((name for name in names if variables.get(name)), None)
        return read.setdefault(name, variables[name]) if name else ""

    def number(*names: str) -> int:
        if not (text := first(*names) or "0").isdecimal():
            raise BadInput(f"{list(read)[-1]} should be a number, not {text!r}")
        return int(text)

    # A batch script has Slurm's variables too, and is one process.
    in_script = "SLURM_STEP_NUM_TASKS" not in variables and variables.get("ENVIRONMENT") == "BATCH"
    if "OMPI_COMM_WORLD_RANK" in variables or (
        "PMI_RANK" in variables and "SLURM_STEP_NUM_TASKS" not in variables
    ):
        launcher, rank = "mpirun", number("OMPI_COMM_WORLD_RANK", "PMI_RANK")
        size = number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
        here = number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
        # Rank 0 usually runs beside mpirun itself.
        beside = re.search(r"tcp://([\d.]+):", variables.get("OMPI_MCA_orte_hnp_uri", ""))
        host, alone = "127.0.0.1" if here == size else beside[1] if beside else None, here == 1
        job = variables.get("PMIX_NAMESPACE") or variables.get("OMPI_MCA_ess_base_jobid", "")
    elif "SLURM_PROCID" in variables and not in_script:
        launcher, rank, size = "srun", number("SLURM_PROCID"), number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
        nodes = number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
        listed = first("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
        host, alone = "127.0.0.1" if nodes == 1 else first_of(listed) or None, nodes == size
        job = f"{first('SLURM_JOB_ID')}.{first('SLURM_STEP_ID')}"
    else:
        return None
    spelled = ", ".join(f"{name}={value}" for name, value in read.items())
    return Slot(launcher, rank, size, alone, host, job, spelled) if size > 1 else None

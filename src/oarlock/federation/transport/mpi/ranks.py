"""The ranks of an MPI job, and how one of them aborts all."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from oarlock import extras
from oarlock.errors import BadInput, Interrupted
from oarlock.federation.pki.roster import numbered_silos


class Ranks:
    """Starts MPI, and holds this process's rank, name and place on its host."""

    def __init__(self) -> None:
        extras.require("mpi", "a federation on MPI")
        try:
            # Importing it starts MPI.
            from mpi4py import MPI
        except (ImportError, RuntimeError):
            raise BadInput(
                "mpi4py finds no MPI library; install Open MPI or MPICH, or load its module"
            ) from None
        if MPI.COMM_WORLD.Get_size() < 2:
            raise BadInput(
                "fed mpi needs a rank for the coordinator and one for each silo; start it with mpirun -n 3 or the "
                "like, from the MPI that mpi4py uses"
            )
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise BadInput("this MPI was started without threads; give it MPI_THREAD_SERIALIZED or more")
        # The task's own messages, if it has any, must not meet ours.
        self.all = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self.all.Get_rank(), self.all.Get_size()
        near = self.all.Split_type(MPI.COMM_TYPE_SHARED if self.rank else MPI.UNDEFINED)
        self.place_on_host, self.silos_on_host = (near.Get_rank(), near.Get_size()) if self.rank else (0, 0)
        self.names = ["coordinator", *numbered_silos(self.size - 1)]
        self.name = self.names[self.rank]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Abort the job if the block raises. An error on one rank alone would leave the others waiting for ever."""
        try:
            yield
        except BaseException as error:
            self.end_all(error)

    def end_all(self, cause: BaseException) -> NoReturn:
        """Print the error, and abort every rank with its exit code."""
        # Imported late, since it brings torch, which the transport itself does not need.
        from oarlock.launch import exit_status

        error = exit_status.described(cause, self.name)
        if isinstance(cause, KeyboardInterrupt):
            error = Interrupted("stopped at once; the same command resumes")
        # Where all ranks have the same error, the first one's end spares the user the copies.
        time.sleep(min(2.0, 0.3 * self.rank))
        label = "" if isinstance(error, Interrupted) else "error: "
        sys.stdout.flush()
        print(f"oarlock: {label}rank {self.rank}, {self.name}: {error}", file=sys.stderr, flush=True)
        self.all.Abort(error.exit_code)

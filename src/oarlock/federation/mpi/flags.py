"""Which settings `oarlock fed mpi` takes, and whose they are. The command line reads this, so it needs no torch."""

from oarlock import settings
from oarlock.federation_settings import FOR_JOIN, FOR_SERVE

_OF_SEVERAL_RANKS = settings.names(
    settings.MachineSettings, settings.LayoutSettings, settings.LinkSettings
) | {
    "nproc",
    "shared_memory",
    "bucket_mb",
}
OF_SILOS = frozenset(FOR_JOIN - _OF_SEVERAL_RANKS - {"rank"})
"""A silo is one process here, since the ranks that it forked could not use its MPI."""
FOR_MPI = frozenset(FOR_SERVE - {"listen", "rank"} | OF_SILOS | {"partition", "partitions", "silos"})
OF_RANK_0 = FOR_MPI - OF_SILOS

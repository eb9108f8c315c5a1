"""Cross-silo federation from Python. Each function does what the `oarlock fed` command of its name does."""

from oarlock.federation.algorithms import Aggregator, Change
from oarlock.federation.array_silo import ArraySilo, Round
from oarlock.federation.joining import join
from oarlock.federation.membership import init, invite, renew, revoke
from oarlock.federation.mpi.job import mpi
from oarlock.federation.serving import serve
from oarlock.federation.simulation import simulate
from oarlock.federation.status import status

__all__ = [
    "Aggregator",
    "ArraySilo",
    "Change",
    "Round",
    "init",
    "invite",
    "join",
    "mpi",
    "renew",
    "revoke",
    "serve",
    "simulate",
    "status",
]

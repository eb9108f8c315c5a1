"""Cross-silo federation from Python. Each function does what the `oarlock fed` command of its name does."""

from oarlock.federation.array_silo import ArraySilo, Round
from oarlock.federation.coordinator.serve import serve
from oarlock.federation.coordinator.status import status
from oarlock.federation.pki.membership import init, invite, renew, revoke
from oarlock.federation.silo.join import join
from oarlock.federation.simulation import simulate
from oarlock.federation.strategies.server import Aggregator, Change
from oarlock.federation.transport.mpi.launch import mpi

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

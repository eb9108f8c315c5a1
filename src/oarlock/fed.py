"""Cross-silo federation from Python. Each function does what the `oarlock fed` command of its name does."""

from oarlock.federation.array_silo import ArraySilo, Round
from oarlock.federation.audit import audit
from oarlock.federation.coordinator.check import check
from oarlock.federation.coordinator.control import rewind, stop
from oarlock.federation.coordinator.serve import serve
from oarlock.federation.coordinator.status import status
from oarlock.federation.pki.membership import init, invite, move, renew, revoke
from oarlock.federation.report.document import report
from oarlock.federation.silo.join import join
from oarlock.federation.simulation.simulate import simulate
from oarlock.federation.strategies.base import Aggregator, Change, Strategy
from oarlock.federation.transport.mpi.launch import mpi

__all__ = [
    "Aggregator",
    "ArraySilo",
    "Change",
    "Round",
    "Strategy",
    "audit",
    "check",
    "init",
    "invite",
    "join",
    "move",
    "mpi",
    "renew",
    "report",
    "revoke",
    "rewind",
    "serve",
    "simulate",
    "status",
    "stop",
]

"""The silo's side of the MPI transport. It needs no timeouts: when a rank dies, mpirun ends the others."""

import itertools
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from oarlock.federation.pki.identity import Identity
from oarlock.federation.pki.roster import Invite
from oarlock.federation.transport import framing
from oarlock.federation.transport.client import FramedTransport, answer_in
from oarlock.federation.transport.mpi.progress import ProgressThread
from oarlock.federation.transport.mpi.ranks import Ranks

BRIEFING, INVITE, NEW_INVITE, DONE = "mpi/briefing", "mpi/invite", "mpi/new-invite", "mpi/done"


class MpiConnection:
    """Sends requests to rank 0, and matches the replies to them. Any number of threads may use it."""

    def __init__(self, ranks: Ranks) -> None:
        self._progress, self._numbers = (
            ProgressThread(ranks.all, self._receive, ranks.end_all),
            itertools.count(),
        )
        self._answers: dict[int, Future[bytes]] = {}

    def __enter__(self) -> "MpiConnection":
        self._progress.__enter__()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.ask(DONE)
        self._progress.__exit__()

    def _receive(self, _rank: int, message: bytes) -> None:
        number, frame = framing.decode_frame(message)
        self._answers.pop(number).set_result(frame)

    def exchange(self, request: str, frame: bytes, session: str = "", certificate: str = "") -> bytes:
        number, answer = next(self._numbers), Future[bytes]()
        self._answers[number] = answer
        self._progress.send(0, framing.encode_frame([number, request, session, certificate], frame))
        return answer.result()

    def ask(self, request: str) -> dict[str, Any]:
        return answer_in(self.exchange(request, framing.encode_frame({})))[0]

    def invite_for(self, folder: Path) -> Invite:
        """Get this silo's invite from rank 0.

        The earlier invite is reused while its key is in `folder`, since an update counts only as long as its
        sender's key does.
        """
        invite = Invite(**self.ask(INVITE))
        return invite if Identity(invite, folder).is_in_date() else Invite(**self.ask(NEW_INVITE))


class MpiTransport(FramedTransport):
    def __init__(self, connection: MpiConnection, invite: Invite, folder: Path) -> None:
        super().__init__(invite, folder, "rank 0")
        self._connection = connection

    def _exchange(self, request: str, frame: bytes) -> bytes:
        own = self._identity.credentials
        return self._connection.exchange(request, frame, self._session, own.certificate if own else "")

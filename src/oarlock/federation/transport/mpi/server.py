"""Rank 0's side of the MPI transport. The ranks of one job trust each other, so it hands out the invites itself."""

import threading
from functools import partial
from typing import Any

from oarlock.federation.coordinator.auth import Authenticator
from oarlock.federation.pki import certificates, membership
from oarlock.federation.transport import framing
from oarlock.federation.transport.dispatcher import Dispatcher, RpcCall
from oarlock.federation.transport.mpi.client import BRIEFING, DONE, INVITE, NEW_INVITE
from oarlock.federation.transport.mpi.progress import ProgressThread
from oarlock.federation.transport.mpi.ranks import Ranks


class MpiServer:
    """Answers the silos' start-up requests itself, and passes all others to a `Dispatcher`.

    `briefing` holds the settings that rank 0 shares with the silos. On a clean exit it waits until every silo is
    done.
    """

    def __init__(self, ranks: Ranks, auth: Authenticator, briefing: dict[str, Any]) -> None:
        self._ranks, self._folder, self._briefing = ranks, auth.roster.folder, briefing
        self._dispatcher, self._done = Dispatcher(auth), threading.Semaphore(0)
        self._progress = ProgressThread(ranks.all, self._receive, ranks.end_all)

    def __enter__(self) -> "MpiServer":
        self._progress.__enter__()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # A silo that the rounds did not wait for still needs its answers.
        if kind is None:
            for _silo in range(1, self._ranks.size):
                self._done.acquire()
        self._dispatcher.close()
        self._progress.__exit__()

    def _reply(self, rank: int, number: int, frame: bytes) -> None:
        self._progress.send(rank, framing.encode_frame(number, frame))

    def _receive(self, rank: int, message: bytes) -> None:
        (number, request, session, certificate), frame = framing.decode_frame(message)
        reply = partial(self._reply, rank, number)
        if request in (INVITE, NEW_INVITE):
            reply(
                framing.encode_frame({"answer": self._invite(self._ranks.names[rank], request == NEW_INVITE)})
            )
        elif request == BRIEFING:
            reply(framing.encode_frame({"answer": self._briefing}))
        elif request == DONE:
            reply(framing.encode_frame({"answer": {}}))
            self._done.release()
        else:
            holder = certificates.as_der(certificate) if certificate else None
            self._dispatcher.take(RpcCall(holder, session, request, lambda: frame, reply))

    def _invite(self, silo: str, anew: bool) -> dict[str, Any]:
        path = membership.invite_path(self._folder, silo)
        if anew or not path.exists():
            membership.renew(self._folder, silo)
        return membership.read_invite(path).model_dump()

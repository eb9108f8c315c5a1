"""The silo's side of the MQTT transport: signed, encrypted requests, answered on the silo's own topic."""

import contextlib
import itertools
import os
import queue
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from oarlock.federation.pki.roster import Invite, hash_of
from oarlock.federation.protocol import Refused, Unreachable
from oarlock.federation.transport import framing
from oarlock.federation.transport.client import FramedTransport
from oarlock.federation.transport.mqtt import envelopes
from oarlock.federation.transport.mqtt.broker import Broker
from oarlock.federation.transport.mqtt.bucket import S3Bucket
from oarlock.federation.transport.mqtt.envelopes import Envelope, EnvelopeHeader, Exchange, Forged

_HELLO_SECONDS = 5.0
Inbox = queue.SimpleQueue[bytes | Unreachable]
Opened = TypeVar("Opened")


class MqttTransport(FramedTransport):
    def __init__(self, invite: Invite, folder: Path) -> None:
        assert invite.mqtt
        super().__init__(invite, folder, invite.mqtt.broker, bucket=invite.mqtt.bucket)
        self._up, down = (envelopes.topic(invite.federation, way, invite.silo) for way in ("up", "down"))
        self._bucket, self._bucket_is_checked = S3Bucket(invite.mqtt, invite.federation, folder), False
        self._broker = Broker(
            invite.mqtt,
            [down, envelopes.topic(invite.federation, "notice")],
            self._receive,
            lambda: self._give_up("the connection to the broker was lost"),
        )
        self._inboxes: dict[bytes, Inbox] = {}
        self._numbers = itertools.count()
        self._coordinator: bytes | None = None
        self._signs_notices, self._heard_other_version = True, False
        self._notices: set[bytes] = set()

    def close(self) -> None:
        self._broker.close()
        self._give_up("the connection is closed")
        super().close()

    def _receive(self, _topic: str, packet: bytes) -> None:
        is_our_version, kind, name, rest = envelopes.parts_of(packet)
        if not is_our_version:
            # It cannot be verified, so it only explains a silence.
            self._heard_other_version = True
        elif kind == envelopes.NOTICE:
            if self._is_news(name, rest):
                self._give_up("the coordinator has left the broker, or has just come back")
        elif inbox := self._inboxes.get(name):
            inbox.put(rest)

    def _is_news(self, name: bytes, rest: bytes) -> bool:
        """Whether a notice is the coordinator's, and not a replay. An older coordinator's cannot be checked."""
        if self._coordinator and not self._signs_notices:
            return True
        if name in self._notices:
            return False
        try:
            self._from_coordinator(rest, envelopes.notice_context(self._invite.federation, name))
        except Forged:
            return False
        self._notices.add(name)
        return True

    def _from_coordinator(self, frame: bytes, context: str) -> str:
        """The statement in a frame that the coordinator signed."""
        found = envelopes.checked(frame, context, self._invite.authority)
        if not (found.signer and found.signer.is_coordinator):
            raise Forged
        return found.statement

    def _give_up(self, why: str) -> None:
        """Fail all pending requests.

        A request or its answer may have been lost, and the coordinator may have a new key.
        """
        self._coordinator = None
        for inbox in list(self._inboxes.values()):
            inbox.put(Unreachable(why))

    @contextlib.contextmanager
    def _listening(self, name: bytes) -> Iterator[Inbox]:
        self._inboxes[name] = inbox = Inbox()
        try:
            yield inbox
        finally:
            del self._inboxes[name]

    def _first_genuine(self, inbox: Inbox, timeout: float, opened: Callable[[bytes], Opened]) -> Opened:
        """Wait for the first packet that `opened` accepts, ignoring forged ones."""
        deadline = time.monotonic() + timeout
        why = "it is not at the broker, or the broker drops the messages"
        with contextlib.suppress(queue.Empty):
            while (left := deadline - time.monotonic()) > 0:
                if isinstance(item := inbox.get(timeout=left), Unreachable):
                    raise item
                with contextlib.suppress(Forged):
                    return opened(item)
                why = "an answer lacked the valid signature of this invite's coordinator; check both clocks"
        if self._heard_other_version:
            why = (
                f"it does not speak version {envelopes.VERSION} of the transport; use its version of Oarlock"
            )
        self._coordinator, self._heard_other_version = None, False
        raise Unreachable(why)

    def _greet(self) -> bytes:
        """Ask for the coordinator's X25519 public key, which is new at each of its starts."""
        name, invite, own = os.urandom(32), self._invite, self._identity.credentials
        context = envelopes.hello_context(invite.federation, invite.silo, name)
        hello = envelopes.signed(
            own, context, "" if own else envelopes.token_proof(hash_of(invite.token), context)
        )

        def opened(rest: bytes) -> str:
            return self._from_coordinator(rest, envelopes.welcome_context(invite.federation, name))

        with self._listening(name) as inbox:
            self._broker.publish(self._up, envelopes.packet(envelopes.HELLO, name, hello))
            welcome = self._first_genuine(inbox, _HELLO_SECONDS, opened)
        self._signs_notices = welcome.endswith(envelopes.SIGNS_NOTICES)
        self._coordinator = key = bytes.fromhex(welcome)
        return key

    def _connect(self) -> None:
        self._broker.connect()
        if not self._bucket_is_checked:
            self._bucket.check(self._invite.silo)
            self._bucket_is_checked = True
        if not self._coordinator:
            self._greet()

    def _exchange(self, request: str, frame: bytes) -> bytes:
        if len(frame) > framing.MESSAGE_BYTES:
            raise Refused("invalid", f"a message may have {framing.MESSAGE_BYTES:,} bytes at most")
        self._connect()
        key, invite = X25519PrivateKey.generate(), self._invite

        def opened(rest: bytes) -> Envelope:
            found = exchange.open("answer", rest, invite.authority)
            if not (found.signer and found.signer.is_coordinator):
                raise Forged
            return found

        with self._listening(name := key.public_key().public_bytes_raw()) as inbox:
            exchange = Exchange(invite.federation, invite.silo, name, self._coordinator or self._greet(), key)
            header = EnvelopeHeader(session=self._session, number=next(self._numbers), request=request)
            packet = exchange.seal("request", self._identity.credentials, header, frame, self._bucket)
            self._broker.publish(self._up, packet)
            answer = self._first_genuine(inbox, framing.timeout_for(request), opened)
        return exchange.frame_of("answer", answer, self._bucket)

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

from oarlock.federation.pki.roster import Invite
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

    def close(self) -> None:
        self._broker.close()
        self._give_up("the connection is closed")
        super().close()

    def _receive(self, _topic: str, packet: bytes) -> None:
        is_our_version, kind, name, rest = envelopes.parts_of(packet)
        # Neither of the first two is signed. All that they can do is to make the silo ask again.
        if not is_our_version:
            self._give_up(
                f"it does not speak version {envelopes.VERSION} of the transport; use its version of Oarlock"
            )
        elif kind == envelopes.NOTICE:
            self._give_up("the coordinator has left the broker, or has just come back")
        elif inbox := self._inboxes.get(name):
            inbox.put(rest)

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
        self._coordinator = None
        raise Unreachable(why)

    def _greet(self) -> bytes:
        """Ask for the coordinator's X25519 public key, which is new at each of its starts."""
        name, invite = os.urandom(32), self._invite

        def opened(rest: bytes) -> bytes:
            found = envelopes.checked(
                rest, envelopes.welcome_context(invite.federation, name), invite.authority
            )
            if not (found.signer and found.signer.is_coordinator):
                raise Forged
            return bytes.fromhex(found.statement)

        with self._listening(name) as inbox:
            self._broker.publish(self._up, envelopes.packet(envelopes.HELLO, name))
            self._coordinator = key = self._first_genuine(inbox, _HELLO_SECONDS, opened)
        return key

    def _exchange(self, request: str, frame: bytes) -> bytes:
        if len(frame) > framing.MESSAGE_BYTES:
            raise Refused("invalid", f"a message may have {framing.MESSAGE_BYTES:,} bytes at most")
        self._broker.connect()
        if not self._bucket_is_checked:
            self._bucket.check(self._invite.silo)
            self._bucket_is_checked = True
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

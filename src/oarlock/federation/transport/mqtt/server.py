"""The coordinator's side of the MQTT transport. Like the silos, it only dials out."""

import collections
import contextlib
import hmac
import os
import threading
import time
from functools import partial

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from oarlock.errors import BadInput, TrainingFailed
from oarlock.federation.coordinator.auth import Authenticator
from oarlock.federation.pki import certificates
from oarlock.federation.pki.roster import RosterEntry
from oarlock.federation.pki.signatures import Signer
from oarlock.federation.protocol import Refused, Unreachable
from oarlock.federation.transport import framing
from oarlock.federation.transport.dispatcher import Dispatcher, RpcCall
from oarlock.federation.transport.mqtt import envelopes
from oarlock.federation.transport.mqtt.broker import Broker
from oarlock.federation.transport.mqtt.bucket import S3Bucket
from oarlock.federation.transport.mqtt.envelopes import Envelope, Exchange, Forged
from oarlock.federation.transport.mqtt.replays import ReplayFilter

SWEEP_SECONDS, OBJECT_SECONDS = 60.0, 2 * framing.CHUNK_SECONDS
MOST_UNSIGNED, UNSIGNED_SECONDS = 20, 10.0
"""How many packets without a member's signature are answered on a silo's topic, and in what time."""
_LONGEST_PAUSE = 2.0
_NO_BUCKET = "the coordinator cannot use the bucket at the moment"


class MqttServer:
    """Verifies the silos' packets for a `Dispatcher`, reconnects to the broker, and sweeps the bucket of orphans."""

    def __init__(self, auth: Authenticator) -> None:
        self._auth, roster = auth, auth.roster
        self._federation = federation = roster.current()
        assert federation.mqtt
        self._url, self._own = federation.mqtt.broker, roster.coordinator_credentials()
        # With a new key at each start, no request of an earlier one can be played again.
        self._key = X25519PrivateKey.generate()
        self._public = self._key.public_key().public_bytes_raw()
        self._replays = ReplayFilter()
        self._unsigned: collections.deque[bytes] = collections.deque(maxlen=4096)
        self._proven: set[bytes] = set()
        """The names of hellos and enrolments that came with a member's key or token. Each is answered once."""
        self._answered: collections.Counter[tuple[str, bool]] = collections.Counter()
        self._counted_since = time.monotonic()
        self._lost, self._ended = threading.Event(), threading.Event()
        self._bucket = S3Bucket(federation.mqtt, federation.id, roster.folder)
        up = envelopes.topic(federation.id, "up", "+")
        self._broker = Broker(federation.mqtt, [up], self._receive, self._lost.set, self._notice)

    def __enter__(self) -> "MqttServer":
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._leave)
            self._dispatcher = Dispatcher(self._auth)
            cleanup.callback(self._dispatcher.close)
            try:
                self._bucket.sweep(0)
                self._arrive()
            except Unreachable as error:
                raise TrainingFailed(
                    f"cannot coordinate through {self._url} ({error}); check the address, and run this again"
                ) from None
            self._cleanup = cleanup.pop_all()
        for target in (self._stay_connected, self._sweep):
            threading.Thread(target=target, name="oarlock-mqtt", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._lost.set()
        self._cleanup.close()
        try:
            self._bucket.sweep(0)
        except (Unreachable, BadInput) as error:
            self._auth.say(f"{error}; any objects that are left go at the next fed serve")

    def _notice(self) -> tuple[str, bytes]:
        """A notice and its topic. Each has a new name, since a silo heeds a name once."""
        name, federation = os.urandom(32), self._federation.id
        signature = envelopes.signed(self._own, envelopes.notice_context(federation, name), "")
        return envelopes.topic(federation, "notice"), envelopes.packet(envelopes.NOTICE, name, signature)

    def _arrive(self) -> None:
        """Connect, and publish a notice that makes the silos repeat what they asked while nobody was listening."""
        self._broker.connect()
        self._broker.publish(*self._notice())

    def _leave(self) -> None:
        with contextlib.suppress(Unreachable):
            self._broker.publish(*self._notice())
        self._broker.close()

    def _stay_connected(self) -> None:
        while self._lost.wait() and not self._ended.is_set():
            self._auth.say(f"lost the broker {self._url}; the rounds continue once it is back")
            pause = 0.05
            while not self._ended.wait(pause := min(_LONGEST_PAUSE, 1.5 * pause)):
                self._lost.clear()
                try:
                    self._arrive()
                except BadInput as error:
                    self._auth.report(str(error))
                except Unreachable:
                    continue
                else:
                    self._auth.say(f"in touch with {self._url} again")
                    break

    def _sweep(self) -> None:
        self._auth.log_expired()
        while not self._ended.wait(SWEEP_SECONDS):
            self._auth.log_expired()
            try:
                self._bucket.sweep(OBJECT_SECONDS)
            except (Unreachable, BadInput) as error:
                self._auth.report(str(error))

    def _publish(self, silo: str, packet: bytes) -> None:
        with contextlib.suppress(Unreachable):
            self._broker.publish(envelopes.topic(self._federation.id, "down", silo), packet)

    def _receive(self, topic: str, packet: bytes) -> None:
        is_our_version, kind, name, rest = envelopes.parts_of(packet)
        if not (member := self._auth.roster.current().silos.get(silo := topic.rpartition("/")[2])):
            return
        if kind == envelopes.HELLO or not is_our_version:
            if self._should_welcome(silo, member, name, rest):
                context = envelopes.welcome_context(self._federation.id, name)
                welcome = envelopes.signed(self._own, context, self._public.hex() + envelopes.SIGNS_NOTICES)
                self._publish(silo, envelopes.packet(envelopes.WELCOME, name, welcome))
        elif kind == envelopes.REQUEST:
            with contextlib.suppress(Forged):
                exchange = Exchange(self._federation.id, silo, name, self._public, self._key)
                self._admit(member, exchange, exchange.open("request", rest, self._federation.authority))

    def _should_welcome(self, silo: str, member: RosterEntry, name: bytes, rest: bytes) -> bool:
        if name in self._proven:
            return False
        context, has_token = envelopes.hello_context(self._federation.id, silo, name), False
        with contextlib.suppress(Forged):
            hello = envelopes.checked(rest, context, self._federation.authority)
            if _is_current(hello.signer, member):
                self._proven.add(name)
                return True
            if member.token_hash:
                due = envelopes.token_proof(member.token_hash, context)
                has_token = hmac.compare_digest(hello.statement.encode(), due.encode())
        return self._allows_unsigned(silo, name, has_token)

    def _allows_unsigned(self, silo: str, name: bytes, has_token: bool) -> bool:
        """Whether to answer a packet that no member signed: older silos' hellos, enrolments, and what will be denied.

        Those with the invite's token are counted apart, so that strangers cannot keep a silo from enrolling.
        """
        if time.monotonic() - self._counted_since > UNSIGNED_SECONDS:
            self._counted_since = time.monotonic()
            self._answered.clear()
        if name in self._proven or self._answered[silo, has_token] >= MOST_UNSIGNED:
            return False
        self._answered[silo, has_token] += 1
        if has_token:
            self._proven.add(name)
        return True

    def _admit(self, member: RosterEntry, exchange: Exchange, envelope: Envelope) -> None:
        """Drop replayed requests, and dispatch the others with their signer's certificate, if they have a valid one."""
        header, signer, certificate = envelope.header, envelope.signer, None
        if signer and not signer.is_coordinator and signer.name == exchange.silo:
            certificate = certificates.as_der(envelope.certificate)
        if certificate and _is_current(signer, member):
            if not self._replays.is_new(exchange.silo, header.session, header.number):
                return
            if self._replays.is_superseded(exchange.silo, header.session, header.request):
                return
        else:
            is_enrolment = header.request == "enrol"
            if exchange.name in self._unsigned or (
                is_enrolment and not 0 < len(envelope.inline) <= framing.ENROL_BYTES
            ):
                return
            if not self._allows_unsigned(
                exchange.silo, exchange.name, is_enrolment and _has_token(envelope, member)
            ):
                return
            self._unsigned.append(exchange.name)
        # Without a certificate, the dispatcher refuses all but an enrolment.
        read, reply = partial(self._read, exchange, envelope), partial(self._reply, exchange, envelope)
        self._dispatcher.take(RpcCall(certificate, header.session, header.request, read, reply))

    def _read(self, exchange: Exchange, envelope: Envelope) -> bytes:
        try:
            return exchange.frame_of("request", envelope, self._bucket)
        except Refused as refusal:
            self._auth.report(f"{refusal}, from {exchange.silo}")
            raise
        except (Unreachable, BadInput) as error:
            self._auth.report(str(error))
            raise Refused("again", _NO_BUCKET) from None

    def _reply(self, exchange: Exchange, envelope: Envelope, frame: bytes) -> None:
        seal = partial(exchange.seal, "answer", self._own, envelope.header, bucket=self._bucket)
        try:
            packet = seal(frame)
        except (Unreachable, Refused, BadInput) as error:
            self._auth.report(str(error))
            packet = seal(framing.encode_frame({"reason": "again", "error": _NO_BUCKET}))
        self._publish(exchange.silo, packet)


def _is_current(signer: Signer | None, member: RosterEntry) -> bool:
    return signer is not None and signer.fingerprint == member.key


def _has_token(enrolment: Envelope, member: RosterEntry) -> bool:
    with contextlib.suppress(Refused):
        match framing.decode_frame(enrolment.inline)[0]:
            case {"token": str(token)}:
                return member.is_invited_by(token)
    return False

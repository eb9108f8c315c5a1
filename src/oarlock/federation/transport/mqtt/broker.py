"""One party's connection to the MQTT broker. The broker is not trusted, and need not store anything."""

import contextlib
import logging
import os
import secrets
import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion

from oarlock.errors import BadInput
from oarlock.federation.protocol import Unreachable
from oarlock.federation.transport.endpoints import Endpoints

USER, PASSWORD = "OARLOCK_MQTT_USER", "OARLOCK_MQTT_PASSWORD"
CERTIFICATE, KEY = "OARLOCK_MQTT_CERTIFICATE", "OARLOCK_MQTT_KEY"
_CONNECT_SECONDS, _KEEPALIVE_SECONDS, _FLUSH_SECONDS = 15.0, 30, 2.0
_BAD_PASSWORD, _NOT_AUTHORISED = 134, 135


class _DirectClient(Client):
    def _get_proxy(self) -> None:
        """Use no proxy. With PySocks installed, paho would take one from the environment."""


def _tls(endpoints: Endpoints) -> ssl.SSLContext:
    context = ssl.create_default_context()
    certificate, key = os.environ.get(CERTIFICATE), os.environ.get(KEY) or None
    try:
        if endpoints.ca:
            context.load_verify_locations(cadata=endpoints.ca)
    except (ssl.SSLError, TypeError):
        raise BadInput("the certificates under mqtt.ca are damaged; ask for the invite again") from None
    try:
        if certificate or key:
            context.load_cert_chain(certificate or "", key, password="")
    except OSError:
        raise BadInput(
            f"{CERTIFICATE} and {KEY} should name a certificate and its key, as PEM files"
        ) from None
    return context


class Broker:
    """A TLS connection to the broker, subscribed to `topics`."""

    def __init__(
        self,
        endpoints: Endpoints,
        topics: Sequence[str],
        on_message: Callable[[str, bytes], None],
        on_loss: Callable[[], None],
        will: Callable[[], tuple[str, bytes]] | None = None,
    ) -> None:
        """The callbacks run on paho's network thread.

        `will` gives each connection the topic and message that the broker publishes if this party dies.
        """
        self._url, self._address, self._tls = endpoints.broker, endpoints.broker_address(), _tls(endpoints)
        self._topics, self._on_message, self._on_loss, self._will = topics, on_message, on_loss, will
        self._user, self._password = os.environ.get(USER), os.environ.get(PASSWORD)
        if self._password and not self._user:
            raise BadInput(f"{PASSWORD} is set and {USER} is not; set both")
        self._connecting, self._is_closed = threading.Lock(), False
        self._client: Client | None = None
        self._last: MQTTMessageInfo | None = None

    def connect(self) -> None:
        """Connect if need be, and return once the topics are subscribed to.

        Each session starts clean, with nothing to resend.
        """
        with self._connecting:
            if self._is_closed:
                raise Unreachable("the connection is closed")
            if self._client and self._client.is_connected():
                return
            self._drop()
            ready: Future[None] = Future()
            client = self._new_client(ready)
            try:
                client.connect(*self._address, _KEEPALIVE_SECONDS)
                self._client, connection = client, client.socket()
                assert isinstance(connection, socket.socket)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                client.loop_start()
                ready.result(_CONNECT_SECONDS)
            except (OSError, Unreachable, BadInput) as error:
                self._drop()
                raise self._trouble(error) from None

    def _trouble(self, error: Exception) -> Exception:
        if isinstance(error, ssl.SSLCertVerificationError):
            return BadInput(
                f"the certificate of the broker {self._url} is not trusted: {error.verify_message.rstrip('.')}; "
                "check the address, or give fed init its authority with --ca-file"
            )
        if isinstance(error, OSError):
            return Unreachable(f"the broker does not answer: {error.strerror or str(error) or 'timed out'}")
        return error

    def _new_client(self, ready: Future[None]) -> Client:
        def settle(error: Exception | None) -> None:
            with contextlib.suppress(InvalidStateError):
                ready.set_exception(error) if error else ready.set_result(None)

        def connected(client: Client, _data: Any, _flags: Any, reason: Any, _properties: Any) -> None:
            if reason.value in (_BAD_PASSWORD, _NOT_AUTHORISED):
                settle(BadInput(f"the broker {self._url} refuses this login; check {USER} and {PASSWORD}"))
            elif reason.is_failure:
                settle(Unreachable(f"the broker refuses to connect: {reason}"))
            else:
                client.subscribe([(topic, 1) for topic in self._topics])

        def subscribed(_client: Client, _data: Any, _id: int, reasons: Any, _properties: Any) -> None:
            refusal = (
                f"the broker {self._url} lets this login not read {' or '.join(self._topics)}; allow that"
            )
            settle(BadInput(refusal) if any(each.is_failure for each in reasons) else None)

        def received(_client: Client, _data: Any, message: MQTTMessage) -> None:
            try:
                if not message.retain:
                    self._on_message(message.topic, bytes(message.payload))
            except Exception:
                # It would end the network's thread, and leave this party deaf.
                logging.getLogger(__name__).exception("a message from the broker could not be read")

        def lost(*_: Any) -> None:
            settle(Unreachable(f"the broker hung up; if it wants a client certificate, set {CERTIFICATE}"))
            self._on_loss()

        name = f"oarlock{secrets.token_hex(8)}"
        client = _DirectClient(CallbackAPIVersion.VERSION2, name, reconnect_on_failure=False)
        client.on_connect, client.on_subscribe = connected, subscribed
        client.on_message, client.on_disconnect = received, lost
        client.connect_timeout = _CONNECT_SECONDS
        client.tls_set_context(self._tls)
        if self._user:
            client.username_pw_set(self._user, self._password)
        if self._will:
            client.will_set(*self._will(), qos=1)
        return client

    def publish(self, topic: str, payload: bytes) -> None:
        if (client := self._client) is None or (sent := client.publish(topic, payload, qos=1)).rc:
            raise Unreachable("the connection to the broker was lost")
        self._last = sent

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(RuntimeError, ValueError):
            if self._last and self._client and self._client.is_connected():
                self._last.wait_for_publish(_FLUSH_SECONDS)
        with self._connecting:
            self._drop()

    def _drop(self) -> None:
        client, self._client = self._client, None
        if client:
            client.on_disconnect = None
            client.disconnect()
            client.loop_stop()

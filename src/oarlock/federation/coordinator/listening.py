"""Answer silos on their federation's transport: HTTPS or MQTT."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from oarlock import extras
from oarlock.comm.network import is_loopback
from oarlock.errors import BadInput
from oarlock.federation.coordinator.auth import Authenticator
from oarlock.federation.pki.roster import Federation, Roster
from oarlock.federation.transport import web_thread
from oarlock.federation.transport.https.server import Routes


def check_can_listen(roster: Roster, listen: str | None) -> None:
    if roster.current().mqtt:
        extras.require("mqtt", "a federation on MQTT")
        if listen:
            raise BadInput(
                f"the federation in {roster.folder} meets at a broker, so nobody listens; leave out --listen"
            )
    if not roster.expected():
        raise BadInput(f"all silos of {roster.folder} are revoked or have not joined; make a new federation")


def _addresses(federation: Federation, listen: str | None) -> list[tuple[str, int]]:
    """Where to listen: on loopback if the invites name only loopback hosts, and otherwise on every interface."""
    host, port = web_thread.split_address(listen, "") if listen else ("", federation.port)
    if host or not all(map(is_loopback, federation.hosts)):
        return [(host, port)]
    local = dict.fromkeys("127.0.0.1" if each == "localhost" else each for each in federation.hosts)
    return [(each, port) for each in local]


@contextmanager
def accepting_silos(auth: Authenticator, listen: str | None = None) -> Iterator[str]:
    """Answer silos on the federation's transport, and yield the address at which they reach it."""
    federation = auth.roster.current()
    if federation.mqtt:
        from oarlock.federation.transport.mqtt.server import MqttServer

        with MqttServer(auth):
            yield federation.mqtt.broker
        return
    with ExitStack() as cleanup:
        listeners: list[socket.socket] = [
            cleanup.enter_context(web_thread.listen(*address, "stop what is using it, or give --listen"))
            for address in _addresses(federation, listen)
        ]
        routes = Routes(auth)
        with web_thread.serving(
            routes.app, listeners, auth.roster.coordinator_tls(), routes.background_tasks
        ):
            yield f"{federation.hosts[0]}:{federation.port}"

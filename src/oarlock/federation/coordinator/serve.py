"""`oarlock fed serve`: run a coordinator over HTTPS or MQTT, with its status page."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from oarlock import extras
from oarlock.comm.network import is_loopback
from oarlock.config.federation import FOR_SERVE
from oarlock.errors import BadInput
from oarlock.federation import naming
from oarlock.federation.coordinator import page, run_settings, run_setup
from oarlock.federation.coordinator.auth import Authenticator
from oarlock.federation.pki.roster import Federation, Roster, StrPath
from oarlock.federation.transport import web_thread
from oarlock.federation.transport.https.server import Routes
from oarlock.launch import api
from oarlock.training.reports import Result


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


def serve(folder: StrPath, task: naming.Named | None = None, /, **settings: Any) -> Result:
    """Coordinate until the last round is over. Called again, it resumes the run."""
    roster = Roster(folder)
    flags, own = run_settings.split_off_aggregator(settings)
    source, explicit = naming.resolve(task, flags, FOR_SERVE, "serve")
    choice, federation = run_settings.choose(roster.folder, source, explicit, own), roster.current()
    if federation.mqtt:
        extras.require("mqtt", "a federation on MQTT")
        if choice.settings.listen:
            raise BadInput(
                f"the federation in {roster.folder} meets at a broker, so nobody listens; leave out --listen"
            )
    if not roster.expected():
        raise BadInput(f"all silos of {roster.folder} are revoked or have not joined; make a new federation")
    with ExitStack() as cleanup:
        run = cleanup.enter_context(run_setup.open_run(roster.folder, source, choice, roster.expected))
        auth = Authenticator(run.coordinator.service, roster, api.say)
        address = cleanup.enter_context(accepting_silos(auth, choice.settings.listen))
        run.coordinator.page = cleanup.enter_context(page.served(roster.folder, choice.settings.page))
        print(
            f"Coordinating {', '.join(roster.expected())} at {address}\n"
            f"{run.summary()}\n"
            f"Status page: {run.coordinator.page}",
            flush=True,
        )
        return run.coordinate()

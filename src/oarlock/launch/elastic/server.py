"""The rendezvous server: a thread in one node's agent, to which all agents stay connected.

It turns their messages and lost connections into events for `RendezvousState`, which makes the decisions.
"""

import contextlib
import selectors
import socket
import threading
import time

from oarlock.launch.elastic.connection import BEAT_SECONDS, PROTOCOL, JsonConnection, Message
from oarlock.launch.elastic.rendezvous import Node, RendezvousParameters, RendezvousState, failure
from oarlock.version import __version__

_HELLO_SECONDS, _FAREWELL_SECONDS = 10.0, 2.0


def terms(params: RendezvousParameters) -> dict[str, object]:
    """What all agents of a job must agree on, by the names that an error shows."""
    nnodes = (
        f"{params.min_nodes}:{params.max_nodes}"
        if params.min_nodes < params.max_nodes
        else str(params.max_nodes)
    )
    return {
        "Oarlock": f"{__version__} (protocol {PROTOCOL})",
        "--nnodes": nnodes,
        "--max-restarts": params.max_restarts,
        **params.job,
    }


class RendezvousServer:
    def __init__(
        self, listener: socket.socket, params: RendezvousParameters, heartbeat_timeout: float, has_owner: bool
    ) -> None:
        """Start serving.

        An owner is the `--hosts` command that started the agents: the job waits for it, and ends with it.
        """
        self._listener, self._params, self._heartbeat_timeout = listener, params, heartbeat_timeout
        self._state = RendezvousState(params, time.monotonic(), has_owner)
        self._connections: dict[JsonConnection, Node | None] = {}
        self._owner: JsonConnection | None = None
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="oarlock-rendezvous", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        beat_at = 0.0
        with self._listener, self._selector:
            while not (self._state.final_status or self._stopped.is_set()):
                self._listen()
                self._state.advance(now := time.monotonic())
                while self._state.notices:
                    text = self._state.notices.pop(0)
                    for connection in [self._owner] if self._owner else self._connections:
                        connection.send("say", text=text)
                if self._connections and now - beat_at > BEAT_SECONDS:
                    beat_at = now
                    for connection in self._connections:
                        connection.send("beat")
            if self._state.final_status:
                for connection in self._connections:
                    connection.send("end", outcome=self._state.final_status)
            # Closing a socket with unread heartbeats could destroy the last message on it.
            deadline = time.monotonic() + (_FAREWELL_SECONDS if self._state.final_status else 0)
            while self._connections and time.monotonic() < deadline:
                self._listen()
            for connection in self._connections:
                connection.close()

    def _listen(self) -> None:
        """Accept connections, handle their messages, and drop those that are lost."""
        for key, _ in self._selector.select(0.05):
            if isinstance(connection := key.fileobj, JsonConnection):
                for message in connection.receive():
                    try:
                        self._take(connection, message)
                    except (KeyError, TypeError):
                        connection.is_open = False
                continue
            with contextlib.suppress(OSError):
                self._connections[connection := JsonConnection(self._listener.accept()[0])] = None
                self._selector.register(connection, selectors.EVENT_READ)
        for connection, node in list(self._connections.items()):
            if connection.is_lost(
                self._heartbeat_timeout if node or connection is self._owner else _HELLO_SECONDS
            ):
                del self._connections[connection]
                self._selector.unregister(connection)
                connection.close()
                if node:
                    self._state.lose(node)
                elif connection is self._owner:
                    self._state.final_status = self._state.final_status or failure(
                        "the launching command has gone"
                    )

    def _take(self, connection: JsonConnection, message: Message) -> None:
        node, kind = self._connections[connection], message["kind"]
        if kind == "hello" and node is None:
            self._greet(connection, message)
        elif kind == "interrupt" and (node or connection is self._owner):
            self._state.interrupt(node)
        elif kind == "ready" and node:
            node.port = int(message["port"])
        elif kind == "ended" and node:
            self._state.report(node, message["outcome"])

    def _greet(self, connection: JsonConnection, hello: Message) -> None:
        """Admit a node or the owner, unless its terms differ from the job's."""
        for name, ours in terms(self._params).items():
            if (theirs := hello["terms"].get(name)) != ours:
                connection.send(
                    "end",
                    outcome=failure(
                        f"this node has {name} {theirs}, and the job at its --rdzv-endpoint has {ours}; "
                        f"make them the same",
                        "BadInput",
                    ),
                )
                return
        if (who := hello["node"]) is None:
            self._owner, self._state.may_start = connection, True
            return
        self._connections[connection] = node = Node(
            connection.send,
            who["name"],
            who["rank"],
            who["nproc"],
            address=connection.peer_address,
            via=connection.local_address,
            hosts_server=who["hosts_hub"],
        )
        # If the previous server died, the nodes still know their launch's id and how often it has restarted.
        self._state.launch = hello["launch"] or self._state.launch
        self._state.restarts = max(self._state.restarts, hello["restarts"])
        self._state.arrive(node, time.monotonic())

"""The rendezvous: a thread in one node's launcher, to which every launcher keeps a line."""

import contextlib
import selectors
import socket
import threading
import time

from oarlock.launch.elastic.connection import BEAT_SECONDS, PROTOCOL, Line, Message
from oarlock.launch.elastic.rendezvous import Muster, Node, Rules, failure
from oarlock.version import __version__

_HELLO_SECONDS, _FAREWELL_SECONDS = 10.0, 2.0


def terms(rules: Rules) -> dict[str, object]:
    """What all launchers of a job must agree on."""
    nnodes = f"{rules.fewest}:{rules.most}" if rules.fewest < rules.most else str(rules.most)
    return {
        "Oarlock": f"{__version__} (protocol {PROTOCOL})",
        "--nnodes": nnodes,
        "--max-restarts": rules.max_restarts,
        **rules.job,
    }


class Hub:
    def __init__(self, listener: socket.socket, rules: Rules, silence: float, has_owner: bool) -> None:
        """An owner is a command that started the nodes from outside. The job ends with it."""
        self._listener, self._rules, self._silence = listener, rules, silence
        self._muster = Muster(rules, time.monotonic(), has_owner)
        self._lines: dict[Line, Node | None] = {}
        self._owner: Line | None = None
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="oarlock-hub", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        beat_at = 0.0
        with self._listener, self._selector:
            while not (self._muster.ending or self._stopped.is_set()):
                self._listen()
                self._muster.advance(now := time.monotonic())
                while self._muster.remarks:
                    text = self._muster.remarks.pop(0)
                    for line in [self._owner] if self._owner else self._lines:
                        line.send("say", text=text)
                for line in self._lines if now - beat_at > BEAT_SECONDS else ():
                    beat_at = now
                    line.send("beat")
            for line in self._lines if self._muster.ending else ():
                line.send("end", outcome=self._muster.ending)
            # Closing a line with unread heartbeats could destroy the last message on it.
            deadline = time.monotonic() + (_FAREWELL_SECONDS if self._muster.ending else 0)
            while self._lines and time.monotonic() < deadline:
                self._listen()
            for line in self._lines:
                line.close()

    def _listen(self) -> None:
        for key, _ in self._selector.select(0.05):
            if isinstance(line := key.fileobj, Line):
                for message in line.receive():
                    try:
                        self._take(line, message)
                    except (KeyError, TypeError):
                        line.is_open = False
                continue
            with contextlib.suppress(OSError):
                self._lines[line := Line(self._listener.accept()[0])] = None
                self._selector.register(line, selectors.EVENT_READ)
        for line, node in list(self._lines.items()):
            if line.is_lost(self._silence if node or line is self._owner else _HELLO_SECONDS):
                del self._lines[line]
                self._selector.unregister(line)
                line.close()
                if node:
                    self._muster.lose(node)
                elif line is self._owner:
                    self._muster.ending = self._muster.ending or failure("the launching command has gone")

    def _take(self, line: Line, message: Message) -> None:
        node, kind = self._lines[line], message["kind"]
        if kind == "hello" and node is None:
            self._greet(line, message)
        elif kind == "interrupt" and (node or line is self._owner):
            self._muster.interrupt(node)
        elif kind == "ready" and node:
            node.port = int(message["port"])
        elif kind == "ended" and node:
            self._muster.report(node, message["outcome"])

    def _greet(self, line: Line, hello: Message) -> None:
        for name, ours in terms(self._rules).items():
            if (theirs := hello["terms"].get(name)) != ours:
                line.send(
                    "end",
                    outcome=failure(
                        f"this node has {name} {theirs}, and the job at its --rdzv-endpoint has {ours}; "
                        f"make them the same",
                        "BadInput",
                    ),
                )
                return
        if (who := hello["node"]) is None:
            self._owner, self._muster.may_start = line, True
            return
        self._lines[line] = node = Node(line.send, address=line.far, via=line.near, **who)
        # After the hub's own death, the nodes still know which run is theirs.
        self._muster.launch = hello["launch"] or self._muster.launch
        self._muster.restarts = max(self._muster.restarts, hello["restarts"])
        self._muster.arrive(node, time.monotonic())

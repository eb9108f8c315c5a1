"""`oarlock fed join`: run a silo, on one rank or many.

A thread on rank 0 runs the silo's loop, and talks to the coordinator. Each call that the loop makes to its learner
is broadcast to all ranks, whose main threads run it together.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from oarlock import extras
from oarlock.comm.world import World
from oarlock.config import resolve
from oarlock.config.federation import FOR_JOIN, OF_A_SILO, OF_FEDML, OF_PARTITIONS, FederationSettings
from oarlock.config.resuming import spelled
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput, Interrupted, OarlockError
from oarlock.federation import naming, remote, stored
from oarlock.federation.array_silo import ArraySilo
from oarlock.federation.audit import Audit
from oarlock.federation.final_model import FINAL_MODEL
from oarlock.federation.pki import membership, redirect
from oarlock.federation.pki.roster import Invite, StrPath
from oarlock.federation.protocol import Unreachable
from oarlock.federation.silo import machine
from oarlock.federation.silo.host import LearnerHost
from oarlock.federation.silo.learner import Learner
from oarlock.federation.silo.loop import Silo
from oarlock.federation.silo.policy import Policy, pinned
from oarlock.federation.strategies.base import Aggregator
from oarlock.federation.transport.client import RemoteTransport
from oarlock.federation.transport.https.client import HttpsTransport
from oarlock.launch import api, ssh
from oarlock.launch.task_loading import TaskSource
from oarlock.training import consistency, run_folder, signals, trainer
from oarlock.training.loaders import Narrowing
from oarlock.training.logging import rank_log

HEARTBEAT_SECONDS = 4.0
_TICK_SECONDS, _FAREWELL_SECONDS = 0.25, 3.0
_FOR_ARRAYS = {"set", "data_dir", "output_dir", "timeout", "max_restarts"}


class _Owner(BaseModel):
    federation: str
    silo: str


def join(invite: StrPath, task: naming.Named | None = None, /, **settings: Any) -> Path:
    """Run a silo until the last round is over, and return the path of the final model."""
    found = membership.read_invite(invite)
    flags, strategy = naming.split_off_aggregator(settings)
    source, explicit = naming.resolve(task, flags, FOR_JOIN, "join")
    of_training, others = divided(source, explicit)
    of_training = {"output_dir": Path("runs", f"{found.silo}-{found.federation}")} | of_training
    found = redirect.redirected(found, others.get("coordinator"), of_training["output_dir"])
    if found.mqtt:
        extras.require("mqtt", "a federation on MQTT")
    words = ["fed", "join", invite, source.named, *ssh.flags_for(others, FederationSettings)]
    work = partial(run_silo, found, source, of_training, others, strategy or others.get("algorithm"))
    return Path(api.on_ranks(work, source, of_training, words) or of_training["output_dir"] / FINAL_MODEL)


def divided(source: TaskSource, explicit: Values) -> tuple[Values, Values]:
    """Split a silo's explicit settings into those that `oarlock train` has too, and the others."""
    pinned(explicit.get("pin"))
    others = resolve.only(explicit, OF_A_SILO | OF_FEDML | OF_PARTITIONS | {"algorithm"})
    explicit = resolve.only(explicit, FOR_JOIN - others.keys())
    if issubclass(source.task_class(), ArraySilo):
        if unfit := explicit.keys() - _FOR_ARRAYS:
            raise BadInput(f"{resolve.flag(min(unfit))} applies to a Task; an ArraySilo trains by itself")
        explicit = explicit | {"device": "cpu"}
    return explicit, others


def transport_for(invite: Invite, folder: Path) -> RemoteTransport:
    if not invite.mqtt:
        return HttpsTransport(invite, folder)
    from oarlock.federation.transport.mqtt.client import MqttTransport

    return MqttTransport(invite, folder)


def _claim(folder: Path, invite: Invite, cleanup: ExitStack) -> None:
    """Lock the output folder and mark it as this silo's. Refuse one that holds anything else's results."""
    cleanup.enter_context(run_folder.lock(folder, api.say))
    mine, path = _Owner(federation=invite.federation, silo=invite.silo), folder / "silo.json"
    if path.exists() and (owner := stored.read(path, _Owner, "a silo's record")) != mine:
        raise BadInput(
            f"{folder} belongs to {owner.silo} of federation {owner.federation}; choose another --output-dir"
        )
    if not path.exists() and any(
        (folder / name).exists() for name in (FINAL_MODEL, "model", "config.json", membership.ROSTER)
    ):
        raise BadInput(
            f"{folder} holds other work, which this silo would replace; choose another --output-dir"
        )
    stored.write(path, mine)


def _print(line: str) -> None:
    print(line, flush=True)


def run_silo(
    invite: Invite,
    source: TaskSource,
    explicit: Values,
    others: Values,
    algorithm: Aggregator | str | None,
    transport_for: Callable[[Invite, Path], RemoteTransport] = transport_for,
    narrow: Narrowing | None = None,
    say: Callable[[str], None] = _print,
) -> str | None:
    """Each rank's entry point: make the learner's calls that rank 0 broadcasts. Rank 0 returns the model's path."""
    world, folder, request = trainer.join(explicit), explicit["output_dir"], signals.Request()

    def stop_if_asked() -> None:
        if consistency.highest_vote(world.everyone, bool(request.received)):
            stop()

    def stop(*_: object) -> None:
        raise Interrupted("interrupted; the same command joins again, and resumes from here")

    with ExitStack() as cleanup:
        world.on_first_rank(lambda: _claim(folder, invite, cleanup))
        consistency.check_shared_folder(world, folder)
        cleanup.enter_context(rank_log.kept(folder, world.rank, world.size))
        client: list[_ClientThread] = []

        def connect() -> None:
            transport = transport_for(invite, folder)
            client.append(
                cleanup.enter_context(
                    _ClientThread(transport, explicit, others | {"algorithm": algorithm}, world, say)
                )
            )

        world.on_first_rank(connect)
        host = LearnerHost(source, explicit | others, world, algorithm, stop_if_asked)
        host.become(invite.silo, narrow)
        cleanup.callback(host.close)
        # An ArraySilo stops at once, since nothing can be saved from the middle of its train().
        cleanup.enter_context(
            signals.handled(stop if issubclass(source.task_class(), ArraySilo) else request)
        )
        world.on_first_rank(lambda: client[0].start())
        while (call := world.on_first_rank(lambda: client[0].next_call())) != "done":
            stop_if_asked()
            if call:
                result = host.call(*call)
                world.on_first_rank(lambda: client[0].answer(result))  # noqa: B023 (called at once)
    return str(client[0].silo.model) if client and client[0].silo.model else None


class _ClientThread:
    """Runs the silo's loop and heartbeats in threads on rank 0, and queues learner calls for the main thread.

    The ranks poll that queue, since they must not wait in one collective for as long as a round can take.
    """

    def __init__(
        self,
        transport: RemoteTransport,
        explicit: Values,
        others: Values,
        world: World,
        say: Callable[[str], None],
    ) -> None:
        folder, self._on_gpu = explicit["output_dir"], world.device.type == "cuda"
        self._transport, self._timeout, self._policy = (
            transport,
            Settings(**explicit).timeout,
            Policy(folder, others),
        )
        if kept := self._policy.kept:
            say(
                f"this silo remembers {', '.join(spelled(name, value) for name, value in sorted(kept.items()))}"
            )
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._result: Future[Any] = Future()
        self._ended = threading.Event()
        learner, audit = remote.proxy(Learner, self._learn), Audit(folder).write
        self.silo = Silo(
            transport, learner, folder, self._policy, say, audit, stays=others.get("stay", False)
        )

    def __enter__(self) -> "_ClientThread":
        return self

    def start(self) -> None:
        for target in (self._run_silo, self._send_heartbeats):
            threading.Thread(target=self._reporting, args=[target], name="oarlock-silo", daemon=True).start()

    def _reporting(self, target: Callable[[], None]) -> None:
        try:
            target()
        except Exception as error:
            self._calls.put(error)
        finally:
            self._transport.disconnect()

    def _run_silo(self) -> None:
        self.silo.run(self._timeout, self._ended)
        self._calls.put("done")

    def _send_heartbeats(self) -> None:
        # The first reading of the processor's load only starts its interval.
        machine.usage(on_gpu=False)
        while not self._ended.wait(HEARTBEAT_SECONDS if self.silo.has_joined else _TICK_SECONDS):
            with contextlib.suppress(Unreachable, OarlockError):
                if self.silo.has_joined:
                    usage = machine.usage(self._on_gpu) if self._policy.settings.share_hardware else None
                    self._transport.ask(
                        "heartbeat", {"phase": self.silo.phase, "usage": usage and usage.model_dump()}
                    )

    def _learn(self, method: str, arguments: dict[str, Any]) -> Any:
        self._result = Future()
        self._calls.put([method, arguments])
        return self._result.result()

    def next_call(self) -> Any:
        """The next [method, arguments] for the learner, "done" at the end, or None if there is none yet."""
        try:
            call = self._calls.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return None
        if isinstance(call, Exception):
            raise call
        return call

    def answer(self, result: Any) -> None:
        self._result.set_result(result)

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._ended.set()
        self._result.cancel()
        if error and not isinstance(error, KeyboardInterrupt):
            # In a thread, so that a coordinator which is not up does not hold the error back.
            farewell = partial(self.silo.tell_of, error)
            (thread := threading.Thread(target=self._reporting, args=[farewell], daemon=True)).start()
            thread.join(_FAREWELL_SECONDS)
        self._transport.close()

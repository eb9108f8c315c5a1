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
from oarlock.config.federation import (
    FOR_JOIN,
    OF_FEDML,
    OF_PARTITIONS,
    OF_POLICY,
    FederationSettings,
    SiloPolicySettings,
)
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput, Interrupted, OarlockError
from oarlock.federation import naming, stored
from oarlock.federation.array_silo import ArraySilo
from oarlock.federation.fedml.learners import learner_for
from oarlock.federation.flat_files import FINAL_MODEL
from oarlock.federation.pki import membership
from oarlock.federation.pki.roster import Invite, StrPath
from oarlock.federation.protocol import Refused, Unreachable
from oarlock.federation.silo import machine
from oarlock.federation.silo.array_learner import ArrayLearner
from oarlock.federation.silo.loop import Silo
from oarlock.federation.silo.task_learner import TaskLearner
from oarlock.federation.transport.client import RemoteTransport
from oarlock.federation.transport.https.client import HttpsTransport
from oarlock.launch import api, remembered, ssh
from oarlock.launch.task_loading import TaskSource
from oarlock.training import consistency, run_folder, signals, trainer
from oarlock.training.loaders import Narrowing
from oarlock.training.logging import rank_log

HEARTBEAT_SECONDS = 4.0
_TICK_SECONDS = 0.25
_FOR_ARRAYS = {"set", "data_dir", "output_dir", "timeout", "max_restarts"}


class _Owner(BaseModel):
    federation: str
    silo: str


def join(invite: StrPath, task: naming.Named | None = None, /, **settings: Any) -> Path:
    """Run a silo until the last round is over, and return the path of the final model."""
    found = membership.read_invite(invite)
    source, explicit = naming.resolve(task, settings, FOR_JOIN, "join")
    extra = resolve.only(explicit, OF_FEDML | OF_PARTITIONS)
    policy_flags = ssh.flags_for(resolve.only(explicit, OF_POLICY) | extra, FederationSettings)
    explicit, policy = own_settings(source, explicit)
    explicit = {"output_dir": Path("runs", f"{found.silo}-{found.federation}")} | explicit
    if found.mqtt:
        extras.require("mqtt", "a federation on MQTT")
    words = ["fed", "join", invite, source.named, *policy_flags]
    api.on_ranks(partial(run_silo, found, source, explicit, policy, extra), source, explicit, words)
    return Path(explicit["output_dir"], FINAL_MODEL)


def own_settings(source: TaskSource, explicit: Values) -> tuple[Values, SiloPolicySettings]:
    """Split the explicit settings into those for the silo's training, and its policy."""
    policy = SiloPolicySettings(**resolve.only(explicit, OF_POLICY))
    explicit = resolve.only(explicit, FOR_JOIN - OF_POLICY - OF_FEDML)
    if issubclass(source.task_class(), ArraySilo):
        if unfit := explicit.keys() - _FOR_ARRAYS:
            raise BadInput(f"{resolve.flag(min(unfit))} applies to a Task; an ArraySilo trains by itself")
        explicit = explicit | {"device": "cpu"}
    return explicit, policy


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
    policy: SiloPolicySettings,
    extra: Values,
    transport_for: Callable[[Invite, Path], RemoteTransport] = transport_for,
    narrow: Narrowing | None = None,
    say: Callable[[str], None] = _print,
) -> None:
    """Each rank's entry point: make the learner, and run the calls that rank 0 broadcasts."""
    world, folder, request = trainer.join(explicit), explicit["output_dir"], signals.Request()

    def stop_if_asked() -> None:
        if consistency.highest_vote(world.everyone, bool(request.received)):
            stop()

    def stop(*_: object) -> None:
        raise Interrupted("interrupted; the same command joins again, and goes on from here")

    with ExitStack() as cleanup:
        world.on_first_rank(lambda: _claim(folder, invite, cleanup))
        consistency.check_shared_folder(world, folder)
        cleanup.enter_context(rank_log.kept(folder, world.rank, world.size))
        made: Any = source.make(explicit)
        world.on_first_rank(lambda: remembered.write_for_federation(folder, source, explicit))
        learner: ArrayLearner | TaskLearner
        if isinstance(made, ArraySilo):
            learner = ArrayLearner(made, invite.silo)
        else:
            learner = learner_for(made, explicit, extra, world, stop_if_asked)
            learner.become(invite.silo, narrow)
        cleanup.callback(learner.close)
        # An ArraySilo stops at once, since nothing can be saved from the middle of its train().
        cleanup.enter_context(signals.handled(stop if isinstance(made, ArraySilo) else request))
        client: list[_ClientThread] = []
        world.on_first_rank(
            lambda: client.append(
                cleanup.enter_context(
                    _ClientThread(transport_for(invite, folder), explicit, policy, world, say)
                )
            )
        )
        while (call := world.on_first_rank(lambda: client[0].next_call())) != "done":
            stop_if_asked()
            if call:
                result = getattr(learner, call[0])(**call[1])
                world.on_first_rank(lambda: client[0].answer(result))  # noqa: B023 (called at once)
    if world.rank == 0:
        say(f"Finished. Model: {folder / FINAL_MODEL}")


class _ClientThread:
    """Runs the silo's loop and heartbeats in threads on rank 0, and queues learner calls for the main thread.

    The ranks poll that queue, since they must not wait in one collective for as long as a round can take.
    """

    def __init__(
        self,
        transport: RemoteTransport,
        explicit: Values,
        policy: SiloPolicySettings,
        world: World,
        say: Callable[[str], None],
    ) -> None:
        self._folder, self._on_gpu = explicit["output_dir"], world.device.type == "cuda"
        self._transport = transport
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._result: Future[Any] = Future()
        self._ended = threading.Event()
        self._silo = Silo(
            self._transport,
            self._learn,
            self._folder,
            Settings(**explicit).timeout,
            say,
            self._ended,
            policy,
        )

    def __enter__(self) -> "_ClientThread":
        for target in (self._run_silo, self._send_heartbeats):
            threading.Thread(target=self._reporting, args=[target], name="oarlock-silo", daemon=True).start()
        return self

    def _reporting(self, target: Callable[[], None]) -> None:
        try:
            target()
        except Exception as error:
            self._calls.put(error)
        finally:
            self._transport.disconnect()

    def _run_silo(self) -> None:
        self._silo.run(keeps_model=True)
        self._calls.put("done")

    def _send_heartbeats(self) -> None:
        # The first reading of the processor's load only starts its interval.
        machine.usage(on_gpu=False)
        while not self._ended.wait(HEARTBEAT_SECONDS if self._silo.has_joined else _TICK_SECONDS):
            with contextlib.suppress(Unreachable, OarlockError):
                if self._silo.has_joined:
                    self._transport.ask(
                        "heartbeat",
                        {"phase": self._silo.phase, "usage": machine.usage(self._on_gpu).model_dump()},
                    )

    def _learn(self, method: str, **arguments: Any) -> Any:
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
        if error and self._silo.has_joined and not isinstance(error, KeyboardInterrupt):
            # An error's own text may quote the silo's data.
            reason = (
                "it was interrupted"
                if isinstance(error, Interrupted)
                else "it failed, and its own output says why"
            )
            with contextlib.suppress(Unreachable, Refused, BadInput):
                self._transport.ask("leave", {"reason": reason})
        self._transport.close()

"""`oarlock fed simulate`: run a real coordinator and real silo loops on one machine, without a network.

Each silo is a thread. A few worker processes, each with one copy of the model, do the training for all silos in
turn.
"""

import os
import queue
import shutil
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from cryptography.hazmat.primitives.asymmetric import ec

from oarlock.checkpoint.files import writing
from oarlock.comm import host
from oarlock.config import federation, resolve
from oarlock.config.federation import SiloPolicySettings
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput
from oarlock.federation import naming
from oarlock.federation.coordinator import page, run_settings, run_setup
from oarlock.federation.coordinator.service import CoordinatorService
from oarlock.federation.coordinator.store import RUN
from oarlock.federation.fedml.learners import learner_for
from oarlock.federation.partitions import Partition
from oarlock.federation.pki import certificates
from oarlock.federation.pki.roster import AUTHORITY_KEY, ROSTER, numbered_silos
from oarlock.federation.pki.signatures import Credentials
from oarlock.federation.protocol import FileManifest, Refused
from oarlock.federation.silo.loop import Silo
from oarlock.federation.transport import chunks
from oarlock.launch import api
from oarlock.launch.task_loading import TaskSource
from oarlock.launch.worker import Worker
from oarlock.task import Task
from oarlock.training import run_folder, trainer
from oarlock.training.reports import Result

_SESSION = "simulated"


class InProcessTransport:
    """A `ClientTransport` that calls the coordinator's service directly, and hard-links model files where it can."""

    address, chunks_moved = "the coordinator", 0

    def __init__(self, service: CoordinatorService, credentials: Credentials) -> None:
        self._service, self._credentials = service, credentials
        self._silo, self._news = credentials.name, threading.Event()
        service.listeners.append(self._news.set)

    def authenticate(self) -> None:
        """There is nothing to authenticate within one process."""

    def credentials(self) -> Credentials:
        return self._credentials

    def ask(self, request: str, content: Any) -> dict[str, Any]:
        self._news.clear()
        if (answer := self._service.answer(self._silo, _SESSION, request, content)).get("do") == "wait":
            self._news.wait(2)
        return answer

    def fetch(self, manifest: FileManifest, path: Path) -> None:
        for chunk in range(len(manifest.chunks)):
            source = self._service.chunk_to_send(self._silo, _SESSION, manifest.digest, chunk)[0]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        try:
            os.link(source, path)
        except FileNotFoundError:
            raise Refused("stale", "that model has been replaced by a newer one") from None
        except OSError:
            shutil.copyfile(source, path)

    def send(self, manifest: FileManifest, path: Path, first_chunk: int) -> None:
        for chunk in range(first_chunk, len(manifest.chunks)):
            writer = self._service.chunk_to_receive(self._silo, _SESSION, manifest.digest, chunk)
            for data in chunks.read_range(path, *manifest.span(chunk)):
                writer.write(data)
            writer.finish()


class _SimulatedSilo:
    """Lives in a worker process, and holds one learner, which acts as each silo in turn."""

    def __init__(self, source: TaskSource, explicit: Values, partition: Partition) -> None:
        self._partition = partition
        extra = resolve.only(explicit, federation.OF_FEDML)
        explicit = resolve.only(explicit, resolve.names(Settings))
        world = trainer.join(explicit, remark_on_device=False)
        own = resolve.only(explicit, federation.FOR_JOIN)
        self._learner = learner_for(source.make(explicit), own, extra, world)

    def act(self, silo: str, place: int, call: str, arguments: dict[str, Any]) -> Any:
        self._learner.become(silo, partial(self._partition.part, place))
        return getattr(self._learner, call)(**arguments)


def _hardware(values: Values, silos: int) -> list[Values]:
    """The device and thread settings of each worker."""
    device, remark = host.choose_device(values.get("device", "auto"), 0, 1)
    if remark:
        api.say(remark)
    gpus = range(device.index, torch.cuda.device_count()) if device.type == "cuda" else range(0)
    count = values.get("nproc") or min(silos, len(gpus) or host.cores())
    threads = values.get("threads") or max(1, host.cores() // count)
    devices = [f"cuda:{gpus[place % len(gpus)]}" if gpus else "cpu" for place in range(count)]
    return [{"device": each, "threads": threads, "nproc": 1} for each in devices]


def _credentials(folder: Path, names: list[str]) -> list[Credentials]:
    """Make each silo's key and certificate.

    The authority's key is kept, since a resumed secure round has old signatures.
    """
    path = folder / AUTHORITY_KEY
    authority = certificates.Authority(
        certificates.read_key(path) if path.exists() else certificates.new_key(path), "simulated"
    )
    keys, own = [ec.generate_private_key(ec.SECP256R1()) for _ in names], authority.own_certificate()
    return [
        Credentials(key, authority.for_silo(name, key.public_key()), own)
        for name, key in zip(names, keys, strict=True)
    ]


def _folder(source: TaskSource, explicit: Values) -> Path:
    folder = run_folder.choose(f"fed-{source.task_class().__name__}", explicit.get("output_dir"), False)
    ours = (folder / RUN).exists() or (folder / "rounds").is_dir()
    if (folder / ROSTER).exists() or (not ours and any(each.name != ".lock" for each in folder.glob("*"))):
        raise BadInput(f"{folder} holds other files than a simulation's; choose another --output-dir")
    return folder


def simulate(task: naming.Named | None = None, /, **settings: Any) -> Result:
    """Divide the task's data among silos, and train them on this machine. With the same `output_dir`, it resumes."""
    flags, own = run_settings.split_off_aggregator(settings)
    source, explicit = naming.resolve(task, flags, federation.FOR_SIMULATE, "simulate")
    if not issubclass(source.task_class(), Task):
        raise BadInput("a simulation divides a Task's data set; run an ArraySilo with fed serve and fed join")
    folder = _folder(source, explicit)
    choice = run_settings.choose(folder, source, explicit, own)
    chosen, parts = choice.settings, choice.settings.partitions or choice.settings.silos
    if parts < chosen.silos or (chosen.partitions and chosen.silos_per_round):
        raise BadInput(
            "each round samples --silos of the --partitions; make those no fewer, and leave out --silos-per-round"
        )
    sampled = {"silos_per_round": chosen.silos_per_round or chosen.silos}
    choice = replace(choice, settings=chosen.model_copy(update=sampled))
    names = numbered_silos(parts)
    partition = Partition(chosen.partition, parts, chosen.seed)
    local = resolve.only(choice.values, federation.FOR_JOIN | {"seed"})
    with ExitStack() as cleanup:
        idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for hardware in (workers := _hardware(choice.values, chosen.silos)):
            idle.put(
                worker := Worker(
                    partial(_SimulatedSilo, source, local | hardware, partition), "a simulated silo"
                )
            )
            cleanup.callback(worker.close)
        run = cleanup.enter_context(run_setup.open_run(folder, source, choice, lambda: names, simulated=True))
        if chosen.page:
            run.coordinator.page = cleanup.enter_context(page.served(folder, chosen.page))
            print(f"Status page: {run.coordinator.page}")
        print(
            f"Simulating {parts} silos ({chosen.partition}) in {len(workers)} processes, into {folder}\n"
            f"{run.summary()}",
            flush=True,
        )
        cleanup.callback((ended := threading.Event()).set)

        cleanup.enter_context(writing(folder))
        credentials = _credentials(folder, names)
        run.coordinator.service.authority = credentials[0].authority

        def learn(place: int, call: str, **arguments: Any) -> Any:
            worker = idle.get()
            try:
                return worker("act", silo=names[place], place=place, call=call, arguments=arguments)
            finally:
                idle.put(worker)

        def run_silo(place: int) -> None:
            transport, home = (
                InProcessTransport(run.coordinator.service, credentials[place]),
                folder / "silos" / names[place],
            )
            try:
                Silo(
                    transport, partial(learn, place), home, 60, lambda _: None, ended, SiloPolicySettings()
                ).run(keeps_model=False)
            except Exception as error:
                run.coordinator.failures.append(error)

        for place in range(parts):
            if run.coordinator.failures:
                break
            threading.Thread(target=run_silo, args=[place], name="oarlock-silo", daemon=True).start()
        return run.coordinate()

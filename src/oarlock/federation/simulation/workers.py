"""The processes that train for simulated silos.

Silos that divide one dataset take turns on a few workers, each with one copy of the model. A silo with its own
data has a worker of its own, as its task may depend on that data in any way.
"""

import json
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.data import ConcatDataset, IterableDataset, TensorDataset

from oarlock import seeds
from oarlock.checkpoint import preprocessing
from oarlock.comm import host
from oarlock.config import resolve
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput
from oarlock.federation import remote
from oarlock.federation.partitions import Partition
from oarlock.federation.silo.host import LearnerHost
from oarlock.federation.silo.learner import Learner
from oarlock.federation.strategies.base import Aggregator
from oarlock.launch import api
from oarlock.launch.task_loading import TaskSource
from oarlock.launch.worker import Worker
from oarlock.training import trainer
from oarlock.training.loaders import Narrowing

POOLED = "all silos"
"""The name under which all the data trains together."""
Share = int | list[int] | None
"""Of a divided dataset: one partition, all but these, or the whole."""


class _InWorker:
    def __init__(
        self, source: TaskSource, values: Values, algorithm: Aggregator, data: Partition | list[Values] | None
    ) -> None:
        """`data` divides the task's dataset, or has the settings of the silos whose datasets replace it."""
        world = trainer.join(resolve.only(values, resolve.names(Settings)), remark_on_device=False)
        self._host, self._source, self._data = LearnerHost(source, values, world, algorithm), source, data
        self._state: preprocessing.State | None = None
        self._joined: dict[str, Any] = {}
        self._seed = values.get("seed", 0)

    def act(self, silo: str, share: Share, name: str, arguments: dict[str, Any]) -> Any:
        narrow: Narrowing | None = None
        if isinstance(self._data, list):
            narrow = self._all_silos
            self._state = arguments["run_config"]["preprocessing"] if name == "prepare" else self._state
        elif self._data and share is not None:
            narrow = (
                partial(self._data.part, share) if isinstance(share, int) else partial(self._data.rest, share)
            )
        self._host.become(silo, narrow)
        return self._host.call(name, arguments)

    def _all_silos(self, split: str, _own: Any) -> Any:
        assert isinstance(self._data, list)
        if split not in self._joined:
            datasets = []
            for values in self._data:
                preprocessing.restore(task := self._source.make(values), self._state)
                with seeds.seeded(self._seed):
                    # A task may choose its validation data by whether it trains.
                    datasets.append([task.dataset(each) for each in dict.fromkeys(("train", split))][-1])
            self._joined[split] = _joined([each for each in datasets if each is not None])
        return self._joined[split]


def _joined(datasets: list[Any]) -> Any:
    if any(isinstance(each, IterableDataset) for each in datasets):
        raise BadInput("streams cannot be shuffled together")
    if not all(type(each) is TensorDataset for each in datasets):
        return ConcatDataset(datasets)
    if len({tuple(tensor.shape[1:] for tensor in each.tensors) for each in datasets}) > 1:
        raise BadInput("the silos' samples differ in shape")
    return TensorDataset(*map(torch.cat, zip(*(each.tensors for each in datasets), strict=True)))


def hardware_of(values: Values, silos: int) -> list[Values]:
    """The device and thread settings of each process that trains at one time."""
    device, remark = host.choose_device(values.get("device", "auto"), 0, 1)
    if remark:
        api.say(remark)
    gpus = range(device.index, torch.cuda.device_count()) if device.type == "cuda" else range(0)
    count = values.get("nproc") or min(silos, len(gpus) or host.cores())
    threads = values.get("threads") or max(1, host.cores() // count)
    devices = [f"cuda:{gpus[place % len(gpus)]}" if gpus else "cpu" for place in range(count)]
    return [{"device": each, "threads": threads, "nproc": 1} for each in devices]


class Workers:
    """Starts the worker processes, and lends them to silos. Make it before any thread is started."""

    def __init__(
        self,
        source: TaskSource,
        algorithm: Aggregator,
        hardware: list[Values],
        data: tuple[Values, Partition] | Mapping[str, Values],
        with_pooled: bool,
        cleanup: ExitStack,
    ) -> None:
        """`data` is the one task's settings and its partition, or each silo's settings."""

        def start(place: int, values: Values, shares: Partition | list[Values] | None) -> Worker:
            make = partial(_InWorker, source, values | hardware[place % len(hardware)], algorithm, shares)
            return cleanup.enter_context(closing(Worker(make, "a simulated silo")))

        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._own: dict[str, Worker] = {}
        self._turns = threading.Semaphore(len(hardware))
        self._prepared: dict[Worker, str] = {}
        if isinstance(data, tuple):
            for place in range(len(hardware)):
                self._idle.put(start(place, *data))
            return
        self._own = {silo: start(place, values, None) for place, (silo, values) in enumerate(data.items())}
        if with_pooled:
            self._own[POOLED] = start(0, next(iter(data.values())), list(data.values()))

    @contextmanager
    def _worker_for(self, silo: str) -> Iterator[Worker]:
        with self._turns:
            if silo in self._own:
                try:
                    yield self._own[silo]
                except BadInput as error:
                    raise BadInput(f"at {silo}: {error}") from None
                return
            worker = self._idle.get()
            try:
                yield worker
            finally:
                self._idle.put(worker)

    def learner(self, identity: Callable[[], tuple[str, Share]]) -> Learner:
        """A `Learner` that runs on a worker. `identity` gives the silo's name and its data's share, at each call."""
        plan: dict[str, Any] = {}

        def send(name: str, arguments: dict[str, Any]) -> Any:
            silo, share = identity()
            if name == "prepare":
                # A worker that only scored would have to build its model again for the next silo.
                arguments = arguments | ({"role": "train"} if arguments["role"] == "evaluate" else {})
                plan.update(arguments=arguments, key=str(hash(json.dumps(arguments))))
            with self._worker_for(silo) as worker:
                act = partial(worker, "act", silo=silo, share=share)
                if plan and self._prepared.pop(worker, None) != plan["key"] and name != "prepare":
                    act(name="prepare", arguments=plan["arguments"])
                result = act(name=name, arguments=arguments)
                self._prepared[worker] = plan.get("key", "")
                return result

        return remote.proxy(Learner, send)

"""Run a loader's reads in order, in this process or ahead of time in persistent DataLoader workers."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from oarlock import seeds
from oarlock.comm import host
from oarlock.errors import BadInput


@dataclass(frozen=True)
class _WorkerError:
    """Carries a worker's BadInput, which DataLoader would bury in a traceback."""

    error: BadInput


class _RequestDataset(Dataset[Any]):
    """Lets a DataLoader run any function: each index is a request, and the item is its answer."""

    def __init__(self, answer: Callable[[Any], Any]) -> None:
        self._answer = answer

    def __getitem__(self, request: Any) -> Any:
        try:
            return self._answer(request)
        except BadInput as error:
            return _WorkerError(error)
        except RuntimeError as error:
            if "CUDA in forked subprocess" not in str(error):
                raise
            return _WorkerError(
                BadInput("the dataset uses the GPU, which loader workers cannot; add --workers 0")
            )


class _RequestSampler:
    """Yields the pending requests. A DataLoader keeps one sampler for life, so each epoch refills this one."""

    pending: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pending)


def _unchanged(answer: Any) -> Any:
    return answer


def _exit_on_sigterm_from_parent() -> None:
    """Ignore SIGTERM unless the rank sent it. Schedulers send it to every process of a job."""
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)


def _set_up_worker(parent: int | None, _worker: int) -> None:
    # Ctrl-C reaches the whole process group, and the rank still needs data to finish its step.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_on_sigterm_from_parent, daemon=True).start()
    if parent is not None:
        host.die_with_parent(parent)


class Prefetcher:
    """Maps `answer` over requests, in order. With `workers`, at least `ahead` requests are in flight."""

    def __init__(self, answer: Callable[[Any], Any], workers: int, pin: bool, ahead: int) -> None:
        self._answer, self._pin = answer, pin
        self._requests = _RequestSampler()
        self._loader: DataLoader[Any] | None = None
        if workers:
            # The kernel would end the workers with the thread that forked them, not with its process.
            parent = os.getpid() if threading.current_thread() is threading.main_thread() else None
            self._loader = DataLoader(
                _RequestDataset(answer),
                batch_size=None,
                sampler=self._requests,
                collate_fn=_unchanged,
                num_workers=workers,
                persistent_workers=True,
                prefetch_factor=max(2, -(-ahead // workers)),
                pin_memory=pin,
                worker_init_fn=partial(_set_up_worker, parent),
                multiprocessing_context="fork" if sys.platform == "linux" else None,
                generator=torch.Generator(),
            )

    def answers(self, requests: Iterable[Any]) -> Iterator[Any]:
        if self._loader is None:
            for request in requests:
                with seeds.generators_preserved():
                    answer = self._answer(request)
                yield answer.pin_memory() if self._pin else answer
            return
        self._requests.pending = requests
        for answer in self._loader:
            if isinstance(answer, _WorkerError):
                raise answer.error
            yield answer

    def close(self) -> None:
        """Stop the workers, by dropping the last reference to the DataLoader."""
        self._loader = None

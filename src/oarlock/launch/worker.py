"""`Worker`: an object that lives in a child process, and whose methods are called over a pipe, in JSON.

A federation uses it to run a task's code outside the process that has the coordinator's threads.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from oarlock import torch_private
from oarlock.comm import host
from oarlock.errors import TrainingFailed
from oarlock.launch import exit_status, forking
from oarlock.training import signals


class Worker:
    """`worker("method", **arguments)` calls a method of the object that the child gets from `make()`.

    Construct it before any thread is started, since it may fork, and call it from one thread at a time.
    """

    def __init__(self, make: Callable[[], Any], name: str) -> None:
        self._name = name
        torch_private.preload()
        with forking.start_method(make) as method:
            context: Any = multiprocessing.get_context(method)
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(make, name, theirs, os.getpid()))
            self._process.start()
        theirs.close()

    def __call__(self, method: str, **arguments: Any) -> Any:
        try:
            self._pipe.send_bytes(json.dumps([method, arguments]).encode())
            status = json.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            raise TrainingFailed(
                f"{self._name} has died; if nobody killed it, the machine ran out of memory"
            ) from None
        if "result" not in status:
            raise exit_status.error_of(status)
        return status["result"]

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(make: Callable[[], Any], name: str, pipe: Connection, parent: int) -> None:
    host.die_with_parent(parent)
    for number in signals.SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    target = None
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = json.loads(pipe.recv_bytes())
            try:
                target = target or make()
                status = {"result": getattr(target, method)(**arguments)}
            except Exception as raised:
                status = exit_status.of_error(exit_status.described(raised, name))
            sys.stdout.flush()
            pipe.send_bytes(json.dumps(status).encode())

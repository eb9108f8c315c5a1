"""How each rank ended, and which of several failures is the root cause.

A rank writes its `ExitStatus` as a JSON file for its launcher: {"result": ...}, or an error's kind, message and
time. One failure makes other ranks fail too, and the user should see only the first.
"""

import json
import os
import re
import signal
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from oarlock.errors import (
    LESS_MEMORY,
    BadInput,
    Interrupted,
    LostRank,
    OarlockError,
    TrainingFailed,
    explained,
    trace_of,
)

_KINDS = {kind.__name__: kind for kind in (BadInput, Interrupted, LostRank, TrainingFailed)}
ExitStatus = dict[str, Any]


def described(error: BaseException, who: str) -> OarlockError:
    """Turn any exception into an `OarlockError`.

    One from the user's code keeps its traceback, at the top of the message. A broken connection becomes `LostRank`,
    since it only shows that another rank has failed.
    """
    if isinstance(error, OarlockError):
        return error
    trace = trace_of(error)
    # An allocator's error says what it could not allocate. Of one that other code raises, only the traceback tells.
    is_bare = isinstance(error, torch.OutOfMemoryError) and not re.search("allocate|CUDA", str(error))
    if not is_bare and (known := explained(error)):
        return TrainingFailed(f"{who}: {known}")
    advice = f", which ran out of memory; {LESS_MEMORY}" if is_bare else ""
    lost_peer = isinstance(error, RuntimeError) and re.search(
        "Connection (closed|reset) by (remote )?peer|Broken pipe", str(error)
    )
    return (LostRank if lost_peer else TrainingFailed)(
        f"{who} failed:\n{trace}The job stopped after this error on {who}{advice}"
    )


def of_error(error: OarlockError) -> ExitStatus:
    kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), "TrainingFailed")
    return {"kind": kind, "message": str(error), "time": time.time()}


def error_of(status: ExitStatus) -> OarlockError:
    return _KINDS[status["kind"]](status["message"])


def write(status: ExitStatus, rank: int, folder: Path) -> None:
    """Write a rank's status file atomically."""
    partial = folder / f"{rank}.partial"
    partial.write_text(json.dumps(status))
    partial.rename(folder / f"{rank}.json")


def record(work: Callable[[], Any], rank: int, folder: Path) -> bool:
    """Run `work`, and write its result or error as this rank's status. Returns whether it succeeded."""
    status: ExitStatus
    try:
        status = {"result": work()}
    except BaseException as raised:
        failed_at = time.time()
        status = of_error(described(raised, f"rank {rank}")) | {"time": failed_at}
    write(status, rank, folder)
    return "result" in status


def read(folder: Path) -> dict[int, ExitStatus]:
    return {int(path.stem): json.loads(path.read_text()) for path in folder.glob("*.json")}


def root_cause(statuses: Mapping[int, ExitStatus], silent_exits: Mapping[int, int]) -> OarlockError:
    """The error to show: that of a rank that died without writing a status, or else of the first to fail.

    `silent_exits` has the exit codes of the former. `LostRank` errors come last.
    """
    for rank, code in silent_exits.items():
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        hint = (
            "; if nobody killed it, the machine ran out of memory: " + LESS_MEMORY
            if code == -signal.SIGKILL
            else ""
        )
        return TrainingFailed(f"rank {rank} {how}{hint}. --resume continues from the last checkpoint")
    failures = [status for status in statuses.values() if "kind" in status]
    first = min(failures, key=lambda status: (status["kind"] == "LostRank", status["time"]))
    return error_of(first)


def first_to_tell(error: OarlockError) -> bool:
    """Whether this rank should print `error`.

    Under torchrun or srun no launcher of ours picks one message, so the ranks use their store to print each error
    once.
    """
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if not (is_torchruns or (dist.is_initialized() and isinstance(error, BadInput | Interrupted))):
        return True
    try:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=2))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        key = "oarlock/told" if isinstance(error, LostRank) else f"oarlock/told/{error}"
        first = store.add(f"{attempt}/{key}", 1) == 1
        store.add(f"{attempt}/oarlock/told", 1)
    except (KeyError, ValueError, dist.DistError):
        return True
    if not (first and is_torchruns):
        # torchrun ends all ranks once one exits, so give the one that prints the time to.
        time.sleep(0.5)
    return first

"""One tree's side of against_commit.py: run the cases that arrive on stdin. Any commit may be on PYTHONPATH, so it
uses only Oarlock's public names."""

import json
import multiprocessing
import multiprocessing.connection
import socket
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from turns import Turns
from workloads import WORKLOADS, TinyGpt

import oarlock
from oarlock import comm, fed, train

MICRO_BATCHES = 4
"""Of a pipeline's step."""
_fork = multiprocessing.get_context("fork")


def training(case, turns, device, scratch):
    task, ranks = (WORKLOADS | {"tiny": TinyGpt})[case["workload"]](device), case["ranks"]
    settings = {"batch_size": ranks * task.per_rank, "device": device, "nproc": ranks, "threads": 1}
    if case["layout"] in ("tp", "pp"):
        settings["layout"] = f"{case['layout']}={ranks}"
    elif case["layout"].startswith("zero"):
        settings["layout"] = case["layout"]
    if case["layout"] == "pp":
        settings["micro_batch_size"] = settings["batch_size"] // MICRO_BATCHES
    tick = turns.clock(device)
    train(
        task, steps=turns.total_steps, output_dir=scratch / "run", callbacks=[lambda *_: tick()], **settings
    )


def collectives(case, turns, _device, scratch):
    """Inside a run's callback, the ranks and their allocator are set up as in training."""

    def call_in_turns(*_):
        numel = case["mebibytes"] * 2**18 // (case["ranks"] if case["name"] == "all_gather" else 1)
        tensor, tick = torch.zeros(numel), turns.clock("cpu")
        for _ in range(turns.total_steps):
            getattr(comm, case["name"])(tensor)
            tick()

    settings = {"nproc": case["ranks"], "device": "cpu", "threads": 1, "output_dir": scratch / "run"}
    train(TinyGpt(), steps=1, callbacks=[call_in_turns], **settings)


class Echo(fed.ArraySilo):
    """Sends back what it got: tensors of 1 MB."""

    def __init__(self, megabytes, tick=None):
        self.megabytes, self.tick = megabytes, tick

    def arrays(self):
        random = np.random.default_rng(0)
        return {f"tensor{place}": random.random(250_000, np.float32) for place in range(self.megabytes)}

    def train(self, arrays, round):
        self.tick()
        return arrays, 1


def federation(case, turns, _device, scratch):
    """A step is a round, from one call of `train` to the next."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    invites = fed.init(scratch / "f", [f"silo-{place}" for place in range(case["ranks"])], port=port)
    processes = [started(fed.serve, scratch / "f", Echo(case["megabytes"]), rounds=turns.total_steps)]
    for place, invite in enumerate(invites):
        silo = Echo(case["megabytes"], turns.clock("cpu", place))
        processes.append(started(fed.join, invite, silo, output_dir=scratch / invite.stem))
    join_all(processes)


def started(work, *arguments, **settings):
    (process := _fork.Process(target=work, args=arguments, kwargs=settings)).start()
    return process


def join_all(processes):
    """The first failure ends the rest, which would otherwise wait for it."""
    while running := [process for process in processes if process.exitcode is None]:
        if any(process.exitcode for process in processes):
            for process in running:
                process.kill()
        multiprocessing.connection.wait([process.sentinel for process in running], timeout=1)
    if any(process.exitcode for process in processes):
        sys.exit(1)


if __name__ == "__main__":
    src, device, go, times = json.loads(sys.argv[1])
    assert Path(oarlock.__file__).is_relative_to(src), f"{oarlock.__file__} was imported, not {src}"
    for case in map(json.loads, sys.stdin):
        run = {"collectives": collectives, "federation": federation}.get(case["workload"], training)
        # In a process of its own, so that no case inherits another's allocator or compiled code.
        with tempfile.TemporaryDirectory() as scratch:
            join_all(
                [started(run, case, Turns(go, times, case["steps"], case["rounds"]), device, Path(scratch))]
            )

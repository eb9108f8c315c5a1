"""Time and weigh contenders. All ranks start the same way: forked by Oarlock's launcher, with one thread each."""

import argparse
import json
import multiprocessing
import os
import statistics
import threading
from dataclasses import asdict, dataclass
from pathlib import Path

import environments
import psutil
import torch
from turns import Pipes, Turns

from oarlock.launch import local

_fork = multiprocessing.get_context("fork")


def options_for(description, workloads):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--steps", type=int, help="timed steps in each turn: 2, or on GPUs 20")
    parser.add_argument(
        "--no-peers", action="store_true", help="leave out what needs an environment of its own"
    )
    options = parser.parse_args()
    options.steps = options.steps or (20 if options.device == "cuda" else 2)
    if options.device == "cuda" and torch.cuda.device_count() < options.nproc:
        parser.error(f"{options.nproc} ranks need as many GPUs, and there are {torch.cuda.device_count()}")
    return options


@dataclass(frozen=True)
class Peer:
    """A function of peers.py, run in its own environment."""

    name: str
    arguments: tuple = ()


def take_turns(turns, contender, task):
    def work():
        torch.set_num_threads(1)
        contender(task, turns.total_steps, turns.clock(task.device))

    local.run(work, len(turns.go))


def _hand_to_peer(turns, peer, task):
    python = environments.python_of(peer.name)
    for end in (*turns.go, turns.times):
        os.set_inheritable(end, True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    order = json.dumps([peer.name, peer.arguments, type(task).__name__, task.device, asdict(turns)])
    os.execve(
        python, [python, Path(__file__).with_name("peers.py"), order], environments.variables_of(python)
    )


class _Runner:
    """A contender whose ranks train only during its turns, and sleep in between."""

    def __init__(self, name, contender, task, nproc, steps, rounds):
        self._pipes, self._nproc, self._samples = Pipes(name, nproc), nproc, nproc * task.per_rank * steps
        start = _hand_to_peer if isinstance(contender, Peer) else take_turns
        turns = Turns(*self._pipes.theirs, steps, rounds)
        self._process = _fork.Process(target=start, args=(turns, contender, task))
        self._process.start()
        self._pipes.close_theirs()

    def wait(self):
        return self._pipes.wait(self._nproc)

    def turn(self):
        """Samples a second, until the last rank is done."""
        self._pipes.wake(self._nproc)
        return self._samples / self.wait()

    def finish(self):
        self._pipes.wake(self._nproc)
        self._process.join()


def interleaved(contenders, task, nproc, steps, rounds):
    """Each contender's speed in each round. Short turns let drift in the machine hit all alike."""
    runners = {}
    try:
        for name, contender in contenders.items():
            runners[name] = _Runner(name, contender, task, nproc, steps, rounds)
            runners[name].wait()
        speeds = [{name: runner.turn() for name, runner in runners.items()} for _ in range(rounds)]
        for runner in runners.values():
            runner.finish()
    finally:
        for process in multiprocessing.active_children():
            process.kill()
    return {name: [each[name] for each in speeds] for name in contenders}


def speeds_of(contenders, task, options):
    chosen = {
        name: each for name, each in contenders.items() if not (options.no_peers and isinstance(each, Peer))
    }
    return interleaved(chosen, task, options.nproc, options.steps, options.rounds)


def spread(values, digits=2):
    """The median and the quartiles."""
    low, median, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
    return f"{median:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def ratio(ours, theirs):
    """Of the ratios within each round."""
    return spread([mine / other for mine, other in zip(ours, theirs, strict=True)])


def print_table(head, rows):
    print(f"\n| {' | '.join(head)} |\n{'|---' * len(head)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def pss(pid):
    try:
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        return int(rollup.split("Pss:")[1].split()[0]) / 1024
    except (OSError, IndexError):
        return 0.0


def highest_rss(pid):
    """In bytes, as the kernel keeps it, so that no short peak is missed."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def peak_memory(contender, task, nproc, steps, combine=sum):
    """In MiB, combined over the ranks. On the CPU it is the highest PSS, which counts shared pages once."""
    done, totals = threading.Event(), []

    def watch():
        while not done.wait(0.01):
            totals.append(combine([0, *(pss(child.pid) for child in psutil.Process().children())]))

    def work():
        torch.set_num_threads(1)
        contender(task, steps, lambda: None)
        return torch.cuda.max_memory_allocated() / 2**20 if task.device == "cuda" else 0

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        on_devices = local.run(work, nproc)
    finally:
        done.set()
        watcher.join()
    return combine(on_devices) or max(totals)

"""Tasks that crash, stall or lag at a chosen rank and step, and launchers to run them in."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from federations import passes, passing
from harness import in_background, wait_until
from toys import Noisy

import oarlock
from oarlock import cli

RECIPE = {"precision": "fp64", "batch_size": 6, "micro_batch_size": 2, "optimizer": "adamw", "steps": 12}


def flags(**settings):
    return [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]


class Troubled(Noisy):
    def __init__(self, trouble: str = "", rank: int = 1, at: int = 3, note: str = ""):
        super().__init__()
        self.trouble, self.rank, self.at = trouble, rank, at
        # Not a number, which a resume would restore.
        self.seen = []
        if note:
            Path(f"note-{os.environ['RANK']}").write_text(
                f"{note}|{os.environ.get('MY_TOKEN')}|{os.environ.get('UNNAMED')}"
            )

    def loss(self, output, batch):
        rank, training = dist.get_rank() if dist.is_initialized() else 0, torch.is_grad_enabled()
        self.seen += [1] * training
        if self.trouble == "gated" and rank == 0 and training:
            passing("gate")
        if self.trouble == "size" and len(self.seen) == self.at:
            dist.all_reduce(torch.zeros(4 + rank))
        if rank == self.rank and self.trouble == "scores slowly" and not training:
            time.sleep(0.6)
        if rank == self.rank and len(self.seen) == self.at and training:
            self.misbehave()
        return super().loss(output, batch)

    def misbehave(self):
        if self.trouble == "crashes" and passes("crashes") < 2:
            passing("crashes")
            os.kill(os.getpid(), signal.SIGKILL) if passes("crashes") == 1 else int("not a number")
        elif self.trouble == "sleeps":
            time.sleep(600)
        elif self.trouble == "freezes":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif self.trouble == "lone collective":
            dist.all_reduce(torch.zeros(3))
        elif self.trouble == "raises":
            int("not a number")
        elif self.trouble == "debugs":
            clue = 6 * 7
            oarlock.breakpoint(rank=self.rank)
            del clue


class Launchers:
    """Commands in forked processes, each with a log."""

    def __init__(self):
        self.processes = []

    def start(self, name, *words, variables=(), stdin=None):
        def run():
            descriptor = os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for source, target in [(descriptor, 1), (descriptor, 2), *([(stdin, 0)] if stdin else [])]:
                os.dup2(source, target)
            sys.stdout = sys.stderr = os.fdopen(descriptor, "w", buffering=1)
            os.environ.update(variables)
            cli.main(list(map(str, words)))

        Path(f"{name}.log").touch()
        self.processes.append(process := in_background(run))
        process.name = name
        return process

    def ends(self, process, code):
        """Returns what it printed."""
        process.join(90)
        assert process.exitcode == code, log(process.name)
        return log(process.name)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def log(name):
    return Path(f"{name}.log").read_text()


def wait_for(name, text, times=1):
    try:
        wait_until(lambda: log(name).count(text) >= times, 90)
    except AssertionError:
        raise AssertionError(f"no {text!r} in:\n{log(name)}") from None

"""Time and memory at 10 times the samples, parameters or silos; what a simulation adds; how long `--help` takes.

Each job runs from start to end, saving included, in a fork of this process. Its memory is the highest PSS that the job
adds, over all its processes. For silos, the time is a round's with a 4 MB model, and the memory the coordinator's RSS.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import federation_rounds
import torch
from measuring import print_table, pss, spread
from psutil import Error, Process
from torch import nn

import oarlock
from oarlock import fed, torch_private


class Layers(oarlock.Task):
    def __init__(self, samples, layers, width):
        self.samples, self.layers, self.width = samples, layers, width

    def model(self):
        return nn.Sequential(*(nn.Linear(self.width, self.width) for _ in range(self.layers)))

    def dataset(self, split):
        samples = self.samples // (1 if split == "train" else 10)
        return torch.utils.data.TensorDataset(*torch.randn(2, samples, self.width))

    def loss(self, output, batch):
        return nn.functional.mse_loss(output, batch[1])


def train(device, samples, layers, width, **settings):
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        shared = {"batch_size": 128, "epochs": 1, "optimizer": "adamw", "lr": 1e-4, "nproc": 2}
        oarlock.train(Layers(samples, layers, width), output_dir=run, device=device, **shared, **settings)


def resume_and_export(layers):
    """Each layer has two tensors, and AdamW three more for each."""
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        task = Layers(10, layers, 4)
        with oarlock.Engine(task, device="cpu", optimizer="adamw", output_dir=run) as engine:
            engine.step(next(engine.batches()))
            engine.save()
        with oarlock.Engine(task, device="cpu", output_dir=run, resume=True) as engine:
            engine.export()


def simulated_or_trained(silos):
    """Three passes over the same data with 2,000 tensors, each with its validation and its save."""
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        task, shared = (
            Layers(256, 1000, 8),
            {"batch_size": 32, "optimizer": "sgd", "lr": 0.01, "device": "cpu", "threads": 1},
        )
        if silos:
            fed.simulate(task, output_dir=run, silos=silos, rounds=3, **shared)
        else:
            oarlock.train(task, output_dir=run, epochs=3, **shared)


def simulated_round(partitions, samples=None):
    """A round's median seconds, with 4 partitions sampled for 5 steps. Without `samples` in all, each has 100."""
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        task = Layers(samples or 100 * partitions, 2, 32)
        fed.simulate(
            task,
            output_dir=run,
            silos=4,
            partitions=partitions,
            rounds=10,
            local_steps=5,
            batch_size=20,
            device="cpu",
        )
        lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        return statistics.median(line["seconds"] for line in lines if line["split"] == "train")


def simulations(repeats):
    pairs = {
        "2,000 tensors, whole jobs: `train`, and `fed simulate` with 4 silos": (
            lambda silos: cost(simulated_or_trained, silos)[0],
            (0, 4),
        ),
        "A round with 4 sampled, the same data in 10 partitions and in 1,000": (
            lambda partitions: simulated_round(partitions, 10_000),
            (10, 1000),
        ),
        "The same, with partitions of one size": (simulated_round, (10, 1000)),
    }
    rows = []
    for name, (measure, sizes) in pairs.items():
        seconds = [[measure(size) for size in sizes] for _ in range(repeats)]
        first, second = map(statistics.median, zip(*seconds, strict=True))
        rows.append([name, f"{first:.2f} and {second:.2f}", f"{second / first:.1f}"])
    print_table(["Simulation", "Seconds", "Times"], rows)


def cases(device):
    job = partial(train, device)
    return {
        "Samples: 0.1M and 1M": lambda times: job(100_000 * times, 2, 32),
        "Tensors, saved, resumed and exported: 200 and 2,000": lambda times: resume_and_export(100 * times),
        "Parameters, by width: 5M and 50M": lambda times: job(1280, 8, round(790 * times**0.5)),
        "Parameters, by depth, under `zero=3`: 5M and 50M": lambda times: job(
            1280, 19 * times, 512, layout="zero=3"
        ),
    }


def cost(work, times):
    def held():
        with contextlib.suppress(Error):
            return sum(pss(each.pid) for each in [Process(), *Process().children(recursive=True)])
        return 0

    before, peak, started = held(), 0, time.perf_counter()
    (job := multiprocessing.get_context("fork").Process(target=work, args=(times,))).start()
    while job.is_alive():
        # Reading PSS is slow, so it gets a tenth of one core at most.
        looked = time.perf_counter()
        peak = max(peak, held())
        job.join(max(0.05, 9 * (time.perf_counter() - looked)))
    assert job.exitcode == 0
    return time.perf_counter() - started, peak - before


def of_silos(times):
    seconds, peaks = federation_rounds.ours(10 * times, 4, 6)
    return statistics.median(seconds), max(peaks) * 1e6 / 2**20


def seconds_of(*words):
    started = time.perf_counter()
    subprocess.run(words, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=1)
    options, rows = parser.parse_args(), []
    torch_private.preload()
    measures = {name: partial(cost, case) for name, case in cases(options.device).items()}
    for name, measure in (measures | {"Silos, each a process: 10 and 100": of_silos}).items():
        costs = [[*measure(1), *measure(10)] for _ in range(options.repeats)]
        seconds, memory, more_seconds, more_memory = map(statistics.median, zip(*costs, strict=True))
        rows.append([name, f"{seconds:.2f} and {more_seconds:.2f}", f"{more_seconds / seconds:.1f}"])
        rows[-1] += [f"{memory:,.0f} and {more_memory:,.0f}", f"{more_memory / memory:.1f}"]
    print_table(["10 times the work", "Seconds", "Times", "MiB", "Times"], rows)
    simulations(options.repeats)
    command = Path(sys.executable).with_name("oarlock")
    print_table(
        ["Command", "Seconds"],
        [
            [f"`oarlock {words}`", spread([seconds_of(command, *words.split()) for _ in range(9)])]
            for words in ("--help", "train --help", "fed serve --help")
        ],
    )

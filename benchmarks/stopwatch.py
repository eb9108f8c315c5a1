"""Time and weigh a loop by its requests for batches, so that one clock serves Oarlock and any other loop.

A callback would not do: it makes Oarlock wait for the device in each step.
"""

import contextlib
import io
import itertools
import tempfile
import time
from pathlib import Path

import torch
from measuring import highest_rss
from torch.utils.data import Dataset

import oarlock


class Finished(BaseException):
    """Leaves the loop before it saves anything. It is no `Exception`, so that no loop takes it for a failure."""


class Stopwatch:
    """Times `laps` laps of `steps` steps each, after a warm-up. It waits for the GPU only between laps."""

    def __init__(self, device, warm_up, steps, laps):
        self._on_gpu, self._steps = device == "cuda", steps
        self._marks = range(warm_up, warm_up + laps * steps + 1, steps)
        self._begun, self._times, self._peaks = 0, [], []

    def tick(self):
        """Call it as each step begins. It raises `Finished` after the last lap."""
        if self._begun in self._marks:
            if self._on_gpu:
                torch.cuda.synchronize()
            self._times.append(time.perf_counter())
            self._peaks.append(self._take_peak())
            if self._begun == self._marks[-1]:
                raise Finished
        self._begun += 1

    def _take_peak(self):
        """The most bytes held since the last call: by tensors on a GPU, or else by the process."""
        if self._on_gpu:
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        else:
            peak = highest_rss("self")
            Path("/proc/self/clear_refs").write_text("5")
        return peak

    def readings(self):
        """The seconds of a step in each lap, the laps' peak in bytes, and the peak with the warm-up."""
        seconds = [(end - start) / self._steps for start, end in itertools.pairwise(self._times)]
        return {"seconds": seconds, "peak": max(self._peaks[1:]), "highest": max(self._peaks)}


class Repeated(Dataset):
    def __init__(self, batch, tick):
        self._batch, self._tick = batch, tick

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        self._tick()
        return self._batch


class OneBatch(oarlock.Task):
    """Trains again and again on `batch()`, which is already on the device, so that loading is left out.

    Oarlock gets the whole batch as one sample, since it would seed the generators for each.
    """

    def __init__(self, device, stopwatch):
        super().__init__()
        self.device, self.stopwatch = device, stopwatch

    def dataset(self, split):
        return Repeated(self.batch(), self.stopwatch.tick) if split == "train" else None

    def collate(self, samples):
        return samples[0]


def by_oarlock(task, **settings):
    """Run a `OneBatch` through the real training loop, and return its stopwatch's readings."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(Finished),
    ):
        oarlock.train(
            task, device=task.device, batch_size=1, workers=0, output_dir=f"{scratch}/run", **settings
        )
    return task.stopwatch.readings()

"""How long starting and restarting take, and what the watchdog costs."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import psutil

from oarlock.comm import stats

TRAIN = ["-m", "oarlock", "train", "digits", "--device=cpu", "--print-freq=1", "--epochs=1000"]


def running(words, folder):
    command = [sys.executable, *words, f"--output-dir={tempfile.mkdtemp(dir=folder)}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def until(job, text):
    next(line for line in job.stdout if text in line)
    return time.perf_counter()


def end(job):
    for process in [*psutil.Process(job.pid).children(recursive=True), job]:
        process.kill()
    job.wait()


def seconds_to_first_step(words, folder):
    started, job = time.perf_counter(), running(words, folder)
    seconds = until(job, "samples/s") - started
    end(job)
    return seconds


def restarts(folder, count=5):
    job = running([*TRAIN, "--nproc=4", "--save-steps=5", f"--max-restarts={count}"], folder)
    for _ in range(count):
        for _ in range(10):
            until(job, "samples/s")
        psutil.Process(job.pid).children()[-1].kill()
        killed = time.perf_counter()
        until(job, "Resuming")
        yield until(job, "samples/s") - killed
    end(job)


def watchdog_share(folder):
    """The processor time of all threads but the main one, as a share of that one's."""
    job = running([*TRAIN, "--nproc=2"], folder)
    until(job, "samples/s")
    # The first rank also has TensorBoard's thread.
    rank = max(psutil.Process(job.pid).children(), key=lambda child: child.pid)

    def ticks():
        used = {
            path.parent.name: int(path.read_text().split()[0])
            for path in Path(f"/proc/{rank.pid}/task").glob("*/schedstat")
        }
        return used.pop(str(rank.pid)), sum(used.values())

    before = ticks()
    until(job, "epoch 100 ")
    main, others = (now - then for now, then in zip(ticks(), before, strict=True))
    end(job)
    return others / main


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=8", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    with tempfile.TemporaryDirectory() as folder:
        pairs = [
            [seconds_to_first_step(words, folder) for words in ([*TRAIN, "--nproc=8"], [*torchrun, *TRAIN])]
            for _ in range(3)
        ]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"8 ranks to the first step: {ours:.1f} s; under torchrun {theirs:.1f} s, {theirs / ours:.1f} times as long"
        )
        seconds = sorted(restarts(folder))
        print(
            f"From a killed rank to the next finished step, on 4 ranks: {seconds[0]:.1f} to {seconds[-1]:.1f} s"
        )
        print(
            f"All of a rank's background threads, the watchdog among them: {watchdog_share(folder):.2%} of its time"
        )
    print(
        f"Bookkeeping for one collective: {timeit.timeit(stats.communicating(int), number=10**5) * 10:.1f} µs"
    )


if __name__ == "__main__":
    main()

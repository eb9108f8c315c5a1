"""Gradient compression: bytes and time on a slow link, and accuracy on Fashion-MNIST."""

import argparse
import contextlib
import io
import statistics
import sys
import tempfile
import time

from shaped_link import ShapedLink, own_bytes_sent
from workloads import Gpt

import oarlock

METHODS = {
    "uncompressed": {},
    "ring": {"all_reduce": "ring"},
    **{name: {"compress": name} for name in ("fp16", "bf16", "int8", "powersgd")},
}


def _one_step(engine, batches):
    oarlock.comm.barrier()
    sent, started = own_bytes_sent(), time.perf_counter()
    report = engine.step(next(batches))
    oarlock.comm.barrier()
    return time.perf_counter() - started, own_bytes_sent() - sent, report.bytes_sent


def rank(rounds):
    with contextlib.ExitStack() as stack:
        engines = {}
        for name, settings in METHODS.items():
            from_the_start = {"powersgd_start": 0} if name == "powersgd" else {}
            engine = stack.enter_context(oarlock.Engine(Gpt(), device="cpu", **settings, **from_the_start))
            engines[name] = engine, engine.batches()
        steps = [{name: _one_step(*each) for name, each in engines.items()} for _ in range(1 + rounds)][1:]
    if engine.rank > 0:
        return
    print(
        f"{'':<13}{'MB at the interface':>20}{'reported':>10}{'times fewer':>13}{'seconds':>9}{'times faster':>14}"
    )
    medians = {
        name: list(map(statistics.median, zip(*(each[name] for each in steps), strict=True)))
        for name in METHODS
    }
    plain_seconds, plain_sent, _ = medians["uncompressed"]
    for name, (seconds, sent, reported) in medians.items():
        fewer, faster = plain_sent / sent, plain_seconds / seconds
        print(
            f"{name:<13}{sent / 1e6:>20.2f}{reported / 1e6:>10.2f}{fewer:>13.2f}{seconds:>9.2f}{faster:>14.2f}"
        )


def link(megabits, rounds):
    with ShapedLink(megabits) as shaped:
        ranks = [
            shaped.start_rank(side, [sys.executable, __file__, "rank", f"--rounds={rounds}"])
            for side in (0, 1)
        ]
        sys.exit(max(each.wait() for each in ranks))


def accuracy(data_dir):
    for name, settings in METHODS.items():
        if name != "ring":
            with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
                result = oarlock.train(
                    "images", data_dir=data_dir, nproc=2, device="cpu", output_dir=run, **settings
                )
            print(f"{name:<13}{result.validation.metrics['accuracy']:.2%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["link", "accuracy", "rank"])
    parser.add_argument("--megabits", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data-dir", default="/usr/share/datasets/fashion-mnist")
    options = parser.parse_args()
    if options.part == "accuracy":
        accuracy(options.data_dir)
    else:
        link(options.megabits, options.rounds) if options.part == "link" else rank(options.rounds)

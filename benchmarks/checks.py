"""What the checks for lost changes cost: in each step, and each time that the ranks compare their weights."""

import statistics
import time
from contextlib import ExitStack
from functools import partial
from unittest import mock

from measuring import print_table
from workloads import WORKLOADS

import oarlock
from oarlock.launch import local
from oarlock.parallel import buffers, gradient_hooks, weight_writes
from oarlock.training import counts

STEPS = 12
IN_EACH_STEP = [
    (weight_writes.WeightWrites, ("look", "remember")),
    (gradient_hooks.GradientHooks, ("find",)),
    (buffers.Buffers, ("_newly_changed",)),
    (counts.Counts, ("_note_reads", "_note_selections", "_follow", "weighed")),
]


def seconds_of(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def measure(kind, layout):
    spent = []

    def timed(function):
        def run(*args):
            started, result = time.perf_counter(), function(*args)
            spent.append(time.perf_counter() - started)
            return result

        return run

    with ExitStack() as stack:
        for owner, names in IN_EACH_STEP:
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        engine = stack.enter_context(oarlock.Engine(kind(), device="cpu", layout=layout, steps=STEPS))
        steps, checks = [], []
        for batch in engine.batches():
            spent.clear()
            steps.append(seconds_of(partial(engine.step, batch)))
            checks.append(sum(spent))
        comparison = statistics.median(seconds_of(engine._trainer.settle) for _ in range(5))
    step = statistics.median(steps[3:])
    return step, statistics.median(checks[3:]), sum(steps[:3]) - 3 * step, comparison


if __name__ == "__main__":
    rows = []
    for name, kind in WORKLOADS.items():
        for layout in ("dp=2", "zero=3"):
            step, each, start, save = local.run(partial(measure, kind, layout), 2)[0]
            share = (1000 * each + start + 10 * save) / (1000 * step)
            rows.append(
                [
                    f"{name}, `{layout}`",
                    *(f"{1000 * x:.1f}" for x in (step, each, start, save)),
                    f"{share:.2%}",
                ]
            )
    print_table(["", "A step, ms", "Its checks", "Extra in the first 3", "Before a save", "Share"], rows)

"""One CPU rank of two is three times slower: --rank-shares against equal shares, side by side. The limit is 2.

Each rank has a core of its own. Rank 1 stands in for a slower device by sleeping after each pass and each update, for
twice as long as that took. With --contend, busy processes take two thirds of its core, which also delays its messages.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

import torch
from measuring import interleaved, print_table, ratio, spread
from workloads import Gpt

import oarlock


class SmallGpt(Gpt):
    """4 layers of width 128, and 32 sequences of 64 tokens a rank."""

    per_rank, vocabulary, context, layers, width = 32, 512, 64, 4, 128


def slow_down(engine, times):
    began = 0.0

    def begin(*_):
        nonlocal began
        began = time.perf_counter()

    def sleep(*_):
        time.sleep((times - 1) * (time.perf_counter() - began))

    def after_forward(_module, _inputs, output):
        # The backward pass ends at the embedding of the tokens, which was the first to run.
        output.register_hook(sleep)

    engine.model.register_forward_pre_hook(begin)
    embeddings = (each for each in engine.model.modules() if isinstance(each, torch.nn.Embedding))
    next(embeddings).register_forward_hook(after_forward)
    engine.optimizer.register_step_pre_hook(begin)
    engine.optimizer.register_step_post_hook(sleep)


def train(task, steps, tick, cores, slower, **settings):
    os.sched_setaffinity(0, {cores[int(os.environ["RANK"])]})
    with oarlock.Engine(task, steps=steps, device="cpu", threads=1, **settings) as engine:
        if engine.rank == 1 and slower > 1:
            slow_down(engine, slower)
        for batch in engine.batches():
            engine.step(batch)
            tick()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slower", type=int, default=3, help="1 shows what auto costs on equal ranks")
    parser.add_argument("--contend", action="store_true")
    parser.add_argument("--layout", choices=["dp=2", "zero=1"], default="dp=2")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each turn")
    options = parser.parse_args()
    if sys.platform != "linux" or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        parser.error("it needs Linux and two cores")
    run = partial(train, cores=cores, slower=1 if options.contend else options.slower, layout=options.layout)
    dealt = partial(run, micro_batch_size=SmallGpt.per_rank // 4)
    contenders = {
        "equal shares": dealt,
        "equal shares, one micro-batch a rank": run,
        f"--rank-shares {options.slower},1": partial(dealt, rank_shares=[options.slower, 1]),
        "--rank-shares auto": partial(dealt, rank_shares="auto"),
    }
    with ExitStack() as cleanup:
        for _ in range((options.slower - 1) * options.contend):
            busy = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            cleanup.callback(busy.kill)
            os.sched_setaffinity(busy.pid, {cores[1]})
        speeds = interleaved(contenders, SmallGpt(), 2, options.steps, options.rounds)
    print_table(
        [f"Rank 1 is {options.slower} times slower, {options.layout}", "Samples a second", "To equal shares"],
        [[name, spread(each, 0), ratio(each, speeds["equal shares"])] for name, each in speeds.items()],
    )


if __name__ == "__main__":
    main()

"""The bytes that zero=3 gathers and reduces in a step, counted at the collectives of 2 CPU ranks.

A collective counts as its full tensor: the output of a gather, the input of a reduction.
"""

import argparse
from collections import Counter
from functools import wraps

import torch
from measuring import print_table
from workloads import TinyGpt

import oarlock
from oarlock.comm.group import Group
from oarlock.launch import local

# Each method's kind, and which of its arguments holds the full tensor or its parts.
COLLECTIVES = {
    "all_gather": ("gathered", 0),
    "reduce_scatter_into": ("reduced", 1),
    "reduce_scatter": ("reduced", 0),
    "start_reduce_scatter": ("reduced", 0),
    "all_reduce_into": ("reduced", 1),
    "all_reduce": ("reduced", 0),
    "start_all_reduce": ("reduced", 0),
}


def count_collectives():
    """From now on, the returned counter has this process's bytes."""
    counts, running = Counter(), []

    def counted(method, kind, place):
        @wraps(method)
        def call(group, *arguments):
            # Collectives are built from one another, and only the outermost counts.
            if not running and group.size > 1:
                parts = [arguments[place]] if torch.is_tensor(arguments[place]) else arguments[place]
                counts[kind] += sum(part.nbytes for part in parts)
            running.append(method)
            try:
                return method(group, *arguments)
            finally:
                running.pop()

        return call

    for group_class in (Group, *Group.__subclasses__()):
        for name in COLLECTIVES.keys() & vars(group_class):
            setattr(group_class, name, counted(vars(group_class)[name], *COLLECTIVES[name]))
    return counts


def bytes_of_a_step(counts, precision, micro_batches):
    settings = {"batch_size_per_rank": micro_batches, "micro_batch_size": 1, "precision": precision}
    with oarlock.Engine(TinyGpt(), layout="zero=3", device="cpu", **settings) as engine:
        batches = engine.batches()
        # The first step also runs checks.
        engine.step(next(batches))
        batch = next(batches)
        counts.clear()
        engine.step(batch)
        return counts["gathered"], counts["reduced"]


def rows(options):
    counts = count_collectives()
    model_bytes = sum(each.nbytes for each in TinyGpt().model().parameters())
    for micro_batches in options.micro_batches:
        full, half = (bytes_of_a_step(counts, precision, micro_batches) for precision in ("fp32", "bf16"))
        if min(full) < model_bytes:
            raise SystemExit(f"{full} bytes are less than the model, so some collective went uncounted")
        kinds = {
            "Gathered": (full[0], half[0]),
            "Reduced": (full[1], half[1]),
            "Both": (sum(full), sum(half)),
        }
        for kind, (fp32, bf16) in kinds.items():
            yield str(micro_batches), kind, f"{fp32:,}", f"{bf16:,}", f"{bf16 / fp32:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 4], help="of a rank in a step")
    options = parser.parse_args()
    print_table(
        ["Micro-batches", "Bytes a step", "fp32", "bf16", "bf16 to fp32"],
        local.run(lambda: list(rows(options)), 2)[0],
    )

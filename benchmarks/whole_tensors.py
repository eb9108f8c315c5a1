"""Muon where its matrices are sharded: how even the owners' loads are, and a step's speed beside zero=1's."""

import math
from collections import Counter
from functools import partial

import contenders
import torch
from measuring import options_for, print_table, ratio, speeds_of, spread
from workloads import Gpt

from oarlock.parallel.granularity import update_cost
from oarlock.parallel.owners import assign

LLAMAS = {"1B": (16, 2048, 512, 8192), "8B": (32, 4096, 1024, 14336), "70B": (80, 8192, 1024, 28672)}
"""Layers, and the widths of the model, of its keys, and of its feed-forward layers."""
RANKS = (2, 8, 24, 64, 256)
LAYOUTS = ("zero=1", "zero=2", "zero=3")


class SmallGpt(Gpt):
    """4 layers of width 256, since a CPU takes seconds to orthogonalise larger ones."""

    layers, width = 4, 256


WORKLOADS = {"small": SmallGpt, "gpt": Gpt}


def unevenness(layers, width, keys, inner, ranks):
    """The busiest owner's work, and the fullest one's memory, to the mean."""
    layer = [(width, width), (keys, width), (inner, width)] * 2 + [(width, inner)]
    shapes, muon = dict(enumerate(layer * layers)), torch.optim.Muon([torch.zeros(1, 1)])
    costs = {name: update_cost(muon, shape) for name, shape in shapes.items()}
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    work, memory = Counter(), Counter()
    for name, rank in assign([costs], sizes, ranks).items():
        work[rank] += costs[name]
        memory[rank] += sizes[name]
    return ", ".join(f"{max(each.values()) * ranks / each.total():.2f}" for each in (work, memory))


if __name__ == "__main__":
    options = options_for(__doc__, WORKLOADS)
    rows = [[name, *(unevenness(*sizes, ranks) for ranks in RANKS)] for name, sizes in LLAMAS.items()]
    print_table(["Llama: most work, most memory, to the mean", *(f"{each} ranks" for each in RANKS)], rows)
    runs = {
        (optimizer, layout): partial(contenders.ours, layout=layout, optimizer=optimizer)
        for optimizer in ("muon", "adamw")
        for layout in LAYOUTS
    }
    for workload in options.workloads:
        speeds = speeds_of(
            {" ".join(key): run for key, run in runs.items()}, WORKLOADS[workload](options.device), options
        )
        rows = [
            [
                f"`{layout}`",
                spread(speeds[f"muon {layout}"], 1),
                *(ratio(speeds[f"{each} {layout}"], speeds[f"{each} zero=1"]) for each in ("muon", "adamw")),
            ]
            for layout in LAYOUTS
        ]
        print_table([workload, "Samples/s with Muon", "Ratio to `zero=1`", "The same ratio with AdamW"], rows)

"""The planner's estimates beside measurements here, beside a published figure, and its own cost on a 175B model."""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from contenders import ours
from measuring import interleaved, peak_memory, print_table
from torch.nn import functional as F
from workloads import Gpt, IdleGpt, LargeGpt

from oarlock.launch import plan as planning
from oarlock.planner.search import settings_of

TORCHTITAN = 5762


class Planned(LargeGpt):
    """100M parameters, and 8 sequences of 64 tokens a step in any layout."""

    per_rank, context = 4, 64

    def defaults(self):
        return {"batch_size": 8, "optimizer": "adamw", "lr": 1e-4}


class Idle(Planned):
    width = IdleGpt.width


class Gpt175B(Gpt):
    vocabulary, context, layers, width = 50_257, 2048, 96, 12_288

    def model(self):
        from oarlock.tasks.gpt import GPT

        return GPT(self.vocabulary, self.context, self.layers, self.width, heads=96)

    def defaults(self):
        return {"batch_size": 1536, "optimizer": "adamw", "precision": "bf16"}


class Llama8B(Gpt):
    """Llama 3.1 8B's architecture, on two sequences of 8,192 tokens a GPU, as in torchtitan's table."""

    vocabulary, context = 128_256, 8192

    def model(self):
        import transformers

        sizes = {
            "hidden_size": 4096,
            "intermediate_size": 14_336,
            "num_hidden_layers": 32,
            "num_key_value_heads": 8,
        }
        config = transformers.LlamaConfig(
            vocab_size=self.vocabulary, max_position_embeddings=self.context, **sizes
        )
        return transformers.LlamaForCausalLM(config)

    def loss(self, output, batch):
        return F.cross_entropy(output.logits.flatten(0, 1), batch[1].flatten())

    def defaults(self):
        return {"batch_size": 16, "optimizer": "adamw", "precision": "bf16"}


def estimate_of(layout, nproc):
    (found,) = planning.plan(
        "__main__:Planned", {"devices": nproc, "device": "cpu", "threads": 1, "layout": layout}
    )[0].estimates
    return found.memory.peak, found.seconds, settings_of(found)


def estimates(nproc):
    """Each layout, and what estimates it. A fork does it, since a tensor here would deny ranks huge pages."""

    def afresh(layout):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as elsewhere:
            return elsewhere.submit(estimate_of, layout, nproc).result()

    layouts = (f"dp={nproc}", "zero=1", "zero=2", "zero=3", f"tp={nproc}", f"pp={nproc}")
    return [(f"`{layout}`", partial(afresh, layout)) for layout in layouts]


def memory(options):
    """The highest peak PSS of any rank, above that of the same job with a tiny model."""
    rows = []
    for layout, estimate in estimates(options.nproc):
        peak, _, settings = estimate()
        idle, busy = (
            peak_memory(partial(ours, **settings), task(), options.nproc, 2, max) * 2**20
            for task in (Idle, Planned)
        )
        rows.append(
            [layout, f"{peak / 1e6:,.0f}", f"{(busy - idle) / 1e6:,.0f}", f"{peak / (busy - idle):.2f}"]
        )
    print_table(["Layout", "Estimated MB", "Measured", "Ratio"], rows)


def speed(options):
    """The machine drifts, so the layouts take turns, and each is estimated before and after them."""
    estimators = dict(estimates(options.nproc))
    before = {layout: estimate() for layout, estimate in estimators.items()}
    runs = {layout: partial(ours, **settings) for layout, (_, _, settings) in before.items()}
    rows = []
    for layout, speeds in interleaved(runs, Planned(), options.nproc, 1, options.rounds).items():
        taken = options.nproc * Planned.per_rank / statistics.median(speeds)
        seconds = (before[layout][1] + estimators[layout]()[1]) / 2
        rows.append([layout, *(f"{each:.2f}" for each in (seconds, taken, seconds / taken))])
    print_table(["Layout", "Estimated seconds", "Measured", "Ratio"], rows)


def llama(_):
    plan, _ = planning.plan("__main__:Llama8B", {"devices": 8, "gpu": "h100", "layout": "zero=3"})
    (found,) = plan.estimates
    speed = found.batch_size * Llama8B.context / found.seconds / 8
    print(
        f"{settings_of(found)}: {speed:,.0f} tokens/s/GPU, {speed / TORCHTITAN:.2f} times torchtitan's {TORCHTITAN:,}"
    )


def large(_):
    started = time.perf_counter()
    plan, command = planning.plan("__main__:Gpt175B", {"devices": 1024})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{plan.workload.parameters / 1e9:.0f}B parameters, {len(plan.estimates)} layouts: {command}")
    print(f"Planned in {time.perf_counter() - started:.0f} s, within {peak:.2f} GiB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, speed, llama, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    parts[options.part](options)

"""The planner's estimates beside measurements here, beside a published figure, and its own cost on a 175B model."""

import argparse
import resource
import statistics
import time
from functools import partial

import torch
from contenders import ours
from measuring import interleaved, peak_memory
from torch.nn import functional as F
from workloads import Gpt, IdleGpt, LargeGpt

from oarlock.launch import planning
from oarlock.planner.choice import settings_of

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


def here(options):
    """Memory is the highest peak PSS of any rank, above that of the same job with a tiny model."""
    plan, _ = planning.plan("__main__:Planned", {"devices": options.nproc, "device": "cpu", "threads": 1})
    print(
        "| Layout | Estimated MB | Measured | Ratio | Estimated s | Measured | Ratio |\n" + "|---" * 7 + "|"
    )
    contenders = {each.variant.layout: partial(ours, **settings_of(each)) for each in plan.estimates}
    speeds = interleaved(contenders, Planned(), options.nproc, 1, options.rounds)
    for each in sorted(
        plan.estimates,
        key=lambda each: (each.variant.layout.pp, each.variant.layout.tp, each.variant.layout.zero),
    ):
        layout = each.variant.layout
        idle, busy = (
            peak_memory(contenders[layout], task(), options.nproc, 3, max) for task in (Idle, Planned)
        )
        held, seconds = (
            (busy - idle) * 2**20,
            options.nproc * Planned.per_rank / statistics.median(speeds[layout]),
        )
        print(
            f"| `{layout}` | {each.memory.peak / 1e6:,.0f} | {held / 1e6:,.0f} | {each.memory.peak / held:.2f} "
            f"| {each.seconds:.2f} | {seconds:.2f} | {each.seconds / seconds:.2f} |",
            flush=True,
        )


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
    parts = {part.__name__: part for part in (here, llama, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    parts[options.part](options)

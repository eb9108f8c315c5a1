"""What the logits add to the peak memory of a step of `text`, with its accuracy: whole, and on demand.

The model is one block of SmolLM2-135M, in float32. From its peak are taken that of the same step with a vocabulary of
64, which holds the blocks' activations, and the other words' weights, gradients and AdamW moments.
"""

import argparse
import os
import statistics
from functools import partial

import torch
from measuring import print_table, spread
from stopwatch import OneBatch, Stopwatch, by_oarlock
from transformers import LlamaConfig, LlamaForCausalLM

from oarlock.comm import host
from oarlock.launch import local
from oarlock.tasks.text import Text

VOCABULARY, FEW_WORDS, WIDTH, CONTEXT = 49152, 64, 576, 512


class Whole(OneBatch, Text):
    logits_on_demand = False
    vocabulary = VOCABULARY

    def __init__(self, device, stopwatch, rows):
        super().__init__(device, stopwatch)
        self.rows = rows

    def model(self):
        config = LlamaConfig(
            vocab_size=self.vocabulary,
            num_hidden_layers=1,
            hidden_size=WIDTH,
            intermediate_size=1536,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
            use_cache=False,
        )
        return LlamaForCausalLM(config)

    def batch(self):
        return tuple(torch.randint(self.vocabulary, (2, self.rows, CONTEXT), device=self.device))

    def defaults(self):
        return {"optimizer": "adamw", "lr": 1e-4, "clip_norm": 1.0}


class OnDemand(Whole):
    logits_on_demand = True


class FewWords(Whole):
    vocabulary = FEW_WORDS


def timed(kind, options):
    """As a user would run it. On a CPU, its peak includes the freed blocks that the allocator keeps."""
    warm_up, steps = (3, 13) if options.device == "cuda" else (1, 1)
    stopwatch = Stopwatch(options.device, warm_up, steps, options.laps)
    return by_oarlock(kind(options.device, stopwatch, options.rows))


def weighed(kind, options):
    """On a CPU, with each tensor given back as it is freed. Resident memory then follows them, but steps are slow."""
    host.return_freed_memory(smallest=64 << 10)
    # Oarlock leaves alone an allocator that the user has tuned.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(64 << 10)
    return by_oarlock(kind("cpu", Stopwatch("cpu", warm_up=1, steps=1, laps=1), options.rows))


def readings_of(method, options):
    return {kind: local.run(partial(method, kind, options), 1)[0] for kind in (FewWords, Whole, OnDemand)}


def added(readings, kind, options):
    """In float32 tensors of all logits."""
    state = 4 * (VOCABULARY - FEW_WORDS) * WIDTH * 4
    unit = options.rows * CONTEXT * VOCABULARY * 4
    return (readings[kind]["peak"] - readings[FewWords]["peak"] - state) / unit


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rows", type=int, default=8, help=f"sequences of {CONTEXT} tokens in a step")
    parser.add_argument("--laps", type=int, default=4, help="timings of 1 step, or on a GPU of 13")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("no GPU was found; use --device cpu")
    times = readings_of(timed, options)
    title = f"Added, in tensors of {options.rows * CONTEXT:,} x {VOCABULARY:,}"
    peaks = {title: times}
    if options.device == "cpu":
        peaks = {title: readings_of(weighed, options), "With what the allocator keeps": times}
    medians = {kind: statistics.median(each["seconds"]) for kind, each in times.items()}
    print_table(
        ["Logits", *peaks, "Seconds a step", "Speed to whole"],
        (
            (
                name,
                *(f"{added(each, kind, options):.2f}" for each in peaks.values()),
                spread(times[kind]["seconds"], 3),
                f"{medians[Whole] / medians[kind]:.2f}",
            )
            for name, kind in {"Whole": Whole, "On demand (target: under 0.5)": OnDemand}.items()
        ),
    )

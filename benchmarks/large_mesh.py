"""A step of an 8B Llama and of a 30B mixture on 256 fake ranks, and each kind of rank's peak memory beside `plan`'s.

fake_ranks.py says what is stood in for.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from fake_ranks import RANKS_PER_HOST, fake_rank

import oarlock
from oarlock.config.layout import Layout
from oarlock.launch.auto_layout import planned_for
from oarlock.planner.costs import memory_by_stage
from oarlock.planner.hardware import from_table
from oarlock.planner.stage import Stages
from oarlock.tasks.text import next_token

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "max_position_embeddings": 40_960,
    "rope_theta": 1_000_000.0,
}


class Pretraining(oarlock.Task):
    logits_on_demand = True

    def __init__(self, config, context):
        self.config, self.context = config, context

    def model(self):
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(**self.config)
            )

    def dataset(self, split):
        ids = torch.arange(self.context + 1) % self.config["vocab_size"]
        return [(ids[:-1], ids[1:])] * 4096 if split == "train" else None

    def loss(self, output, batch):
        return next_token.loss(output.logits, batch[1])

    def defaults(self):
        return {"optimizer": "adamw", "precision": "bf16", "clip_norm": 1.0}


def afresh(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as elsewhere:
        return elsewhere.submit(function, *args).result()


def estimated(task, settings, hardware):
    plan = planned_for(task, settings, hardware)
    (found,) = plan.estimates
    return [
        each.peak
        for each in memory_by_stage(Stages(plan.workload, hardware), found.variant, found.batch_size)
    ]


def measured(task, settings, hardware):
    """The peak of each stage's first rank. A stage's other ranks hold as much, but for rounding."""
    layout, sent = Layout.parse(settings["layout"]).over(hardware.devices), ()
    memory = hardware.memory if hardware.is_gpu else None
    for rank in layout.rank_groups("pp")[0]:
        peak, sent = afresh(fake_rank, task, settings, rank, hardware.devices, memory, sent)
        yield peak


def compare(task, layout, hardware, micro_batches, **settings):
    """Each stage's estimated and measured bytes, in a step of so many micro-batches of one sample on each rank."""
    batch_size = micro_batches * Layout.parse(layout).over(hardware.devices).dp
    settings = {
        "layout": layout,
        "batch_size": batch_size,
        "micro_batch_size": 1,
        "recompute": "none",
        **settings,
    }
    return list(
        zip(afresh(estimated, task, settings, hardware), measured(task, settings, hardware), strict=True)
    )


MESH = "pp=2,dp=32,shard=16,zero=3,cp=2,tp=2"
MODELS = {"llama": (LLAMA_3_8B, MESH), "mixture": (QWEN3_30B_A3B, f"{MESH},ep=8")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layout", help="in place of the one with all axes")
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--micro-batches", type=int, default=3)
    parser.add_argument("--recompute", choices=["none", "full"], default="none")
    parser.add_argument("--sequence-parallel", action="store_true")
    options = parser.parse_args()
    print("| Model | Layout | Stage | Estimated GB | Measured | Ratio |\n|---|---|---|---|---|---|")
    for name in options.models:
        config, layout = MODELS[name]
        config = config | {"num_hidden_layers": options.layers or config["num_hidden_layers"]}
        peaks = compare(
            Pretraining(config, options.context),
            layout := options.layout or layout,
            from_table("h100", options.ranks, RANKS_PER_HOST),
            options.micro_batches,
            recompute=options.recompute,
            sequence_parallel=options.sequence_parallel,
        )
        for stage, (estimate, peak) in enumerate(peaks):
            figures = f"{estimate / 1e9:.2f} | {peak / 1e9:.2f} | {estimate / peak:.2f}"
            print(f"| {name} | `{layout}` | {stage} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

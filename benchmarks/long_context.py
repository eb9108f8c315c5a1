"""Context parallelism: a rank's memory for activations beside one process's, at a length where they dominate."""

import argparse
import os

import contenders
import torch
import transformers
from measuring import highest_rss, print_table
from workloads import Gpt

from oarlock.comm import host
from oarlock.launch import local


class LongLlama(Gpt):
    """8 layers of width 256 with grouped keys and values (8M parameters), one sequence, logits on demand."""

    per_rank, logits_on_demand = 1, True

    def __init__(self, device, context):
        super().__init__(device)
        self.context = context

    def model(self):
        sizes = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 8}
        sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": self.vocabulary}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **sizes))

    def loss(self, output, batch):
        return super().loss(output.logits, batch)


def peak(task, ranks, **settings):
    """The largest of any rank, in MiB, over two steps. The first has the checks."""

    def work():
        torch.set_num_threads(1)
        # What the allocator keeps of freed memory would count too.
        host.return_freed_memory(smallest=1 << 16)
        host.return_freed_memory = host.keep_freed_memory = lambda *_, **__: None
        contenders.ours(task, 2, lambda: None, layout=f"cp={ranks}", **settings)
        return torch.cuda.max_memory_allocated() if task.device == "cuda" else highest_rss(os.getpid())

    return max(local.run(work, ranks)) / 2**20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--context", type=int, default=4096)
    options = parser.parse_args()
    LongLlama("cpu", 1).model()  # imported once, before the ranks are forked
    alone, split = (
        peak(LongLlama(options.device, options.context), ranks) - peak(LongLlama(options.device, 16), ranks)
        for ranks in (1, options.nproc)
    )
    print_table(
        [f"{options.context:,} tokens", "MiB a rank above the peak with 16", "Ratio to one process"],
        [
            ["One process", f"{alone:,.0f}", ""],
            [f"`cp={options.nproc}`", f"{split:,.0f}", f"{split / alone:.2f}"],
        ],
    )

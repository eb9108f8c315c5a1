"""Expert parallelism: a rank's memory for experts beside one process's, and its speed beside zero=3."""

from functools import partial

import contenders
import torch
import transformers
from measuring import options_for, print_table, ratio, speeds_of, spread
from torch.optim.optimizer import register_optimizer_step_post_hook
from workloads import Gpt

import oarlock
from oarlock.launch import local
from oarlock.parallel.fsdp import local as shard_of


class Mixture(Gpt):
    """A Qwen3-MoE of 4 layers and width 256, with 32 experts of width 256, 2 for a token: 25M of 27M parameters.

    A rank has 4 sequences of 128 tokens, and AdamW.
    """

    def model(self):
        sizes = {
            "hidden_size": 256,
            "num_hidden_layers": 4,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
        }
        sizes |= {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
        config = transformers.Qwen3MoeConfig(
            vocab_size=self.vocabulary, output_router_logits=True, use_cache=False, **sizes
        )
        return transformers.Qwen3MoeForCausalLM(config)

    def loss(self, output, batch):
        return super().loss(output.logits, batch) + 0.01 * output.aux_loss


def experts_bytes(task, layout):
    """Of the storages behind this rank's experts, their gradients and the optimizer's state, at an update."""
    storages = {}

    def measure(optimizer, *_):
        for name, weight in engine.model.named_parameters():
            if ".experts." in name:
                for each in (weight, weight.grad, *optimizer.state.get(weight, {}).values()):
                    if isinstance(each, torch.Tensor):
                        storage = shard_of(each).untyped_storage()
                        storages[storage.data_ptr()] = storage.nbytes()

    with oarlock.Engine(task, device=task.device, layout=layout, steps=1) as engine:
        with register_optimizer_step_post_hook(measure):
            engine.step(next(iter(engine.batches())))
        return sum(storages.values())


if __name__ == "__main__":
    options = options_for(__doc__, ["mixture"])
    task, ep = Mixture(options.device), f"ep={options.nproc}"
    alone, split = (
        max(local.run(partial(experts_bytes, task, layout), ranks))
        for layout, ranks in (("dp=1", 1), (ep, options.nproc))
    )
    print_table(
        ["Experts' weights, gradients and state", "MiB a rank", "Ratio to one process"],
        [
            ["One process", f"{alone / 2**20:.0f}", ""],
            [f"`{ep}`", f"{split / 2**20:.0f}", f"{split / alone:.2f}"],
        ],
    )
    layouts = ("zero=3", ep, f"{ep},zero=3")
    speeds = speeds_of({each: partial(contenders.ours, layout=each) for each in layouts}, task, options)
    print_table(
        ["Layout", "Samples/s", "Ratio to `zero=3`"],
        [[f"`{each}`", spread(speeds[each], 1), ratio(speeds[each], speeds["zero=3"])] for each in layouts],
    )

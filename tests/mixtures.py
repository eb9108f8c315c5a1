"""Tiny mixtures of experts as tasks, and a plain loop that runs them a micro-batch at a time."""

import pytest
import torch
from harness import difference, on_ranks, weights_of
from language_models import Language
from layouts import RECIPE, SGD

import oarlock

BALANCING = 0.5
_SMALL = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
_DEEPSEEK = _SMALL | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
FAMILIES = {
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": _SMALL | {"num_experts": 4},
    "qwen2_moe": _SMALL | {"num_experts": 3, "shared_expert_intermediate_size": 8},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": _DEEPSEEK | _LATENT | {"num_key_value_heads": 4},
    "glm4_moe": _DEEPSEEK,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "granitemoe": {"num_local_experts": 4},
    "granitemoeshared": {"num_local_experts": 4, "shared_intermediate_size": 8},
    "phimoe": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 8},
}


class Mixture(Language):
    """Its loss has the model's balancing loss, if the model computes one."""

    def __init__(self, family="mixtral", balanced=True, **changes):
        sizes = {"num_hidden_layers": 2, "output_router_logits": balanced} | FAMILIES.get(family, {})
        super().__init__(family, **{"samples": 12} | sizes | changes)

    def loss(self, output, batch):
        loss, term = super().loss(output, batch), getattr(output, "aux_loss", None)
        return loss if term is None else oarlock.Mean(loss.total + BALANCING * term * loss.count, loss.count)


def plain_loop(task, batch_size=9, micro_batch_size=2, dtype=torch.float64):
    """The weights, and each step's loss, gradient norm and figures of the experts' load."""
    torch.manual_seed(0)
    model, data, steps, counts = task.model().to(dtype).train(), task.dataset("train"), [], {}

    def count(experts, arguments):
        if len(arguments) == 1:  # Llama 4's
            tokens = arguments[0].unflatten(0, (experts.num_experts, -1)).any(2).sum(1)
        else:
            tokens = arguments[1].flatten().bincount(minlength=experts.num_experts)
        counts[experts] = counts.get(experts, 0) + tokens.double()

    for name, module in model.named_modules():
        if hasattr(module, "down_proj") and ".experts" in name:
            module.register_forward_pre_hook(count)
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    for start in range(0, len(data), batch_size):
        samples, size = data[start : start + batch_size], micro_batch_size
        batches = [task.collate(samples[at : at + size]) for at in range(0, len(samples), size)]
        counts.clear()
        losses = [task.loss(task.forward(model, batch), batch) for batch in batches]
        loss = sum(each.total for each in losses) / sum(each.count for each in losses)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        tokens = torch.stack(list(counts.values()))
        load, idle = (tokens.amax(1) / tokens.mean(1)).mean(), (tokens == 0).double().mean()
        figures = {"loss": loss, "grad_norm": norm, "expert_load": load, "idle_experts": idle}
        steps.append({name: each.item() for name, each in figures.items()})
    return model.state_dict(), steps


def trained(task, **settings):
    with oarlock.Engine(task, **settings) as engine:
        reports = [engine.step(batch).as_dict() for batch in engine.batches()]
        scored = engine.evaluate()
        return weights_of(engine), reports, {"loss": scored.loss, "samples": scored.samples, **scored.metrics}


def check(tasks, ranks, layouts, bound=2e-7, **recipe):
    """The bound is the rounding of the routers and the norms, which transformers computes in float32."""
    tasks, recipe = tasks if isinstance(tasks, list) else [tasks], RECIPE | recipe
    sizes = recipe["batch_size"], recipe["micro_batch_size"]
    expected = [(*plain_loop(task, *sizes), trained(task, **recipe)[2]) for task in tasks]
    runs = [(place, name, extra) for place in range(len(tasks)) for name, extra in layouts]
    results = on_ranks(
        ranks, lambda: [trained(tasks[place], layout=name, **recipe | extra) for place, name, extra in runs]
    )
    for run, (place, name, extra) in enumerate(runs):
        (weights, reports, validation), (plain, steps, scored) = results[0][run], expected[place]
        case = tasks[place].family, name, extra
        assert difference(weights, plain) < bound, case
        for report, step in zip(reports, steps, strict=True):
            assert {key: report[key] for key in step} == pytest.approx(step, rel=10 * bound), case
        assert validation == pytest.approx(scored, rel=10 * bound), case
        assert all(other[run][1:] == (reports, validation) for other in results), case
    return [steps for _, steps, _ in expected]

"""The planner's peaks against those of the engine's own tensors, on real ranks and on fake ones."""

import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from harness import on_ranks

from oarlock.config.layout import Layout
from oarlock.parallel import fsdp, mesh
from oarlock.planner.hardware import from_table

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import fake_ranks
import large_mesh

WITHIN = 0.15
SMALL = {
    "vocab_size": 2048,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 8,
}
LLAMA = large_mesh.LLAMA_3_8B | SMALL
MIXTURE = (
    large_mesh.QWEN3_30B_A3B
    | SMALL
    | {"moe_intermediate_size": 64, "num_experts": 16, "num_experts_per_tok": 2}
)


def check(peaks):
    assert [estimate / peak for estimate, peak in peaks] == pytest.approx([1] * len(peaks), abs=WITHIN)


@pytest.mark.slow
def test_a_small_mixture_on_256_fake_ranks_with_all_axes_peaks_as_planned():
    task = large_mesh.Pretraining(MIXTURE, 256)
    check(large_mesh.compare(task, large_mesh.MODELS["mixture"][1], from_table("h100", 256, 8), 1))


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("settings", [{}, {"recompute": "full", "sequence_parallel": True}])
@pytest.mark.parametrize("model", large_mesh.MODELS)
def test_the_large_models_on_256_fake_ranks_peak_as_planned(model, settings):
    config, layout = large_mesh.MODELS[model]
    check(
        large_mesh.compare(
            large_mesh.Pretraining(config, 8192), layout, from_table("h100", 256, 8), 3, **settings
        )
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "layout", "settings"),
    [
        (LLAMA, "dp=2", {}),
        (LLAMA, "dp=2,zero=2", {"optimizer": "muon"}),
        (LLAMA, "dp=4,zero=3,shard=2", {"recompute": "full"}),
        (LLAMA, "dp=1,tp=2", {"sequence_parallel": True}),
        (LLAMA, "dp=1,cp=2,zero=3", {}),
        (LLAMA, "dp=1,pp=2", {"pipeline_schedule": "gpipe"}),
        (LLAMA, "dp=1,pp=2", {"pipeline_schedule": "interleaved"}),
        (MIXTURE, "dp=2,ep=2", {}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_real_ranks_peak_as_planned(config, layout, settings):
    """They take the paths of GPUs, over gloo."""
    task, ranks = large_mesh.Pretraining(config, 256), Layout.parse(layout).least_ranks
    batch = {"batch_size": 3 * 2 * Layout.parse(layout).dp, "micro_batch_size": 2}
    settings = {"layout": layout, "recompute": "none", **batch, **settings}
    hardware, policy = from_table("h100", ranks, 8), replace(mesh.GPU_POLICY, loader_workers=False)
    estimates = large_mesh.estimated(task, settings, hardware)
    with (
        patch.object(mesh, "policy_for", lambda _: policy),
        patch.object(fsdp, "_total_memory", lambda _: 80e9),
    ):
        peaks = on_ranks(ranks, lambda: fake_ranks.peak_of_a_step(task, settings | {"shared_memory": False}))
    check([(estimates[rank * len(estimates) // ranks], peak) for rank, peak in enumerate(peaks)])

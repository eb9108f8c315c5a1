"""Every layout against a plain PyTorch loop: losses, gradient norms and weights."""

import pytest
import torch
from gpu import shared_gpus
from gpu.reference import check, settings_for
from gpu.tasks import InBlocks
from language_models import Language
from torch import nn
from toys import Masked, Noisy, Recurrent

from oarlock.launch import verify


class WithGainOnCpu(nn.Linear):
    def forward(self, pair):
        values, gain = pair if isinstance(pair, tuple) else (pair, 1)
        output = super().forward(values) * gain
        return output if self.out_features == 12 else (output, torch.tensor(0.5))


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 12, dtype=torch.complex64))

    def forward(self, x):
        return (x.to(self.weight.dtype) @ self.weight).real


class OnSomeRanks(nn.Linear):
    def forward(self, x):
        chosen = x[:, :1] > 0.5
        return torch.where(chosen, super().forward(x), x) if chosen.any() else x


class Unusual(Masked):
    def __init__(self, kind: str):
        super().__init__()
        self.kind = kind

    def model(self):
        if self.kind == "cpu tensor":
            return nn.Sequential(WithGainOnCpu(6, 8), WithGainOnCpu(8, 12))
        if self.kind == "complex":
            return Rotation()
        return nn.Sequential(nn.Linear(6, 12, bias=False), nn.BatchNorm1d(12), OnSomeRanks(12, 12))


def two_towers(device):
    return "cpu,cpu" if device == "cpu" else f"{shared_gpus.gpu_of(0)},{shared_gpus.gpu_of(1)}"


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        *((f"dp=2,zero={stage}", {}) for stage in range(4)),
        ("dp=2,zero=3", {"precision": "fp32"}),
        ("dp=2,zero=1", {"offload": "optimizer"}),
        ("dp=2,zero=2", {"offload": "optimizer"}),
        ("dp=2,zero=3", {"offload": "parameters"}),
        ("dp=2,zero=3", {"activation_checkpointing": True}),
        ("dp=2", {"all_reduce": "ring"}),
        ("dp=4,zero=3,shard=2", {}),
        ("dp=4,zero=3,shard=2", {"offload": "parameters"}),
        ("tp=2", {}),
        ("tp=2", {"sequence_parallel": True}),
        pytest.param("pp=2", {}, marks=pytest.mark.slow),
        ("pp=2", {"pipeline_schedule": "interleaved"}),
        ("pp=3", {"pipeline_schedule": "interleaved"}),
        ("dp=2,pp=2,zero=3", {}),
        ("dp=2,tp=2,zero=3", {}),
        ("cp=2", {}),
        ("dp=2,cp=2,zero=3", {"recompute": "full"}),
        ("dp=4,cp=2,zero=3,shard=2", {}),
        ("cp=2,tp=2", {"sequence_parallel": True}),
        ("dp=2,zero=1", {"rank_shares": "3,1"}),
        ("dp=2", {"rank_shares": "auto"}),
    ],
    ids=str,
)
def test_each_layout_gives_a_plain_loops_result(device, layout, changes):
    check(InBlocks(), device, layout=layout, clip_norm=1.0, **changes)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("ep=2", {}),
        ("dp=4,ep=2,zero=3", {}),
        ("ep=2,cp=2,zero=1", {}),
        ("ep=2,cp=2,zero=3", {"precision": "bf16"}),
    ],
    ids=str,
)
def test_a_mixture_of_experts_gives_a_plain_loops_result(device, layout, changes):
    # Every token goes to all experts, so that rounding cannot change its choice.
    task = Language("mixtral", num_hidden_layers=2, num_local_experts=4, num_experts_per_tok=4)
    check(task, device, None if changes else 1e-5, layout=layout, **changes)


def test_towers_give_a_plain_loops_result(device):
    check(InBlocks(), device, towers=two_towers(device))


SYNC_BATCH_NORM = {"nproc": 2, "sync_batch_norm": True, "batch_size": 4}


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        (Recurrent(), {"layout": "dp=2,zero=3"}),
        (Unusual("cpu tensor"), {"layout": "pp=2"}),
        (Unusual("complex"), {"layout": "dp=2,zero=1", "precision": "fp32"}),
        (Unusual("branch"), SYNC_BATCH_NORM | {"all_reduce": "ring", "bucket_mb": 1e-5}),
    ],
    ids=["lstm", "cpu tensor", "complex", "branch"],
)
def test_unusual_models_give_a_plain_loops_result(device, task, changes):
    check(task, device, **changes)


def test_sync_batch_norm_is_a_plain_loops_batch_norm(device):
    check(Masked(batch_norm=True), device, **SYNC_BATCH_NORM)


@pytest.mark.parametrize("kind", ["ranks", "towers"])
def test_verify_finds_dropout_and_batch_norm_as_on_one_device(device, kind):
    changes = {"towers": two_towers(device)} if kind == "towers" else {"nproc": 2, "sync_batch_norm": True}
    assert verify.verify(Noisy(), None, settings_for(device, **changes)).off == []

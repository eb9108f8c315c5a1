"""The CUDA and NCCL path. Each test skips without enough GPUs."""

import subprocess
import sys
import warnings

import pytest
import torch
from harness import difference, final_weights, lines
from language_models import Language
from torch import nn
from toys import Masked, Noisy, Recurrent

import oarlock
from oarlock.config.layout import Layout
from oarlock.launch import verify

pytestmark = pytest.mark.gpu
RECIPE = {"device": "cuda", "batch_size": 8, "micro_batch_size": 2, "lr": 0.1, "momentum": 0.9}


@pytest.fixture(autouse=True)
def importable_by_ranks(monkeypatch, pytestconfig):
    """Once CUDA has started, ranks are new processes, which import this file and see no monkeypatch."""
    monkeypatch.syspath_prepend(pytestconfig.rootpath)


class InBlocks(Language):
    """Blocks this small are sharded one by one only if they are named."""

    def splits(self, model):
        return oarlock.Splits(blocks=["blocks.*"])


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


def needs(gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")


@pytest.mark.parametrize("settings", [{}, {"offload": "optimizer"}, {"workers": 2}])
def test_a_gpu_gives_the_cpus_result_without_dropout(settings):
    on_gpu = oarlock.train(Language(), precision="fp64", **RECIPE | settings)
    on_cpu = oarlock.train(Language(), precision="fp64", **RECIPE | {"device": "cpu"})
    assert difference(final_weights(on_gpu.output_dir), final_weights(on_cpu.output_dir)) < 1e-9


@pytest.mark.parametrize("settings", [{"amp": True}, {"precision": "fp16"}, {"compile": True}])
def test_half_precision_and_compilation_learn(settings):
    training = lines(oarlock.train(Language(), epochs=10, **RECIPE | settings).output_dir, "train")
    assert training[-1]["loss"] < training[0]["loss"]


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        *((f"dp=2,zero={stage}", {}) for stage in range(4)),
        ("dp=2,zero=3", {"offload": "parameters"}),
        ("dp=2,zero=3", {"activation_checkpointing": True}),
        ("dp=2,zero=1", {"offload": "optimizer"}),
        ("dp=2", {"all_reduce": "ring"}),
        ("tp=2", {"sequence_parallel": True}),
        ("pp=2", {}),
        ("pp=2", {"pipeline_schedule": "interleaved"}),
        ("pp=3", {"pipeline_schedule": "interleaved"}),
        ("dp=2,pp=2,zero=3", {}),
        ("dp=2,tp=2,zero=3", {}),
        ("dp=4,zero=3,shard=2", {"offload": "parameters"}),
    ],
)
def test_each_layout_gives_the_one_gpu_result(layout, settings):
    needs(Layout.parse(layout).least_ranks)
    assert verify.verify(InBlocks(), None, RECIPE | settings | {"layout": layout}).off == []


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (Recurrent(), {"layout": "dp=2,zero=3"}),
        (Unusual("cpu tensor"), {"layout": "pp=2"}),
        (Unusual("complex"), {"layout": "dp=2,zero=1", "precision": "fp32"}),
        (Unusual("branch"), {"nproc": 2, "sync_batch_norm": True, "all_reduce": "ring", "bucket_mb": 1e-5}),
    ],
)
def test_unusual_models_give_the_one_gpu_result(task, settings):
    needs(2)
    assert verify.verify(task, None, RECIPE | settings).off == []


@pytest.mark.filterwarnings("error:RNN module weights are not part of")
def test_an_lstms_weights_lie_in_one_block_for_cudnn():
    with oarlock.Engine(Recurrent(), **RECIPE) as engine:
        engine.step(next(engine.batches()))
        assert len({each.untyped_storage().data_ptr() for each in engine.model.parameters()}) == 1


def test_a_step_waits_for_the_gpu_once():
    with oarlock.Engine(Noisy(), **RECIPE) as engine, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = engine.batches()
        engine.step(next(batches))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            engine.step(next(batches))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


def test_ranks_start_after_a_backward_pass_on_the_cpu():
    needs(2)
    script = "import torch, oarlock; torch.zeros((), requires_grad=True).backward(); "
    script += "oarlock.train('digits', nproc=2, steps=2, output_dir='run')"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert lines("run", "train")


def test_a_run_on_two_gpus_resumes_on_one():
    needs(2)
    settings = RECIPE | {"precision": "fp64"}
    oarlock.train(Noisy(), nproc=2, steps=2, output_dir="run", **settings)
    oarlock.train(Noisy(), steps=5, output_dir="run", resume=True, **settings)
    assert (
        difference(
            final_weights("run"), final_weights(oarlock.train(Noisy(), steps=5, **settings).output_dir)
        )
        < 1e-9
    )


@pytest.mark.parametrize("settings", [{"nproc": 2, "sync_batch_norm": True}, {"towers": "cuda:0,cuda:1"}])
def test_synchronised_batch_norm_and_towers_give_the_one_gpu_result(settings):
    needs(2)
    assert verify.verify(Noisy(), None, RECIPE | settings).off == []


@pytest.mark.parametrize("method", ["fp16", "bf16", "int8", "powersgd"])
def test_compressed_gradients_learn(method):
    needs(2)
    training = lines(
        oarlock.train(Language(), epochs=10, nproc=2, compress=method, **RECIPE).output_dir, "train"
    )
    assert training[-1]["loss"] < training[0]["loss"]

"""What makes a GPU fast must leave the result alone: chunks, streams, pinned memory, graphs and other kernels."""

import math

import pytest
import torch
from gpu.reference import check, settings_for, train
from gpu.tasks import OnDemand
from harness import difference, final_weights, lines, run_engine
from torch import nn
from torch.utils.data import TensorDataset
from toys import Masked, Noisy, tensors

import oarlock


@pytest.fixture
def experimental(monkeypatch):
    monkeypatch.setenv("OARLOCK_EXPERIMENTAL", "1")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"precision": "bf16", "compile": True},
        {"precision": "fp16", "loss_scale": 64},
        {"recompute": "selective", "deterministic": True},
        {"layout": "tp=2"},
        {"layout": "pp=2"},
        {"layout": "dp=2,zero=1", "bucket_mb": 0.01},
        {"layout": "dp=2,zero=2", "precision": "bf16"},
        {"layout": "dp=4,zero=3,shard=2"},
    ],
    ids=str,
)
def test_logits_on_demand_give_a_plain_loops_result(device, changes):
    check(OnDemand(), device, **changes)


class Spoilt(Masked):
    def dataset(self, split):
        inputs, labels = tensors(48, 1)
        inputs[19, 2], labels[32:40] = math.nan, -100
        return TensorDataset(inputs, labels)


def test_steps_that_the_device_skips_are_those_that_a_cpu_skips(device):
    runs = [
        oarlock.train(
            Spoilt(batch_norm=True), **settings_for(each, schedule="linear", clip_norm=1.0)
        ).output_dir
        for each in ("cpu", device)
    ]
    assert difference(*map(final_weights, runs)) < 1e-9
    assert [lines(run, "train")[0]["skipped_steps"] for run in runs] == [2, 2]


class Slow(nn.Linear):
    """Keeps the device far behind the host, where a missing wait between streams shows."""

    def forward(self, x):
        if x.is_cuda:
            torch.cuda._sleep(20_000_000)
        return super().forward(x)


class Lagging(Masked):
    def model(self):
        return nn.Sequential(Slow(6, 12))


def test_batches_that_are_copied_on_a_side_stream_arrive_whole(device, experimental):
    check(Lagging(200), device)


def test_a_save_through_pinned_memory_holds_the_weights_of_its_step(device, experimental):
    settings = settings_for(device, save_steps=2, save_in_background=True, keep_checkpoints=0)
    whole = oarlock.train(Lagging(48), **settings).output_dir
    resumed = oarlock.train(
        Lagging(48), device=device, resume=whole / "checkpoints" / "step-2", output_dir="resumed"
    )
    assert difference(final_weights(whole), final_weights(resumed.output_dir)) == 0


class Convolutional(Masked):
    def model(self):
        layers = [nn.Linear(6, 32), nn.Unflatten(1, (2, 4, 4)), nn.Conv2d(2, 8, 3, padding=1, bias=False)]
        layers += [nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 3, 3), nn.Flatten()]
        return nn.Sequential(*layers)


@pytest.mark.parametrize("precision", ["fp64", "bf16"])
def test_torchs_kernels_synchronise_batch_norm_in_both_memory_formats(device, precision, experimental):
    check(Convolutional(20), device, nproc=2, micro_batch_size=4, sync_batch_norm=True, precision=precision)


@pytest.mark.gpu
@pytest.mark.parametrize("micro_batch_size", [8, 2])
def test_cuda_graphs_are_replayed_with_the_dropout_masks_of_eager_code(micro_batch_size):
    from torch._inductor import cudagraph_trees

    settings = settings_for("cuda", precision="fp32", epochs=3, micro_batch_size=micro_batch_size)
    eager, replayed = (run_engine(Noisy(24), cuda_graphs=each, **settings)[0] for each in (False, True))
    assert difference(eager, replayed) < 1e-4
    assert any(cudagraph_trees.get_manager(0).roots.values())


@pytest.mark.gpu
def test_tf32_changes_only_the_rounding():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere GPU")
    assert check(OnDemand(width=64), "cuda", 2e-2, precision="fp32", tf32=True) > check(
        OnDemand(width=64), "cuda", precision="fp32"
    )


def test_deterministic_runs_have_the_same_bits(device):
    settings = settings_for(device, precision="bf16", deterministic=True)
    assert difference(*(run_engine(Convolutional(), **settings)[0] for _ in range(2))) == 0


def test_gauges_and_the_profile_are_of_the_device(device, capfd):
    line = lines(train(OnDemand(samples=64), settings_for(device, precision="fp32", profile=True)), "train")[
        -1
    ]
    assert line["tokens_per_second"] > 0 and 0 < line.get("mfu", 0.5) < 1
    assert device == "cpu" or line["peak_memory"] <= torch.cuda.max_memory_allocated()
    (row,) = (each.split() for each in capfd.readouterr().out.splitlines() if each.startswith("   0 "))
    assert float(row[2]) > 0 and float(row[3]) > 0

"""The CUDA and NCCL path. Each test skips without enough GPUs."""

import pytest
import torch
from harness import difference, final_weights, lines
from language_models import Language
from toys import Noisy

import oarlock
from oarlock.launch import verify

pytestmark = pytest.mark.gpu
RECIPE = {"device": "cuda", "batch_size": 8, "micro_batch_size": 2, "lr": 0.1, "momentum": 0.9}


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
        ("dp=2", {"all_reduce": "ring"}),
        ("tp=2", {"sequence_parallel": True}),
        ("pp=2", {}),
        ("pp=2", {"pipeline_schedule": "interleaved"}),
    ],
)
def test_each_layout_gives_the_one_gpu_result(layout, settings):
    needs(2)
    assert verify.verify(Language(), None, RECIPE | settings | {"layout": layout}).off == []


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

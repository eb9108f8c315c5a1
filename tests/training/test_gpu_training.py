"""The step, checkpoints and the start of ranks on a GPU. Each test skips without one."""

import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from harness import difference, final_weights, run_engine
from torch.utils.data import TensorDataset
from toys import Masked, Noisy, Regression

import oarlock

pytestmark = pytest.mark.gpu
RECIPE = {"device": "cuda", "batch_size": 8, "micro_batch_size": 4}


@contextmanager
def waits_for_the_device():
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [
        f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)
    ]


@pytest.mark.parametrize(
    "settings",
    [{"momentum": 0.9}, {"optimizer": "adamw", "clip_norm": 1.0, "amp": True}, {"precision": "fp16"}],
)
def test_a_step_waits_for_the_device_once(settings):
    with oarlock.Engine(Noisy(), **RECIPE | settings) as engine:
        batches = engine.batches()
        engine.step(next(batches))
        with waits_for_the_device() as waits:
            engine.step(next(batches))
    assert len(waits) == 1, waits


@pytest.mark.parametrize("settings", [{}, {"save_in_background": True}, {"offload": "optimizer"}])
def test_a_resume_gives_the_unbroken_result(settings):
    settings = RECIPE | settings | {"precision": "fp64", "optimizer": "adamw"}
    whole = oarlock.train(Noisy(), steps=5, save_steps=2, **settings).output_dir
    resumed = oarlock.train(Noisy(), resume=whole / "checkpoints/step-2", output_dir="branch", **settings)
    assert difference(final_weights(resumed.output_dir), final_weights(whole)) < 1e-9


def test_a_data_set_drawn_on_the_gpu_follows_the_seed_and_loads_by_default():
    class Drawn(Regression):
        def dataset(self, split):
            x = torch.randn(20, 1, device="cuda")
            return TensorDataset(x, 2 * x)

    first, second = (run_engine(Drawn(), **RECIPE)[0] for _ in range(2))
    assert difference(first, second) == 0


def test_engines_on_two_gpus_take_turns_in_one_process():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    with (
        oarlock.Engine(Masked(), device="cuda:1") as first,
        oarlock.Engine(Masked(), device="cuda:0") as second,
    ):
        losses = [engine.step(next(engine.batches())).loss for engine in (first, second)]
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize(
    "earlier", ["pass", "torch.cuda.is_available()", "torch.ones((), requires_grad=True).backward()"]
)
def test_ranks_start_whatever_has_woken_the_driver(earlier):
    script = f"import torch, oarlock; {earlier}; oarlock.train('toys:Masked', nproc=2, device='cpu')"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

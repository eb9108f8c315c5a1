import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import difference, final_weights, lines
from torch import nn
from toys import Masked, Noisy

import oarlock
from oarlock.comm import memory

MIB = 2**20


def chosen(run):
    return json.loads(Path(run, "config.json").read_text())["micro_batch_size"]


@pytest.fixture
def ten_samples_fit(monkeypatch):
    """A device on which a sample takes 100 bytes, and which fails on more than it has."""
    largest = [0]

    def collate(task, samples):
        assert len(samples) * 100 <= 1250
        largest[0] = max(largest[0], len(samples))
        return torch.utils.data.default_collate(samples)

    monkeypatch.setattr(Masked, "collate", collate)
    monkeypatch.setattr(memory, "reset_peak", lambda _: largest.__setitem__(0, 0))
    monkeypatch.setattr(memory, "peak", lambda _: 5000 + 100 * largest[0])
    monkeypatch.setattr(memory, "in_use", lambda _: 5000)
    monkeypatch.setattr(memory, "free", lambda *_: 2500)


@pytest.mark.parametrize(
    "where",
    [
        pytest.param({}, marks=pytest.mark.unit),
        pytest.param({"nproc": 2, "layout": "zero=3"}, marks=pytest.mark.slow),
        pytest.param({"nproc": 2, "layout": "pp=2"}, marks=pytest.mark.slow),
    ],
)
def test_auto_takes_the_largest_that_fits_and_its_trials_leave_no_trace(ten_samples_fit, where):
    task = Masked(samples=100, dropout=0.2, batch_norm=True)
    recipe = {"batch_size": 80, "precision": "fp64", "steps": 2}
    oarlock.train(task, output_dir="auto", micro_batch_size="auto", **recipe, **where)
    oarlock.train(task, output_dir="given", micro_batch_size=10, **recipe, **where)
    assert chosen("auto") == 10 and difference(final_weights("auto"), final_weights("given")) == 0


@pytest.mark.unit
def test_a_resume_keeps_its_size_and_auto_is_refused_where_it_cannot_measure():
    oarlock.train(Noisy, output_dir="run", batch_size=6, micro_batch_size=2, steps=1)
    oarlock.train(Noisy, output_dir="run", micro_batch_size="auto", steps=2, resume=True)
    assert chosen("run") == 2
    shared = Masked().model()

    class Shared(Masked):
        def model(self):
            return shared

    with pytest.raises(oarlock.BadInput, match="returns the same parameters"):
        oarlock.train(Shared, micro_batch_size="auto")
    with pytest.raises(oarlock.BadInput, match="DP-SGD"):
        oarlock.train(Masked, micro_batch_size="auto", sample_noise=1)
    with pytest.raises(oarlock.BadInput, match="give the number"):
        oarlock.Engine(Masked(), micro_batch_size="auto")


class Wide(nn.Linear):
    def forward(self, x):
        return super().forward(x)[..., None].repeat(1, 1, MIB // 4).tanh().mean(-1)


class Hungry(Masked):
    def model(self):
        return Wide(6, 12)


def train_in_500_mib():
    memory.free = lambda *_: 500 * MIB
    before = memory.in_use(torch.device("cpu"))
    oarlock.train(Hungry(samples=64), output_dir="run", batch_size=64, micro_batch_size="auto", steps=2)
    assert 2 <= chosen("run") <= 8 and lines("run", "train")[0]["peak_memory"] < before + 500 * MIB


@pytest.mark.slow
@pytest.mark.long
def test_the_real_peak_stays_within_what_is_free_whatever_the_starting_process_used():
    torch.ones(128 * MIB)
    # A new process, since earlier tests have shaped this one's heap.
    program = f"import runpy; runpy.run_path({__file__!r})['train_in_500_mib']()"
    subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        check=True,
    )

"""The choices that are made on GPUs, switched on for CPU ranks."""

from dataclasses import fields, replace
from unittest import mock

import pytest
from counting import HostReads
from harness import difference, on_ranks, run_engine
from language_models import Language
from toys import Noisy, plain_loop, sgd

import oarlock
from oarlock.parallel import mesh

# Without shared memory, the ranks go through torch.distributed, as on GPUs.
RECIPE = {"lr": 0.1, "batch_size": 6, "micro_batch_size": 2, "precision": "fp64", "shared_memory": False}


@pytest.fixture
def as_on_gpus(monkeypatch):
    monkeypatch.setattr(mesh, "CPU_POLICY", mesh.GPU_POLICY)


@pytest.mark.oldest
@pytest.mark.slow
def test_every_layout_matches_a_plain_loop_with_the_choices_for_gpus(as_on_gpus):
    layouts = ["dp=2", "zero=1", "zero=2", "zero=3", "tp=2", "pp=2"]
    settings = RECIPE | {"shuffle": False, "clip_norm": 1.0}

    def work():
        halves = [
            run_engine(Language(samples=12), layout=name, **settings | {"precision": "bf16"})[0]
            for name in layouts[2:4]
        ]
        return [run_engine(Language(samples=12), layout=name, **settings)[0] for name in layouts], halves

    expected, (exact, halves) = plain_loop(Language(samples=12), 6, 1, sgd(), 1.0)[0], on_ranks(2, work)[0]
    for layout, weights in zip(layouts, exact, strict=True):
        assert difference(weights, expected) < 1e-12, layout
    assert all(1e-6 < difference(weights, expected) < 2e-3 for weights in halves)


@pytest.mark.long
def test_no_single_choice_changes_the_result():
    def work():
        results = {}
        for name in ["", *(field.name for field in fields(mesh.DevicePolicy))]:
            changed = replace(mesh.CPU_POLICY, **{name: getattr(mesh.GPU_POLICY, name)} if name else {})
            with mock.patch.object(mesh, "CPU_POLICY", changed):
                results[name] = run_engine(Noisy(), layout="pp=2,zero=3", sync_batch_norm=True, **RECIPE)[0]
        return results

    results = on_ranks(4, work)[0]
    assert {name: difference(weights, results[""]) < 1e-12 for name, weights in results.items()} == (
        dict.fromkeys(results, True)
    )


def test_a_step_of_three_micro_batches_reads_the_device_once(as_on_gpus):
    with oarlock.Engine(Language(), optimizer="adamw", clip_norm=1.0, **RECIPE) as engine:
        engine.step(batch := next(engine.batches()))
        with HostReads() as reads:
            engine.step(batch)
    assert reads.names == ["tolist"]

"""CPU ranks split the update of a large model between them. Nobody must be able to tell."""

import pytest
import torch
from harness import difference, final_weights, on_ranks, run_engine, weights_of
from toys import Branches, DenseBranches, Masked, Noisy, plain_loop, sgd

import oarlock
from oarlock.comm.shm.cow_weights import CopyOnWriteTensor

EXACT = {"precision": "fp64", "batch_size": 10, "micro_batch_size": 2, "epochs": 2, "bucket_mb": 1e-3}
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}


@pytest.fixture(autouse=True, params=["one copy", "a copy each"])
def split_small_models_too(monkeypatch, request):
    monkeypatch.setattr("oarlock.parallel.optimizer_sharding.WORTH_SPLITTING_BYTES", 0)
    if request.param == "a copy each":
        monkeypatch.setattr(CopyOnWriteTensor, "works", lambda self: False)


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_result_is_a_plain_loops(ranks):
    def work():
        with oarlock.Engine(Masked()) as engine:
            share = sum(each.numel() for each in engine.optimizer.param_groups[0]["params"])
        return share, run_engine(
            Branches(), shuffle=False, clip_norm=0.5, **EXACT | SGD | {"batch_size": 23}
        )[0]

    results = on_ranks(ranks, work)
    assert sum(share for share, _ in results) == 756
    assert max(share for share, _ in results) < 1.1 * 756 / ranks
    assert difference(results[0][1], plain_loop(DenseBranches(), 23, 2, sgd(**SGD), 0.5)[0]) < 1e-9


def test_a_checkpoint_moves_between_sharded_and_unsharded_optimizers():
    settings = EXACT | {"optimizer": "adamw", "lr": 0.01, "epochs": None}
    for nproc, steps in [(3, 2), (1, 4), (2, 6)]:
        oarlock.train(Noisy(), nproc=nproc, steps=steps, resume=True, output_dir="run", **settings)
    assert difference(final_weights("run"), run_engine(Noisy(), steps=6, **settings)[0]) < 1e-9


def test_weights_changed_by_hand_change_once_and_stay_private_until_the_update():
    def work():
        with oarlock.Engine(Masked(), **EXACT | SGD) as engine:
            first, last = engine.model[0].weight, engine.model[-1].weight
            for batch in engine.batches():
                engine.step(batch)
                before = first.clone()
                oarlock.comm.all_gather_object(None)
                if engine.rank == 0:
                    first.data.mul_(0.5)
                oarlock.comm.all_gather_object(None)
                if engine.rank > 0:
                    assert torch.equal(first, before)
                    first.data.mul_(0.5)
                last.data = last.data.clamp(-0.2, 0.2)
            return weights_of(engine)

    assert difference(on_ranks(2, work)[0], work()) < 1e-9

"""Engine's parts, as a ported DDP or DeepSpeed loop uses them."""

import random
import time

import numpy as np
import pytest
import torch
from harness import difference, on_ranks, run_engine, weights_of
from torch import nn
from torch.nn import functional as F
from toys import Masked, Noisy, Regression, plain_loop, sgd

import oarlock

EXACT = {"precision": "fp64", "batch_size": 10, "epochs": 2, "lr": 0.1}


def test_backward_and_update_give_the_result_of_step():
    def work():
        task = Noisy()
        with oarlock.Engine(task, micro_batch_size=3, **EXACT) as engine:
            for batch in engine.batches():
                for micro in batch.micro_batches():
                    engine.backward(task.loss(engine.model(micro[0]), micro))
                engine.update()
            return weights_of(engine)

    assert difference(on_ranks(2, work)[0], run_engine(Noisy(), micro_batch_size=3, **EXACT)[0]) < 1e-9


def test_a_batch_unpacks_and_a_loss_through_an_inner_method_is_still_shared():
    def work():
        with oarlock.Engine(Regression(21), shuffle=False, **EXACT) as engine:
            for x, y in engine.batches():
                engine.optimizer.zero_grad()
                engine.backward(F.mse_loss(F.linear(x, engine.model.weight), y) / 100)
                engine.update()
            return engine.model.state_dict()

    for weights in on_ranks(2, work):
        assert difference(weights, plain_loop(Regression(21), 10, 2, sgd())[0]) < 1e-12


def test_with_a_loader_of_ones_own_losses_are_averaged_as_in_ddp():
    def work():
        with oarlock.Engine(Regression(), lr=0.1, precision="fp64") as engine:
            x = torch.arange(20.0, dtype=torch.float64).view(2, 2, 5, 1)[engine.rank]
            for micro_batch in x:
                engine.backward(F.mse_loss(engine.model(micro_batch), 2 * micro_batch) / 100)
            engine.update()
            return engine.model.state_dict()

    assert difference(on_ranks(2, work)[1], plain_loop(Regression(), 20, 1, sgd())[0]) < 1e-12


@pytest.mark.unit
def test_the_model_runs_in_the_chosen_precision_in_ones_own_loop():
    with oarlock.Engine(Regression(), precision="bf16") as engine:
        assert engine.model(torch.ones(1, 1)).dtype == torch.bfloat16
    assert engine.model(torch.ones(1, 1)).dtype == torch.float32


@pytest.mark.unit
def test_going_round_the_engine_is_an_error():
    with oarlock.Engine(Regression(), micro_batch_size=4) as engine:
        engine.model(torch.ones(1, 1)).sum().backward()
        with pytest.raises(oarlock.BadInput, match="have not shared"):
            engine.optimizer.step()
        with pytest.raises(oarlock.BadInput, match="no rank shares"):
            engine.backward(engine.model(torch.ones(1, 1)).sum())
        with pytest.raises(oarlock.BadInput, match="no gradients"):
            engine.update()
        with pytest.raises(oarlock.BadInput, match=r"micro_batches\(\)"):
            _x, _y = next(engine.batches())
        with pytest.raises(oarlock.BadInput, match="a loader of your own"):
            engine.step((torch.ones(1, 1), torch.ones(1, 1)))


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("call", ["save", "export", "evaluate"])
def test_a_call_on_one_rank_alone_fails_at_once_and_names_the_absent_rank(call, shared_memory):
    def work():
        engine = oarlock.Engine(Masked(), batch_size=4, output_dir="run", shared_memory=shared_memory)
        for batch in engine.batches():
            engine.step(batch)
            if engine.rank == 0:
                getattr(engine, call)()

    started = time.monotonic()
    with pytest.raises(oarlock.TrainingFailed, match=rf"rank 0 entered {call}\(\)") as raised:
        on_ranks(2, work)
    assert "rank 1 entered step()" in str(raised.value)
    assert time.monotonic() - started < 60


@pytest.mark.unit
def test_the_engine_leaves_the_callers_generators_alone():
    def draws():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def seed():
        torch.manual_seed(5), np.random.seed(5), random.seed(5)

    seed()
    expected = draws()
    seed()
    with oarlock.Engine(Noisy(), steps=2) as engine:
        for batch in engine.batches():
            engine.step(batch)
        engine.evaluate()
    assert draws() == expected


@pytest.mark.unit
def test_without_a_length_each_call_of_batches_is_one_more_epoch():
    with oarlock.Engine(Regression(), batch_size=10) as engine:
        epochs = [[engine.step(batch).epoch for batch in engine.batches()] for _ in range(3)]
    assert epochs == [[1, 1], [2, 2], [3, 3]]


@pytest.mark.unit
def test_load_moves_a_running_loop_back():
    with oarlock.Engine(Noisy(), micro_batch_size=3, output_dir="run", **EXACT) as engine:
        steps = []
        for batch in engine.batches():
            steps.append(engine.step(batch).step)
            if steps == [1, 2]:
                engine.save()
            if steps == [1, 2, 3, 4]:
                engine.load()
        assert steps == [1, 2, 3, 4, 3, 4, 5, 6]
        assert difference(weights_of(engine), run_engine(Noisy(), micro_batch_size=3, **EXACT)[0]) == 0


@pytest.mark.unit
@pytest.mark.parametrize(
    "settings", [{"nproc": 2}, {"save_steps": 1}, {"set": {"samples": 3}}, {"resume": True}]
)
def test_engine_refuses_what_it_cannot_honour(settings):
    with pytest.raises(oarlock.BadInput, match=next(iter(settings))):
        oarlock.Engine(Regression(), **settings)


@pytest.mark.unit
def test_batches_of_mappings_become_keyword_arguments():
    class Model(nn.Linear):
        def forward(self, features, names):
            assert names == ["a", "a"]
            return super().forward(features)

    class Task(Regression):
        def model(self):
            return Model(1, 1)

        def dataset(self, split):
            return [{"features": np.ones(1), "names": "a", "labels": 1.0}] * 4

        def loss(self, output, batch):
            return F.mse_loss(output[:, 0], batch["labels"])

    first, second = run_engine(Task(), batch_size=2)[1]
    assert second["loss"] < first["loss"]


@pytest.mark.parametrize("layout", ["dp=2", "zero=3"])
def test_clipping_by_hand_is_an_error_and_update_can_clip(layout):
    def work():
        with oarlock.Engine(task := Masked(), layout=layout, shuffle=False, **EXACT) as engine:
            for batch in engine.batches():
                engine.backward(task.loss(engine.model(batch[0]), batch))
                engine.update(clip_norm=0.1)
            weights = weights_of(engine)
            engine.backward(engine.model(torch.ones(1, 6, dtype=torch.float64)).sum())
            nn.utils.clip_grad_norm_(engine.model.parameters(), 0.1)
            with pytest.raises(oarlock.BadInput, match="clip_norm"):
                engine.update()
            with pytest.raises(oarlock.BadInput, match="clip_norm"):
                engine.backward(engine.model(torch.ones(1, 6, dtype=torch.float64)).sum())
                engine.update()
        return weights

    assert difference(on_ranks(2, work)[0], plain_loop(Masked(), 10, 2, sgd(), 0.1)[0]) < 1e-9


@pytest.mark.unit
def test_a_step_over_two_batches_moves_past_both_and_unstepped_batches_end():
    with oarlock.Engine(task := Regression(), batch_size=5, steps=3) as engine:
        for batch, _ in zip(engine.batches(), range(2), strict=False):
            engine.backward(task.loss(engine.model(batch[0]), batch))
        assert engine.update().samples == 10
        assert [batch.number for batch in engine.batches()] == [2, 3]


@pytest.mark.unit
def test_an_engine_neither_replaces_another_run_nor_outruns_its_schedule():
    oarlock.train(Regression(), output_dir="run")
    with oarlock.Engine(Regression(), output_dir="run", schedule="cosine", no_shuffle=True) as engine:
        for batch in engine.batches():
            engine.step(batch)
        with pytest.raises(oarlock.BadInput, match="already holds a run"):
            engine.save()
        with pytest.raises(oarlock.BadInput, match="schedule has ended"):
            next(engine.batches())

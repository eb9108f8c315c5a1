"""A task with several optimizers: Muon for the blocks' matrices, and AdamW for the rest."""

import pytest
import torch
from harness import difference, on_ranks, run_engine
from torch.optim.lr_scheduler import StepLR
from toys import Masked, TwoOptimizers

import oarlock

RECIPE = {"batch_size": 6, "micro_batch_size": 2, "shuffle": False, "clip_norm": 0.5, "precision": "fp64"}
STEPS = 4
BOUND = 1e-9


def plain_loop(task):
    torch.manual_seed(0)
    model = task.model().double()
    optimizers = task.optimizer(model)
    schedulers = [each for optimizer in optimizers if (each := task.schedule(optimizer, STEPS))]
    for batch in torch.utils.data.DataLoader(task.dataset("train"), RECIPE["batch_size"]):
        loss = task.loss(model(batch[0]), batch)
        model.zero_grad()
        (loss.total / loss.count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), RECIPE["clip_norm"])
        for each in (*optimizers, *schedulers):
            each.step()
    return model.state_dict()


class Scheduled(TwoOptimizers):
    def schedule(self, optimizer, total_steps):
        return StepLR(optimizer, 1, 0.5) if isinstance(optimizer, torch.optim.Muon) else None


@pytest.mark.oldest
def test_two_optimizers_share_one_norm_and_match_a_plain_loop():
    def work():
        return [
            run_engine(Scheduled(), layout=layout, **RECIPE)[0]
            for layout in ("dp=2", "zero=1", "zero=3", "pp=2")
        ]

    for weights in (run_engine(Scheduled(), **RECIPE)[0], *on_ranks(2, work)[0]):
        assert difference(weights, plain_loop(Scheduled())) < BOUND


def test_both_optimizers_are_resumed_in_another_layout():
    def first_half():
        with oarlock.Engine(Scheduled(), layout="zero=1", output_dir="run", steps=2, **RECIPE) as engine:
            for batch in engine.batches():
                engine.step(batch)
            engine.save()
            return [type(each).__name__ for each in engine.optimizer]

    assert on_ranks(2, first_half)[0] == ["Muon", "AdamW"]
    weights, reports = run_engine(Scheduled(), output_dir="run", resume=True, steps=STEPS, **RECIPE)
    assert len(reports) == 2 and difference(weights, plain_loop(Scheduled())) < BOUND


class Poisoned(TwoOptimizers):
    def loss(self, output, batch):
        return super().loss(output * torch.nan, batch)


def test_a_skipped_step_moves_neither_optimizer():
    with oarlock.Engine(Poisoned(), **RECIPE) as engine:
        assert engine.step(next(engine.batches())).skipped
        assert [len(each.state) for each in engine.optimizer] == [0, 0]


def test_a_rate_from_the_user_keeps_the_proportion_between_the_optimizers():
    with oarlock.Engine(TwoOptimizers(), lr=0.5, **RECIPE) as engine:
        assert [each.param_groups[0]["lr"] for each in engine.optimizer] == [0.5, 0.25]


class Overlapping(Masked):
    def optimizer(self, model):
        return torch.optim.SGD(model.parameters()), torch.optim.Adam([model[0].bias])


@pytest.mark.unit
def test_a_parameter_in_two_optimizers_is_refused():
    with pytest.raises(oarlock.BadInput, match=r"two of the task's optimizers hold 0\.bias"):
        oarlock.Engine(Overlapping())

import random

import numpy as np
import pytest
import torch
from harness import on_ranks
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import Dataset, DistributedSampler, WeightedRandomSampler
from toys import Regression

import oarlock
from oarlock import seeds
from oarlock.data.order import Batching, shuffled


@pytest.mark.unit
@given(st.integers(1, 200), st.integers(1, 20), st.integers(1, 20), st.booleans(), st.booleans())
def test_steps_and_micro_batches_cover_each_sample_once(samples, batch_size, micro, drop_last, join):
    batching, covered, steps = Batching(batch_size, micro, drop_last, join), [], 0
    while taken := batching.take(samples - len(covered)):
        assert len(covered) == steps * batch_size
        micro_batches = batching.cut(taken)
        assert all(len(micro_batch) <= micro + join for micro_batch in micro_batches)
        if join and min(micro, batch_size, samples) > 1:
            assert min(map(len, micro_batches)) > 1
        covered += [len(covered) + offset for micro_batch in micro_batches for offset in micro_batch]
        steps += 1
    assert covered == list(range(samples - samples % batch_size * drop_last))
    assert steps == batching.steps(samples)


@pytest.mark.unit
@given(st.integers(20, 200), st.integers(0, 2**63 - 1), st.integers(0, 99))
def test_an_order_is_a_permutation_that_changes_with_the_epoch(length, seed, epoch):
    order = shuffled(length, seed, epoch).tolist()
    assert sorted(order) == list(range(length))
    assert order == shuffled(length, seed, epoch).tolist() != shuffled(length, seed, epoch + 1).tolist()


@pytest.mark.unit
def test_the_order_and_the_seeds_of_stored_runs_never_change():
    assert seeds.derive(0, "order", 0) == 4188667365335418757
    assert shuffled(8, 0, 0).tolist() == [7, 4, 6, 1, 5, 3, 0, 2]


class Recording(Regression):
    def __init__(self, samples=20, make_sampler=None):
        super().__init__(samples)
        self.seen, self.make_sampler = [], make_sampler

    def sampler(self, dataset):
        return self.make_sampler and self.make_sampler()

    def loss(self, output, batch):
        self.seen.append(batch[0].flatten().int().tolist())
        return super().loss(output, batch)


def seen(task, **settings):
    """For each step, this rank's micro-batches."""
    steps = []
    with oarlock.Engine(task, lr=0, **settings) as engine:
        for batch in engine.batches():
            engine.step(batch)
            steps.append(task.seen[:])
            task.seen.clear()
    return steps


def joined(ranks):
    """The samples of all steps, with the ranks' micro-batches in the order that they were dealt."""
    steps = zip(*ranks, strict=True)
    return [
        i
        for step in steps
        for turn in range(9)
        for mine in step
        for micro in mine[turn : turn + 1]
        for i in micro
    ]


def test_each_epoch_has_a_new_order_that_a_rerun_repeats_on_any_ranks():
    settings = {"batch_size": 6, "micro_batch_size": 2, "epochs": 3}
    order = joined(on_ranks(2, lambda: seen(Recording(), **settings)))
    epochs = [order[:20], order[20:40], order[40:]]
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert order == joined([seen(Recording(), **settings)]) != joined([seen(Recording(), seed=1, **settings)])


@pytest.mark.unit
def test_drop_last_leaves_out_the_short_batch():
    assert joined([seen(Recording(), batch_size=8, drop_last=True, shuffle=False)]) == list(range(16))


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_the_ranks_shares_of_a_weighted_sampler_are_the_one_process_draws(generator):
    def work():
        task = Recording(4, lambda: WeightedRandomSampler([0, 1, 1, 8], 30, generator=generator))
        return seen(task, batch_size=8, micro_batch_size=4, epochs=2)

    draws = joined(on_ranks(2, work))
    assert draws == joined([work()])
    assert (len(draws), draws.count(0)) == (60, 0)
    assert draws.count(3) > 40 and draws[:30] != draws[30:]


@pytest.mark.unit
@pytest.mark.parametrize(
    "make",
    [lambda: DistributedSampler(range(4), 2, 0), lambda: iter([1]), lambda: [4], lambda: [[0, 1]], list],
)
def test_a_sampler_that_cannot_work_is_refused(make):
    with pytest.raises(oarlock.BadInput, match=r"sampler\(\)"):
        oarlock.Engine(Recording(4, make))


def draws():
    return [torch.rand(1, dtype=torch.float64).item(), np.random.rand(), random.random()]


class Drawing(Regression):
    class Data(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.tensor(draws(), dtype=torch.float64)

    class Model(nn.Linear):
        def forward(self, x):
            self.draws += x.flatten().tolist() + draws()
            return super().forward(x)

    def model(self):
        model = self.Model(3, 1).double()
        model.draws = []
        return model

    def dataset(self, split):
        return self.Data()

    def loss(self, output, batch):
        return output.mean()


def test_no_samples_micro_batches_or_epochs_share_draws_whatever_the_workers():
    def work(workers):
        with oarlock.Engine(Drawing(), batch_size=4, micro_batch_size=1, epochs=2, workers=workers) as engine:
            for batch in engine.batches():
                engine.step(batch)
            return engine.model.draws

    every = [draw for rank in on_ranks(2, lambda: work(2)) for draw in rank]
    assert len(set(every)) == len(every) == 16 * 6
    assert sorted(every) == sorted(work(0))

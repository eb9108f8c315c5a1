"""Data too large to list or to read twice."""

import pytest
import torch
from harness import difference, final_weights
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Dataset, IterableDataset
from toys import Regression

import oarlock
from oarlock.data.permutation import Permutation


@pytest.mark.unit
@given(st.integers(1, 3000), st.integers(0, 99), st.integers(0, 3000))
def test_a_permutation_has_each_index_once_however_it_is_cut(length, seed, cut):
    order = Permutation(length, seed)
    assert sorted([*order[:cut], *order[cut:]]) == list(range(length))
    assert (
        length < 500
        or abs(torch.corrcoef(torch.stack([torch.tensor(order[:]), torch.arange(length)]))[0, 1]) < 0.2
    )


class Endless(Dataset):
    def __len__(self):
        return 10**13

    def __getitem__(self, index):
        return torch.tensor([index / 10**13]), torch.zeros(1)


class Of(Regression):
    def __init__(self, data):
        self.data = data

    def dataset(self, split):
        return self.data if split == "train" else None


@pytest.mark.unit
def test_ten_trillion_samples_are_shuffled():
    with oarlock.Engine(Of(Endless()), batch_size=1000) as engine:
        assert next(engine.batches())[0].mean() == pytest.approx(0.5, abs=0.05)


READ = []


class Resumable(IterableDataset):
    def __init__(self, forgets=0):
        self.place, self.start, self.forgets = 0, 0, forgets

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < 43:
            self.place += 1
            READ.append(self.place)
            yield torch.tensor([self.place / 9]) + torch.rand(1), torch.ones(1)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"] + self.forgets


@pytest.mark.parametrize(("forgets", "settings"), [(0, {}), (1, {}), (0, {"workers": 1, "nproc": 2})])
def test_a_stream_with_a_state_resumes_without_reading_again_unless_that_would_differ(forgets, settings):
    recipe = {"batch_size": 4, "epochs": 2, "lr": 0.5, "precision": "fp64"}
    expected = final_weights(oarlock.train(Of(Resumable()), **recipe).output_dir)
    stop = [lambda engine, report: report.step == 16 and engine.stop()]
    oarlock.train(Of(Resumable(forgets)), output_dir="run", callbacks=stop, **recipe, **settings)
    READ.clear()
    oarlock.train(Of(Resumable(forgets)), output_dir="run", resume=True, **recipe)
    assert difference(final_weights("run"), expected) < 1e-12
    assert min(READ) == (1 if forgets else 21)

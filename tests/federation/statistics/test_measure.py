import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import oarlock
from oarlock.federation.statistics import samples
from oarlock.federation.statistics.measure import measure
from oarlock.tasks.digits import Digits
from oarlock.tasks.images import Images

pytestmark = pytest.mark.unit


class Given(oarlock.Task):
    def __init__(self, train, val=None, **declared):
        self.splits_, self.declared = {"train": train, "val": val}, declared

    def model(self):
        self.built = oarlock.Contract(**self.declared)
        return torch.nn.Linear(1, 1)

    def dataset(self, split):
        return self.splits_[split]

    def loss(self, output, batch):
        return output.sum()

    def contract(self):
        return self.built


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return ((torch.tensor([float(n), 1.0]), n % 2) for n in range(self.length))


def test_tensors_are_measured_under_the_declared_names_with_nan_as_missing():
    inputs = torch.randn(40, 2, dtype=torch.float64)
    inputs[:7, 1] = torch.nan
    task = Given(
        TensorDataset(inputs, torch.arange(40) // 30), classes=["no", "yes", "maybe"], columns=["a", "b"]
    )
    found = measure(task, 0)
    assert (found.train.classes, found.val.samples) == ({"no": 30, "yes": 10, "maybe": 0}, 0)
    assert [(each.name, each.count, each.missing) for each in found.columns] == [("a", 40, 0), ("b", 33, 7)]
    known = inputs[7:, 1].numpy()
    assert (found.columns[1].mean, found.columns[1].spread) == pytest.approx((known.mean(), known.std()))


def test_a_large_data_set_is_sampled_by_the_seed_and_its_classes_are_still_all_counted(monkeypatch):
    monkeypatch.setattr(samples, "MOST_SAMPLES", 20)
    data = Subset(TensorDataset(torch.randn(200, 1), torch.arange(200) % 2), range(101))
    first, again, other = (measure(Given(data), seed) for seed in (0, 0, 1))
    assert (first.rows, first.is_sample, first.train.samples) == (20, True, 101)
    assert (first.train.classes, first.train.measured) == ({"0": 51, "1": 50}, None)
    assert first == again != other


def test_a_stream_has_a_size_only_if_it_ends_in_time(monkeypatch):
    monkeypatch.setattr(samples, "MOST_SAMPLES", 20)
    found = measure(Given(Stream(10**12), Stream(20)), 0)
    assert (found.train.samples, found.train.measured, found.val.samples) == (None, 20, 20)
    assert found.is_sample and found.columns[0].mean == 9.5


def test_token_ids_and_text_give_lengths_and_a_caption_is_no_class():
    data = [{"input_ids": list(range(3 + n % 2)), "note": "ab", "label": f"secret {n}"} for n in range(20)]
    found = measure(Given(data), 0)
    assert {each.name: each.mean for each in found.columns} == {
        "length of input_ids": 3.5,
        "length of note": 2,
    }
    assert "secret" not in found.model_dump_json()


@pytest.mark.parametrize(
    ("label", "classes", "mean"),
    [
        (lambda n: torch.tensor([float(n < 5)]), {"0": 15, "1": 5}, None),
        (lambda n: torch.eye(3)[n % 2], {"0": 10, "1": 10}, None),
        (lambda n: ["a", "b"][n % 2], {"a": 10, "b": 10}, None),
        (lambda n: n / 2, {}, 4.75),
        (lambda n: torch.ones(2, 2, dtype=torch.long), {}, None),
        (lambda n: object(), {}, None),
    ],
)
def test_labels_are_classes_a_number_or_neither(label, classes, mean):
    found = measure(Given([(torch.ones(2, dtype=torch.bfloat16), label(n)) for n in range(20)]), 0)
    assert (found.train.classes, found.target and found.target.mean) == (classes, mean)


def test_an_unreadable_sample_is_missing():
    class Damaged(Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            if index == 3:
                raise oarlock.BadSample("damaged")
            return np.full((3, 4, 4), 2.0), 0

    found = measure(Given(Damaged()), 0)
    assert found.train.unlabelled == 1
    assert [(each.name, each.missing, each.mean) for each in found.columns] == [
        (f"channel {n}", 1, 2) for n in range(3)
    ]


def test_digits_has_ten_classes_and_an_evaluating_site_no_training_split():
    found = measure(Digits(), 0, ("val",))
    assert found.train is None and found.rows == sum(found.val.classes.values()) == 360
    assert list(found.val.classes) == list(Digits().contract().classes) == list("0123456789")


def test_class_folders_are_counted_as_spelled_with_their_stored_pixels(tmp_path):
    for name, count, red in (("train/Pneumonia", 3, 10), ("train/normal", 1, 50), ("val/normal", 2, 0)):
        (folder := tmp_path / name).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (5, 4), (red, 7, 0)).save(folder / f"{number}.png")
    found = measure(Images(tmp_path, classes=["normal", "pneumonia"]), 0)
    assert (found.train.classes, found.val.classes) == ({"Pneumonia": 3, "normal": 1}, {"normal": 2})
    red = found.columns[0]
    assert (red.name, red.mean, red.spread) == ("red", 20, pytest.approx(np.std([10, 10, 10, 50])))
    theirs = measure(Given(ImageFolder(tmp_path / "train")), 0)
    assert (theirs.train.classes, theirs.columns[0].spread) == (
        found.train.classes,
        pytest.approx(red.spread),
    )
    assert measure(Images(tmp_path), 0, ("val",)).columns[0].mean == 0

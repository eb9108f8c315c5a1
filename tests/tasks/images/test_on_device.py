"""Images cross to the device as bytes, and the task still sees the floats that its data set gives."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from harness import difference, on_ranks, run_engine
from PIL import Image
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

import oarlock
from oarlock.data.batch import map_tensors, to_device
from oarlock.federation.partitions import Partition
from oarlock.parallel import mesh
from oarlock.tasks.images import Images, downloads, samples

RECIPE = {"batch_size": 4, "epochs": 1, "optimizer": "sgd", "schedule": "constant"}


def preparing_on_device(on=True):
    return mock.patch.object(mesh, "CPU_POLICY", replace(mesh.CPU_POLICY, prepare_on_device=on))


@pytest.fixture
def make(tmp_path, write_idx, monkeypatch):
    """Returns a task over six training images of one kind of data."""
    pixels = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), dtype=np.uint8)
    monkeypatch.setattr(downloads, "cifar10", lambda *_: (pixels, np.arange(6)))
    write_idx(tmp_path / "idx")
    for number, image in enumerate(pixels):
        (folder := tmp_path / "folders/train" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")

    def task(data, kind=Images, **arguments):
        return kind(tmp_path / data, "cifar10" if data == "cifar10" else None, "logistic", **arguments)

    return task


def image_bytes(batch):
    """What pinning and `to_device` are given, less the labels."""
    sizes = []
    map_tensors(lambda each: sizes.append(each.nbytes * (each.ndim > 1)), batch.rounds[0].data)
    return sum(sizes)


def epoch(task, on_device, narrow=None, **settings):
    """The micro-batches that a loop of one's own gets, and the bytes that were sent for their images."""
    with preparing_on_device(on_device), oarlock.Engine(task, **RECIPE | settings) as engine:
        if narrow:
            engine._trainer.loaders.reopen(1, narrow)
        seen, sent = [], 0
        for batch in engine.batches():
            images, labels = batch
            seen.append((images, labels))
            sent += image_bytes(batch)
            engine.step(batch)
        return seen, sent


def saving(task, **settings):
    """Checks that both paths give equal tensors, and returns the ratio of their bytes."""
    (floats, before), (finished, after) = (epoch(task, on, **settings) for on in (False, True))
    torch.testing.assert_close(finished, floats, rtol=0, atol=0, check_stride=True)
    return before / after


@pytest.mark.unit
@pytest.mark.parametrize(
    ("data", "arguments", "ratio"),
    [
        ("folders", {"size": 8}, 4),
        ("folders", {"size": 8, "augment": False}, 4),
        ("cifar10", {}, 4),
        ("cifar10", {"augment": False}, 4),
        ("cifar10", {"size": 48}, 9),
        ("cifar10", {"size": 24}, 2.25),
        ("cifar10", {"size": 8}, 1),
        ("idx", {}, 4),
        ("idx", {"size": 56}, 16),
    ],
    ids=str,
)
def test_bytes_are_sent_and_the_same_floats_arrive(make, data, arguments, ratio):
    assert saving(make(data, **arguments), precision="fp64") == ratio


@pytest.mark.unit
@pytest.mark.parametrize("side", [28, 32])
def test_grey_is_repeated_on_the_device(make, side):
    class ThreeChannels(Images):
        _shape = (3, side, side)

    assert saving(make("idx", ThreeChannels)) == 12 * side**2 / 28**2


@pytest.mark.unit
@pytest.mark.parametrize("data", ["cifar10", "idx"])
def test_a_subset_and_a_silos_partition_are_sent_as_bytes(make, data):
    class Some(Images):
        def dataset(self, split):
            return Subset(super().dataset(split), [4, 0, -1])

    assert saving(make(data, Some)) == 4
    assert saving(make(data), narrow=partial(Partition("iid", 2, 0).part, 1)) == 4


class Forwarding(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, position):
        image, label = self.inner[position]
        return -image, label


class Negated(samples.FolderImages):
    def __getitem__(self, position):
        image, label = super().__getitem__(position)
        return -image, label


def edited_in_place(dataset):
    dataset.tensors[0].numpy()[-1] -= 0.5
    return dataset


@pytest.mark.unit
@pytest.mark.parametrize(
    ("data", "change"),
    [
        ("folders", Forwarding),
        ("idx", Forwarding),
        ("folders", lambda dataset: Negated(dataset.index, 28, True)),
        ("idx", lambda dataset: TensorDataset(-dataset.tensors[0], dataset.tensors[1])),
        ("idx", edited_in_place),
    ],
)
def test_a_subclass_that_changes_the_data_set_gets_its_own_samples(make, data, change):
    class Changed(Images):
        def dataset(self, split):
            return change(super().dataset(split)) if split == "train" else None

    assert saving(make(data, Changed, size=28)) == 1


@pytest.mark.unit
def test_a_subclass_collates_floats(make):
    class Collating(Images):
        def collate(self, samples):
            return default_collate([(image.exp(), label) for image, label in samples])

    assert saving(make("cifar10", Collating)) == 1


@pytest.mark.unit
def test_finishing_reads_nothing_back_from_the_device(make):
    with preparing_on_device(), oarlock.Engine(make("cifar10", size=40), **RECIPE) as engine:
        data = next(engine.batches()).rounds[0].data
    # The meta device has no values, so any read would raise.
    images, labels = to_device(data, torch.device("meta"), torch.bfloat16)
    assert (images.is_meta, images.shape, images.dtype) == (True, (4, 3, 40, 40), torch.bfloat16)
    assert (labels.is_meta, labels.dtype) == (True, torch.int64)


@pytest.mark.unit
def test_validation_and_prediction_see_the_same_floats(make):
    def results(on_device):
        with preparing_on_device(on_device), oarlock.Engine(make("idx"), **RECIPE) as engine:
            return engine.evaluate().loss, engine.predict("val").tolist()

    assert results(True) == results(False)


def test_workers_dummy_micro_batches_and_bad_files_do_not_change_the_weights(make, tmp_path):
    (tmp_path / "folders/train/a/0.png").write_bytes(b"")
    settings = RECIPE | {"micro_batch_size": 2, "precision": "fp64", "skip_bad_samples": True}
    expected, _ = run_engine(make("folders", size=8), **settings)
    with preparing_on_device():
        # Under zero=3, the rank without samples in the last step runs a dummy micro-batch.
        ranks = on_ranks(
            2, partial(run_engine, make("folders", size=8), layout="zero=3", workers=1, **settings)
        )
    assert difference(ranks[0][0], expected) < 1e-12

import gzip
import hashlib
import pickle
import shutil
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch

import oarlock
from oarlock.tasks.images import Images

pytestmark = pytest.mark.unit


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.fixture
def fetched(tmp_path, monkeypatch, write_idx):
    """Serves tiny data sets from tmp_path/served in place of the network, and lists what was fetched."""
    from torchvision import datasets

    served = tmp_path / "served"
    write_idx(served)
    monkeypatch.setattr(datasets.FashionMNIST, "resources", [(p.name, md5(p)) for p in served.iterdir()])

    batches = tmp_path / "cifar-10-batches-py"
    batches.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3072), dtype=np.uint8)
    for attribute, name in (("train_list", "data_batch_1"), ("test_list", "test_batch")):
        (batches / name).write_bytes(pickle.dumps({"data": pixels, "labels": [3, 9]}))
        monkeypatch.setattr(datasets.CIFAR10, attribute, [[name, md5(batches / name)]])
    (batches / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    monkeypatch.setitem(datasets.CIFAR10.meta, "md5", md5(batches / "batches.meta"))
    with tarfile.open(served / datasets.CIFAR10.filename, "w:gz") as archive:
        archive.add(batches, batches.name)
    monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", md5(served / datasets.CIFAR10.filename))

    names = []

    def retrieve(url, path):
        names.append(Path(path).name)
        if not served.exists():
            raise URLError("no network")
        time.sleep(0.02)
        shutil.copy(served / Path(path).name, path)

    monkeypatch.setattr(datasets.utils, "_get_redirect_url", lambda url, **_: url)
    monkeypatch.setattr(datasets.utils, "_urlretrieve", retrieve)
    return names


@pytest.mark.parametrize(("name", "files", "samples"), [("fashion-mnist", 4, 6), ("cifar10", 1, 2)])
def test_ranks_that_start_together_download_each_file_once(tmp_path, fetched, name, files, samples):
    with ThreadPoolExecutor(3) as ranks:
        sizes = ranks.map(lambda _: len(Images(tmp_path / "new", name).dataset("train")), range(3))
        assert list(sizes) == [samples] * 3
    assert len(fetched) == files


def test_the_model_needs_no_download_and_data_goes_to_the_user_cache(tmp_path, fetched):
    task = Images(dataset="fashion-mnist")
    assert task.model()(torch.zeros(2, 1, 28, 28)).shape == (2, 10)
    assert not fetched
    assert len(task.dataset("val")) == 4
    assert (tmp_path / ".cache/oarlock/datasets/FashionMNIST/raw").is_dir()


def test_one_named_set_does_not_pass_for_the_other(tmp_path, fetched):
    with pytest.raises(oarlock.BadInput, match="holds fashion-mnist, not mnist"):
        Images(tmp_path / "served", "mnist").dataset("train")


def test_files_that_are_already_there_are_used(tmp_path, fetched, write_idx):
    write_idx(tmp_path / "repacked", packed=False)
    assert len(Images(tmp_path / "repacked", "fashion-mnist").dataset("train")) == 6
    raw = tmp_path / "unpacked/FashionMNIST/raw"
    raw.mkdir(parents=True)
    for path in tmp_path.glob("served/*ubyte.gz"):
        (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    assert len(Images(tmp_path / "unpacked", "fashion-mnist").dataset("train")) == 6
    assert not fetched


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist", "cifar10"])
def test_a_failed_download_says_what_to_copy_where(tmp_path, fetched, name):
    shutil.rmtree(tmp_path / "served")
    with pytest.raises(oarlock.BadInput, match=f"cannot download {name} .*no network.* copy .* into"):
        Images(tmp_path / "new", name).dataset("train")


def test_a_cifar_batch_with_the_wrong_checksum_is_never_unpickled(tmp_path, fetched):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    (tmp_path / "cifar-10-batches-py/data_batch_1").write_bytes(pickle.dumps(Trap()))
    assert [label for _, label in Images(tmp_path, "cifar10").dataset("train")] == [3, 9]
    assert not (tmp_path / "unpickled").exists()


def test_cifar_is_shifted_and_flipped_for_training_only(tmp_path, fetched):
    task = Images(tmp_path, "cifar10")
    train, (plain, _) = task.dataset("train"), task.dataset("val")[0]
    assert plain.shape == train[0][0].shape == (3, 32, 32)
    assert len({train[0][0].numpy().tobytes() for _ in range(10)}) > 5
    assert torch.equal(Images(tmp_path, "cifar10", augment=False).dataset("train")[0][0], plain)

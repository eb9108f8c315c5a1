import gzip
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import oarlock
from oarlock.tasks.images import Images, idx

pytestmark = pytest.mark.unit

CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}
ARRAYS = arrays.arrays(st.sampled_from(list(CODES)), arrays.array_shapes(max_dims=4, max_side=3))
quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def encode(array, packed):
    header = struct.pack(f">HBB{array.ndim}I", 0, CODES[array.dtype.str[1:]], array.ndim, *array.shape)
    data = header + array.astype(array.dtype.newbyteorder(">")).tobytes()
    return gzip.compress(data, mtime=0) if packed else data


@quick
@given(ARRAYS, st.booleans())
def test_any_array_reads_back_as_written(array, packed):
    np.testing.assert_array_equal(idx.parse(encode(array, packed), "file"), array, strict=True)


@quick
@given(ARRAYS, st.booleans(), st.integers(0))
def test_a_file_cut_anywhere_is_refused_by_name(array, packed, cut):
    data = encode(array, packed)
    with pytest.raises(oarlock.BadInput, match="the-file"):
        idx.parse(data[: cut % len(data)], "the-file")


@quick
@given(ARRAYS, st.booleans(), st.integers(0), st.integers(0, 255))
def test_a_changed_byte_is_read_or_refused_and_never_crashes(array, packed, place, value):
    data = bytearray(encode(array, packed))
    data[place % len(data)] = value
    try:
        idx.parse(bytes(data), "the-file")
    except oarlock.BadInput as error:
        assert "the-file" in str(error)


@pytest.mark.parametrize(
    ("folder", "options"),
    [
        ("", {}),
        ("", {"packed": False}),
        ("", {"name": "{split}-{part}.idx{rank}-ubyte", "packed": False}),
        ("", {"name": "emnist-letters-{split}-{part}-idx{rank}-ubyte.gz", "held_out": "test"}),
        ("FashionMNIST/raw", {}),
        ("raw", {}),
    ],
)
def test_the_usual_names_and_layouts_give_the_same_tensors(tmp_path, write_idx, folder, options):
    images, labels = write_idx(tmp_path / folder, **options)
    task = Images(tmp_path)
    train = task.dataset("train")
    assert type(train) is torch.utils.data.TensorDataset
    assert torch.equal(train.tensors[0], torch.from_numpy(images)[:, None] / 255)
    assert train.tensors[1].tolist() == labels.tolist()
    assert len(task.dataset("val")) == 4
    assert task.model()(train.tensors[0]).shape == (6, 3)


def test_without_test_files_there_is_no_validation(tmp_path, write_idx):
    write_idx(tmp_path, held_out="unused")
    assert Images(tmp_path).dataset("val") is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-images-idx3-ubyte.gz", lambda data: data[:-20], "train-images.* is truncated"),
        ("train-images-idx3-ubyte.gz", lambda _: b"<html>", "train-images.* is not an IDX file"),
        ("train-images-idx3-ubyte.gz", lambda _: encode(np.zeros(6, "u1"), True), "not grey images"),
        ("train-labels-idx1-ubyte.gz", lambda _: encode(np.zeros(5, "u1"), True), "6 images but .* 5 labels"),
        ("train-labels-idx1-ubyte.gz", lambda _: encode(np.full(6, -1, "i1"), True), "labels from -1"),
        ("t10k-labels-idx1-ubyte.gz", lambda _: encode(np.full(4, 7, "u1"), True), "t10k-labels.* label 7"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, write_idx, name, content, message):
    write_idx(tmp_path)
    (tmp_path / name).write_bytes(content((tmp_path / name).read_bytes()))
    with pytest.raises(oarlock.BadInput, match=message):
        Images(tmp_path).dataset("val")


def test_a_missing_file_is_named(tmp_path, write_idx):
    write_idx(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(oarlock.BadInput, match="no t10k-labels file"):
        Images(tmp_path).dataset("train")


def test_two_data_sets_in_one_folder_are_refused(tmp_path, write_idx):
    write_idx(tmp_path / "MNIST/raw")
    write_idx(tmp_path / "FashionMNIST/raw")
    with pytest.raises(oarlock.BadInput, match=r"FashionMNIST/raw, .*MNIST/raw"):
        Images(tmp_path).model()
    write_idx(tmp_path / "MNIST/raw", name="other-{split}-{part}-idx{rank}-ubyte.gz")
    with pytest.raises(oarlock.BadInput, match=r"other-train-\*"):
        Images(tmp_path / "MNIST/raw").model()


def test_augmentation_of_idx_files_is_refused_not_ignored(tmp_path, write_idx):
    write_idx(tmp_path)
    with pytest.raises(oarlock.BadInput, match="augment=true"):
        Images(tmp_path, augment=True).dataset("train")

import io
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from harness import difference, on_ranks, run_engine, weights_of
from PIL import Image

import oarlock
from oarlock.tasks.images import Images, dali, decoding

pytestmark = pytest.mark.tools

RECIPE = {"batch_size": 4, "micro_batch_size": 2, "epochs": 2, "precision": "fp64"}


def picture(seed=0):
    """Smooth, so that two resamplers agree on it, and unlike any other crop of itself."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((60, 44), Image.Resampling.BICUBIC)


def encoded(image, format="JPEG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(picture(), exif=exif)


def broken_inside():
    """Its header and its end are whole, but its scan names a Huffman table that it lacks."""
    content = bytearray(encoded(picture()))
    content[content.index(b"\xff\xda") + 6] = 0x33
    return bytes(content)


@pytest.fixture
def root(tmp_path):
    for split, count in (("train", 11), ("val", 3)):
        for number in range(count):
            path = tmp_path / "photos" / split / "ab"[number % 2] / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encoded(picture(number), "JPEG" if number % 4 else "PNG"))
    return tmp_path / "photos"


def task(root, loader="dali", **arguments):
    return Images(root, model="logistic", size=16, loader=loader, **arguments)


def drawn(data, position, seed):
    torch.manual_seed(seed)
    return data[position][0]


@pytest.mark.parametrize("augment", [True, False])
@pytest.mark.parametrize(
    "content",
    [
        pytest.param(encoded(picture()), id="jpeg"),
        pytest.param(encoded(picture(), progressive=True), id="progressive"),
        pytest.param(encoded(picture()) + b"trailer", id="trailer"),
        pytest.param(encoded(picture().convert("L")), id="grey"),
        pytest.param(encoded(picture().convert("CMYK")), id="cmyk"),
        pytest.param(turned(), id="exif"),
        pytest.param(encoded(picture(), "PNG"), id="misnamed"),
        pytest.param(
            encoded(Image.merge("RGBA", (*picture().split(), picture(1).split()[0])), "PNG"), id="rgba"
        ),
        pytest.param(encoded(Image.new("I;16", (9, 12), 100 * 257), "PNG"), id="16-bit"),
        pytest.param(encoded(Image.new("RGB", (1, 1), "red")), id="one-pixel"),
    ],
)
def test_any_kind_of_file_gives_the_crop_that_pillow_gives(root, content, augment):
    (root / "train/a/0.jpg").write_bytes(content)
    ours, theirs = (task(root, loader, augment=augment).dataset("train") for loader in ("dali", "pillow"))
    for seed in range(4):
        image, expected = drawn(ours, 0, seed), drawn(theirs, 0, seed)
        assert (image.shape, image.dtype) == (expected.shape, expected.dtype)
        assert (image - expected).abs().mean() < (0.01 if augment else 0.08)


def test_pillow_does_not_decode_an_ordinary_jpeg(root, monkeypatch):
    monkeypatch.setattr(decoding, "load", lambda *_: pytest.fail("Pillow decoded it"))
    assert task(root).dataset("train")[1][0].shape == (3, 16, 16)


def test_a_sample_depends_on_its_seed_and_not_on_those_before_it(root):
    data = task(root).dataset("train")
    first, other = drawn(data, 1, seed=0), drawn(data, 1, seed=1)
    assert torch.equal(drawn(data, 1, seed=0), first) and not torch.equal(first, other)


def test_ranks_and_workers_do_not_change_the_weights(root):
    alone, reports = run_engine(task(root), **RECIPE)
    assert [report["samples"] for report in reports] == [4, 4, 3] * 2
    for weights, _ in on_ranks(2, partial(run_engine, task(root), workers=2, **RECIPE)):
        assert difference(weights, alone) < 1e-12


def test_a_resume_in_mid_epoch_gives_the_same_weights(root):
    with oarlock.Engine(task(root), **RECIPE) as engine:
        for batch in engine.batches():
            if engine.step(batch).step == 2:
                checkpoint = engine.save("saved")
        unbroken = weights_of(engine)
    resumed, reports = run_engine(task(root), resume=checkpoint, workers=1, **RECIPE)
    assert len(reports) == 4 and difference(resumed, unbroken) == 0


@pytest.mark.parametrize("content", [b"", b"<html>", encoded(picture())[:-40], broken_inside()], ids=len)
def test_a_bad_file_is_named_or_skipped(root, content):
    (root / "train/a/2.jpg").write_bytes(content)
    with pytest.raises(oarlock.BadSample, match=r"train/a/2\.jpg.*--skip-bad-samples"):
        run_engine(task(root), **RECIPE)
    _, reports = run_engine(task(root), skip_bad_samples=True, workers=1, **RECIPE)
    assert sum(report["samples"] for report in reports) == 2 * 10


def test_a_whole_job_validates_each_image_once(root):
    result = oarlock.train("images", data_dir=root, set={"loader": "dali", "size": 16}, nproc=2, **RECIPE)
    assert (result.steps, result.validation.samples) == (6, 3)


def test_without_val_there_is_no_validation(root):
    shutil.rmtree(root / "val")
    assert task(root).dataset("val") is None


def test_data_without_image_files_is_refused(tmp_path):
    with pytest.raises(oarlock.BadInput, match="not dataset=cifar10; leave it out"):
        Images(dataset="cifar10", loader="dali")
    for name in ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"):
        (tmp_path / name).touch()
    with pytest.raises(oarlock.BadInput, match="not IDX files; leave it out"):
        task(tmp_path).model()


def test_a_missing_extra_and_an_unknown_loader_name_the_fix(root, monkeypatch):
    monkeypatch.setattr(dali, "find_spec", lambda name: None)
    with pytest.raises(oarlock.BadInput, match=r"pip install '\.\[dali\]'"):
        task(root)
    with pytest.raises(oarlock.BadInput, match="choose pillow or dali"):
        task(root, "opencv")

import io
import shutil
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from harness import difference, on_ranks, run_engine, weights_of
from PIL import Image

import oarlock
from oarlock.data.batch import map_tensors
from oarlock.parallel import mesh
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


def as_on_gpus(experimental):
    policy = replace(mesh.CPU_POLICY, prepare_on_device=True, experimental=experimental)
    return mock.patch.object(mesh, "CPU_POLICY", policy)


def epoch(root, **settings):
    """The micro-batches that the task sees, and the dtypes of the images that are pinned and copied for them."""
    seen, sent = [], set()
    with oarlock.Engine(task(root), **{"batch_size": 4, "epochs": 1} | settings) as engine:
        for batch in engine.batches():
            seen.append(tuple(batch))
            map_tensors(lambda each: each.ndim > 1 and sent.add(each.dtype), batch.rounds[0].data)
            engine.step(batch)
    return seen, sent


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_values_are_those_of_dalis_own_normalisation():
    from nvidia.dali import fn, pipeline_def

    every = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, 2)
    mean, std = (
        (255 * torch.tensor(each)).tolist() for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    )

    @pipeline_def(batch_size=1, num_threads=1, device_id=None, prefetch_queue_depth=1)
    def normalise():
        return fn.crop_mirror_normalize(fn.external_source(name="image", layout="HWC"), mean=mean, std=std)

    expected = torch.from_numpy(normalise().run(image=[every])[0].as_array()[0])
    assert_equal(dali._normalised(torch.from_numpy(every).permute(2, 0, 1)), expected)


def test_by_default_workers_decode_and_send_bytes(root, monkeypatch):
    expected, _ = epoch(root)
    monkeypatch.setattr(dali, "_decoded_together", lambda *_: pytest.fail("it decoded on the device"))
    with as_on_gpus(experimental=False):
        seen, sent = epoch(root)
    assert_equal(seen, expected)
    assert sent == {torch.uint8}


@pytest.mark.parametrize("settings", [{"workers": 1}, {"batch_size": 1}], ids=str)
def test_decoding_whole_micro_batches_gives_the_same_images(root, monkeypatch, settings):
    (root / "train/b/1.jpg").write_bytes(encoded(picture().convert("L").resize((31, 50))))
    (root / "train/b/3.jpg").write_bytes(turned())
    expected, _ = epoch(root, **settings | {"workers": 0})
    monkeypatch.setattr(dali, "_decoded_alone", lambda *_: pytest.fail("a JPEG was decoded by itself"))
    with as_on_gpus(experimental=True):
        assert_equal(epoch(root, **settings)[0], expected)


def test_one_pipeline_decodes_every_micro_batch_and_no_pixels_are_sent(root, monkeypatch):
    for path in root.glob("train/*/*"):
        path.write_bytes(encoded(picture()))
    monkeypatch.setattr(dali, "_pipelines", {})
    with as_on_gpus(experimental=True), mock.patch.object(dali, "_pipeline", wraps=dali._pipeline) as build:
        _, sent = epoch(root)
    assert (build.call_count, sent) == (1, set())


def test_pillow_decodes_a_micro_batch_that_dali_fails_on_with_the_same_crops(root, monkeypatch):
    expected, _ = epoch(root, batch_size=11)
    prepared = dali._prepared

    def without_a_decoder(images, *arguments):
        if images[0].ndim == 1:
            raise RuntimeError("no decoder")
        return prepared(images, *arguments)

    monkeypatch.setattr(dali, "_prepared", without_a_decoder)
    with as_on_gpus(experimental=True), pytest.warns(UserWarning, match="the CPU decoded it: no decoder"):
        seen, _ = epoch(root, batch_size=11)
    assert (seen[0][0] - expected[0][0]).abs().mean() < 0.01


def test_damage_that_only_decoding_finds_is_named_and_the_rest_is_skipped(root):
    (root / "train/a/2.jpg").write_bytes(broken_inside())
    with as_on_gpus(experimental=True):
        with pytest.raises(oarlock.BadSample, match=r"train/a/2\.jpg.*only without OARLOCK_EXPERIMENTAL"):
            epoch(root, skip_bad_samples=True)
        (root / "train/a/2.jpg").write_bytes(encoded(picture())[:-40])
        with pytest.raises(oarlock.BadSample, match=r"train/a/2\.jpg.*--skip-bad-samples leaves such"):
            epoch(root)
        assert sum(len(labels) for _, labels in epoch(root, skip_bad_samples=True)[0]) == 10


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

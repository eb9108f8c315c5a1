"""The images task: bytes are normalised on the device, and DALI decodes there. DALI's tests skip without it."""

import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from gpu.reference import check
from PIL import Image

import oarlock
from oarlock.data.batch import Unfinished, to_device
from oarlock.parallel import mesh
from oarlock.tasks.images import Images, dali

# A decoder's failure would otherwise be hidden by the fall-back to the CPU.
pytestmark = pytest.mark.filterwarnings("error:DALI failed")


class Photos(Images):
    def __init__(self, data_dir, **arguments):
        super().__init__(data_dir, model="logistic", **arguments)

    def defaults(self):
        return {}


def use(monkeypatch, **choices):
    monkeypatch.setattr(mesh, "policy_for", lambda device: replace(mesh.GPU_POLICY, **choices))


@pytest.fixture
def folders(tmp_path):
    for number in range(16):
        coarse = np.random.default_rng(number).integers(0, 256, (3, 4, 3), dtype=np.uint8)
        image = Image.fromarray(coarse).resize((120 + number, 90), Image.Resampling.BICUBIC)
        (folder := tmp_path / "photos/train" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        image.convert("L" if number == 1 else "RGB").save(
            folder / f"{number}.{'jpg' if number % 7 else 'png'}"
        )
    return tmp_path / "photos"


@pytest.fixture
def idx(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 12, 12), dtype=np.uint8)
    for part, array in (("images", pixels), ("labels", np.arange(16, dtype=np.uint8) % 3)):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (tmp_path / f"train-{part}-ubyte").write_bytes(header + array.tobytes())
    return tmp_path


def loaded(task, device, workers=0):
    """An epoch's micro-batches as they leave the loader, and the device that they are for."""
    with oarlock.Engine(task, device=device, batch_size=4, epochs=1, workers=workers) as engine:
        return [batch.rounds[0].data for batch in engine._trainer.loaders.train().epoch(0)], engine.device


def differences(task, device, monkeypatch, **choices):
    """Each value's distance from what the CPU prepares."""
    use(monkeypatch, prepare_on_device=False)
    expected, _ = loaded(task, "cpu")
    use(monkeypatch, **choices)
    compact, device = loaded(task, device, workers=2)
    assert all(isinstance(each, Unfinished) for each in compact)
    # All are finished before any is read, which would show a buffer that is reused too early.
    finished = [to_device(each, device, torch.float32) for each in compact]
    assert {each.device for pair in finished for each in pair} == {device}
    images, labels = (torch.cat(each).cpu() for each in zip(*finished, strict=True))
    assert torch.equal(labels, torch.cat([each[1] for each in expected]))
    return (images - torch.cat([each[0] for each in expected])).abs()


@pytest.mark.parametrize(
    ("data", "size", "tolerance"), [("folders", 16, 0), ("idx", None, 0), ("idx", 20, 1e-5)]
)
def test_the_device_gives_the_floats_that_the_cpu_gives(device, monkeypatch, request, data, size, tolerance):
    assert (
        differences(Photos(request.getfixturevalue(data), size=size), device, monkeypatch).max() <= tolerance
    )


def test_training_on_bytes_gives_a_plain_loops_result(device, monkeypatch, folders):
    use(monkeypatch)
    check(Photos(folders, size=8, augment=False), device, workers=0)


@pytest.mark.gpu
def test_bytes_are_pinned_and_finished_without_waiting_for_the_device(folders):
    (first, second, *_), device = loaded(Photos(folders, size=16), "cuda", workers=1)
    assert second.data[0].dtype == torch.uint8 and second.data[0].is_pinned()
    to_device(first, device, torch.float32)
    torch.cuda.set_sync_debug_mode("error")
    try:
        to_device(second, device, torch.float32)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_dali_decodes_on_the_device_what_it_decodes_on_the_cpu(device, monkeypatch, folders):
    pytest.importorskip("nvidia.dali")
    errors = differences(Photos(folders, size=32, loader="dali"), device, monkeypatch, experimental=True)
    assert errors.mean((1, 2, 3)).max() < 0.03  # under two of 255 levels
    assert device in {key[-1].type for key in dali._pipelines if key[-1]}


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_dalis_images_are_right_while_torchs_stream_lags_behind(monkeypatch, folders, own_stream):
    pytest.importorskip("nvidia.dali")
    use(monkeypatch, experimental=True)
    compact, device = loaded(Photos(folders, size=32, loader="dali"), "cuda")
    expected = [to_device(each, device, torch.float32)[0].cpu() for each in compact]
    with torch.cuda.stream(torch.cuda.Stream(device) if own_stream else None):
        torch.cuda._sleep(10**9)
        finished = [to_device(each, device, torch.float32)[0] for each in compact]
        for images, wanted in zip(finished, expected, strict=True):
            assert (images.cpu() - wanted).abs().mean((1, 2, 3)).max() < 0.03

"""Decode and augment class folders with NVIDIA DALI.

By default DALI runs on the CPU, in the loader workers. It gets one image at a time, since a bad file would fail its
entire batch and could not be skipped. With the experimental twin, workers only read the JPEGs, and the training
process decodes each micro-batch on its device. Crops are always drawn from torch's generator: DALI's own would
depend on what a worker has loaded before.
"""

import os
import warnings
from collections.abc import Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

import oarlock
from oarlock import extras
from oarlock.tasks.images import decoding, samples
from oarlock.tasks.images.folders import Index

_THREADS = 4
# By process. A forked worker lacks the threads of its parent's pipelines, so it must not use or free them.
_pipelines: dict[tuple[int, int, bool, torch.device | None], Any] = {}


def check_installed() -> None:
    if find_spec("nvidia") is None or find_spec("nvidia.dali") is None:
        raise extras.not_installed("DALI", "dali", "loader=dali")


class _Crop(NamedTuple):
    top: int
    left: int
    height: int
    width: int
    mirror: bool


class _Jpeg(NamedTuple):
    """A file that has been read, but not yet decoded."""

    path: Path
    content: NDArray[np.uint8]
    crop: _Crop


class _Jpegs:
    """A micro-batch's files. It is no dataclass, so that pinning and `to_device` leave it on the host for DALI."""

    def __init__(self, jpegs: Sequence[_Jpeg]) -> None:
        self._paths, self._crops = [each.path for each in jpegs], [each.crop for each in jpegs]
        self._lengths = [len(each.content) for each in jpegs]
        # One tensor leaves a worker through shared memory, where arrays would be pickled through a pipe.
        self._content = torch.from_numpy(np.concatenate([each.content for each in jpegs]))

    def unpacked(self) -> list[_Jpeg]:
        contents = (each.numpy() for each in self._content.split(self._lengths))
        return list(map(_Jpeg, self._paths, contents, self._crops))


class DaliImages(Dataset[tuple[Tensor, int]]):
    """Image files, with the same preprocessing as `FolderImages`."""

    def __init__(self, index: Index, size: int, augment: bool) -> None:
        self.index, self._size, self._augment = index, size, augment

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        pixels, label = self._as_bytes(position)
        return _normalised(pixels), label

    def describe(self, position: int) -> str:
        return str(self.index[position][0])

    def _compact_twin(self, experimental: bool) -> samples.Twin:
        if experimental:
            undecoded = samples.CompactSamples(self._undecoded, len(self))
            return undecoded, _collate_undecoded, partial(_finish_undecoded, self._size)
        return samples.CompactSamples(self._as_bytes, len(self)), None, _finish_bytes

    def _as_bytes(self, position: int) -> tuple[Tensor, int]:
        path, label = self.index[position]
        jpeg = self._read(path)
        pixels = _decoded_alone(jpeg, self._size) if jpeg else None
        return self._decoded_by_pillow(path) if pixels is None else pixels, label

    def _undecoded(self, position: int) -> tuple[_Jpeg | Tensor, int]:
        path, label = self.index[position]
        return self._read(path) or self._decoded_by_pillow(path), label

    def _read(self, path: Path) -> _Jpeg | None:
        if (jpeg := decoding.plain_jpeg(path)) is None:
            return None
        content, height, width = jpeg
        return _Jpeg(path, np.frombuffer(content, np.uint8), self._crop(height, width))

    def _decoded_by_pillow(self, path: Path) -> Tensor:
        image = decoding.load(path, samples.enough_detail(self._size))
        return _prepared([np.asarray(image)], [self._crop(image.height, image.width)], self._size)[0]

    def _crop(self, height: int, width: int) -> _Crop:
        from torchvision.transforms import RandomResizedCrop

        if self._augment:
            placeholder = torch.empty(height, width, device="meta")
            top, left, height, width = RandomResizedCrop.get_params(placeholder, (0.08, 1), (3 / 4, 4 / 3))
            return _Crop(top, left, height, width, bool(torch.rand(1) < 0.5))
        side = max(1, round(min(height, width) * self._size / samples.side_before_crop(self._size)))
        return _Crop(round((height - side) / 2), round((width - side) / 2), side, side, False)


def _decoded_alone(jpeg: _Jpeg, size: int) -> Tensor | None:
    try:
        return _prepared([jpeg.content], [jpeg.crop], size)[0]
    except RuntimeError:  # Pillow may read the file after all, or else says what is wrong with it
        return None


def _finish_bytes(batch: list[Tensor]) -> list[Tensor]:
    pixels, labels = batch
    return [_normalised(pixels), labels]


def _collate_undecoded(read: list[tuple[_Jpeg | Tensor, int]]) -> list[Any]:
    """Return the JPEGs, the images that Pillow has decoded, each sample's place in those two, and the labels."""
    images, labels = zip(*read, strict=True)
    jpegs = [each for each in images if isinstance(each, _Jpeg)]
    decoded = [each for each in images if isinstance(each, Tensor)]
    places = torch.tensor([isinstance(each, Tensor) for each in images]).argsort(stable=True).argsort()
    return [
        _Jpegs(jpegs) if jpegs else None,
        torch.stack(decoded) if decoded else None,
        places,
        torch.tensor(labels),
    ]


def _finish_undecoded(size: int, batch: list[Any]) -> list[Tensor]:
    jpegs, pixels, places, labels = batch
    if jpegs is not None:
        fresh = _decoded_together(jpegs.unpacked(), size, labels.device)
        pixels = fresh if pixels is None else torch.cat([fresh, pixels]).index_select(0, places)
    return [_normalised(pixels), labels]


def _decoded_together(jpegs: list[_Jpeg], size: int, device: torch.device) -> Tensor:
    try:
        return _prepared([each.content for each in jpegs], [each.crop for each in jpegs], size, device)
    except RuntimeError as error:
        pixels = torch.stack([_rescued(each, size) for each in jpegs])
        # A decoder that fails every time would otherwise only show as a slow run.
        warnings.warn(
            f"DALI failed on a micro-batch on {device}, so the CPU decoded it: {error}", stacklevel=1
        )
        return pixels.to(device)


def _rescued(jpeg: _Jpeg, size: int) -> Tensor:
    if (pixels := _decoded_alone(jpeg, size)) is not None:
        return pixels
    try:
        image = decoding.load(jpeg.path)  # at full size, for which the crop was drawn
    except oarlock.BadSample as error:
        raise oarlock.BadSample(
            f"{error} (--skip-bad-samples leaves out such a file only without OARLOCK_EXPERIMENTAL=1)"
        ) from None
    return _prepared([np.asarray(image)], [jpeg.crop], size)[0]


def _normalised(pixels: Tensor) -> Tensor:
    mean, inverse_deviation = _constants(pixels.device)
    return pixels.to(torch.float32).sub_(mean).mul_(inverse_deviation)


@cache
def _constants(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return DALI's normalisation constants on a device. The copy blocks, so any stream may read them."""
    return (255 * samples.MEAN).to(device), (1 / (255 * samples.DEVIATION)).to(device)


def _prepared(
    images: Sequence[NDArray[np.uint8]], crops: Sequence[_Crop], size: int, device: torch.device | None = None
) -> Tensor:
    """Crop, resize and flip JPEGs or arrays of pixels, to uint8 of (images, 3, size, size).

    With a `device`, the work is done there, by several threads. Without, it is done in this thread.
    """
    from nvidia.dali.plugin.pytorch import feed_ndarray

    encoded = images[0].ndim == 1
    key = (os.getpid(), size, encoded, device)
    # An error ruins a pipeline, so it is put back only after a good run.
    pipeline = _pipelines.pop(key, None)
    if pipeline is None or pipeline.max_batch_size < len(images):
        pipeline = _pipeline(len(images), size, encoded, device)
    # DALI's output is bound to torch's stream, so the copy follows the decoding, and DALI reuses its buffer only
    # after the copy. The host waits for neither. The result is torch's own memory, which record_stream() needs.
    stream = torch.cuda.current_stream(device) if device and device.type == "cuda" else None
    (output,) = pipeline.run(
        stream,
        image=list(images),
        corner=[np.array([crop.top, crop.left], np.int32) for crop in crops],
        extent=[np.array([crop.height, crop.width], np.int32) for crop in crops],
        mirror=[np.array(crop.mirror, np.int32) for crop in crops],
    )
    pixels = torch.empty(len(images), 3, size, size, dtype=torch.uint8, device=device or "cpu")
    feed_ndarray(output.as_tensor(), pixels, stream)
    _pipelines[key] = pipeline
    return pixels


def _pipeline(batch_size: int, size: int, encoded: bool, device: torch.device | None) -> Any:
    from nvidia.dali import Pipeline, fn, types

    gpu = device.index if device and device.type == "cuda" else None
    # Only DALI's default executor, which needs both flags, can bind its output to a stream.
    threaded = device is not None
    pipeline = Pipeline(
        batch_size=batch_size,
        num_threads=_THREADS if threaded else 1,
        device_id=gpu,
        prefetch_queue_depth=1,
        exec_pipelined=threaded,
        exec_async=threaded,
    )
    with pipeline:
        image = fn.external_source(name="image", layout=None if encoded else "HWC")
        corner, extent, mirror = (fn.external_source(name=name) for name in ("corner", "extent", "mirror"))
        box = {"start": corner, "shape": extent, "axis_names": "HW"}
        if encoded:
            image = fn.decoders.image_slice(
                image,
                device="cpu" if gpu is None else "mixed",
                output_type=types.RGB,
                adjust_orientation=False,
                jpeg_fancy_upsampling=True,  # as the CPU's decoder does
                affine=False,  # or every rank would pin its threads to the same cores
                **box,
            )
        else:
            image = fn.slice(image, **box)
        # These run where their input lies.
        image = fn.resize(image, size=[size, size], interp_type=types.INTERP_LINEAR, antialias=True)
        pipeline.set_outputs(
            fn.crop_mirror_normalize(image, mirror=mirror, dtype=types.UINT8, output_layout="CHW")
        )
    try:
        pipeline.build()
    except RuntimeError as error:
        if gpu is None:
            raise
        raise oarlock.BadInput(
            f"DALI cannot start on {device}: {error}; without OARLOCK_EXPERIMENTAL=1 it decodes on the CPU"
        ) from error
    return pipeline

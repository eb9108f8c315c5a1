"""Decode and augment class folders with NVIDIA DALI, on the CPU.

DALI gets one image at a time, since a bad file would fail its entire batch and could not be skipped. Crops are
drawn from torch's generator: DALI's own would depend on what a worker has loaded before.
"""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

import oarlock
from oarlock.tasks.images import decoding, samples
from oarlock.tasks.images.folders import Index

# By process. A forked worker lacks the threads of its parent's pipelines, so it must not use or free them.
_pipelines: dict[tuple[int, int, bool], Any] = {}


def check_installed() -> None:
    if find_spec("nvidia") is None or find_spec("nvidia.dali") is None:
        raise oarlock.BadInput(
            "loader=dali needs DALI, which is not installed; run pip install '.[dali]' in Oarlock's folder"
        )


class DaliImages(Dataset[tuple[Tensor, int]]):
    """Image files, with the same preprocessing as `FolderImages`."""

    def __init__(self, index: Index, size: int, augment: bool) -> None:
        self.index, self._size, self._augment = index, size, augment

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        path, label = self.index[position]
        image = self._decoded_by_dali(path)
        return self._decoded_by_pillow(path) if image is None else image, label

    def _decoded_by_dali(self, path: Path) -> Tensor | None:
        if (jpeg := decoding.plain_jpeg(path)) is None:
            return None
        content, height, width = jpeg
        try:
            return self._prepared(np.frombuffer(content, np.uint8), height, width)
        except RuntimeError:  # Pillow may read the file after all, or else says what is wrong with it
            return None

    def _decoded_by_pillow(self, path: Path) -> Tensor:
        image = decoding.load(path, samples.enough_detail(self._size))
        return self._prepared(np.asarray(image), image.height, image.width)

    def _prepared(self, image: NDArray[np.uint8], height: int, width: int) -> Tensor:
        top, left, *extent = self._box(height, width)
        mirror = self._augment and bool(torch.rand(1) < 0.5)
        key = (os.getpid(), self._size, image.ndim == 1)
        # An error ruins a pipeline, so it is put back only after a good run.
        pipeline = _pipelines.pop(key, None) or _pipeline(self._size, encoded=image.ndim == 1)
        (prepared,) = pipeline.run(
            image=[image],
            corner=[np.array([top, left], np.int32)],
            extent=[np.array(extent, np.int32)],
            mirror=[np.array(mirror, np.int32)],
        )
        _pipelines[key] = pipeline
        return torch.from_numpy(np.array(prepared[0]))

    def _box(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Choose the crop, as top, left, height and width."""
        from torchvision.transforms import RandomResizedCrop

        if self._augment:
            placeholder = torch.empty(height, width, device="meta")
            top, left, height, width = RandomResizedCrop.get_params(placeholder, (0.08, 1), (3 / 4, 4 / 3))
            return top, left, height, width
        side = max(1, round(min(height, width) * self._size / samples.side_before_crop(self._size)))
        return round((height - side) / 2), round((width - side) / 2), side, side


def _pipeline(size: int, encoded: bool) -> Any:
    from nvidia.dali import Pipeline, fn, types

    pipeline = Pipeline(
        batch_size=1,
        num_threads=1,
        device_id=None,
        prefetch_queue_depth=1,
        exec_pipelined=False,
        exec_async=False,
    )
    with pipeline:
        image = fn.external_source(name="image", layout=None if encoded else "HWC")
        corner, extent, mirror = (fn.external_source(name=name) for name in ("corner", "extent", "mirror"))
        box = {"start": corner, "shape": extent, "axis_names": "HW"}
        if encoded:
            image = fn.decoders.image_slice(image, output_type=types.RGB, adjust_orientation=False, **box)
        else:
            image = fn.slice(image, **box)
        image = fn.resize(image, size=[size, size], interp_type=types.INTERP_LINEAR, antialias=True)
        mean, deviation = ((255 * each).flatten().tolist() for each in (samples.MEAN, samples.DEVIATION))
        pipeline.set_outputs(
            fn.crop_mirror_normalize(image, mirror=mirror, mean=mean, std=deviation, output_layout="CHW")
        )
    return pipeline

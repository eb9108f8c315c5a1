"""Describe a silo's images for a federation: its classes as its folders spell them, and its stored pixels.

The result is plain JSON in the form of `federation.statistics.messages`, which a task may not import.
"""

import random
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.tasks.file_tree import find_split
from oarlock.tasks.images import decoding, folders, idx, sources

Json = dict[str, Any]
Found = tuple[list[str], folders.Index | sources.Arrays]
_MOST_IMAGES, _SIDE = 300, 128


def statistics(
    dataset: str | None, root: Path | None, classes: list[str] | None, seed: int, splits: Sequence[str]
) -> Json:
    read = {split: _read(dataset, root, classes, split) for split in splits}
    if (first := read[splits[0]]) is None:
        raise oarlock.BadInput(f"{root} has no {splits[0]}/CLASS/ folders or IDX files; check --data-dir")
    total = len(first[1].labels)
    chosen = random.Random(seed).sample(range(total), min(total, _MOST_IMAGES))
    return {split: _split(found) for split, found in read.items()} | {
        "rows": len(chosen),
        "is_sample": len(chosen) < total,
        "columns": _channels(first[1], chosen),
    }


def _read(dataset: str | None, root: Path | None, classes: list[str] | None, split: str) -> Found | None:
    if dataset:
        source = sources.by_name(dataset, root, classes)
        found = source.read(split)
        return None if found is None else (source.names, found)
    if root is None:
        raise oarlock.BadInput("images has no data to measure; give --data-dir")
    if not root.is_dir():
        raise oarlock.BadInput(
            f"the data folder {root} {'is a file' if root.exists() else 'does not exist'}; check --data-dir"
        )
    if not find_split(root, "train") and (pairs := idx.find(root, needs_train=False)):
        if split not in pairs:
            return None
        images, labels = pairs[split].read()
        numbered = map(str, range(len(classes or ()), int(labels.max()) + 1))
        return [*(classes or ()), *numbered], sources.Arrays(images, labels)
    if (folder := find_split(root, split)) is None:
        return None
    names = folders.names_in(folder)
    return names, folders.scan(folder, names, every_class=False)


def _split(found: Found | None) -> Json:
    if found is None:
        return {"samples": 0}
    names, images = found
    counts = np.bincount(images.labels, minlength=len(names)).tolist()
    return {"samples": sum(counts), "classes": dict(zip(names, counts, strict=True)), "unlabelled": 0}


def _pixels(images: folders.Index | sources.Arrays, position: int) -> NDArray[np.float64]:
    """Return a sample of one image's pixels as [pixels, channels], from 0 to 255."""
    if isinstance(images, sources.Arrays):
        stored = images.images[position]
    else:
        stored = np.asarray(decoding.load(images[position][0], _SIDE))
    # Every so many pixels, since resizing would narrow their spread.
    step = max(1, min(stored.shape[:2]) // _SIDE)
    return (
        np.atleast_3d(stored[::step, ::step]).reshape(-1, np.atleast_3d(stored).shape[2]).astype(np.float64)
    )


def _channels(images: folders.Index | sources.Arrays, chosen: list[int]) -> list[Json]:
    """Describe each colour channel. Images weigh the same, and an unreadable one counts as missing."""
    moments = []
    for position in chosen:
        with suppress(oarlock.BadSample):
            pixels = _pixels(images, position)
            moments.append((pixels.mean(0), pixels.var(0)))
    counts = {"count": len(moments), "missing": len(chosen) - len(moments)}
    if not moments:
        return [{"name": name, "kind": "empty", **counts} for name in ("red", "green", "blue")]
    means, variances = np.array(moments).transpose(1, 2, 0)
    return [
        {
            "name": name,
            "kind": "number",
            "mean": mean.mean(),
            "spread": np.sqrt(variance.mean() + mean.var()),
            **counts,
        }
        for name, mean, variance in zip(
            ("red", "green", "blue") if len(means) == 3 else ("grey",), means, variances, strict=True
        )
    ]

"""Recognise which format a data folder is in, and put each format behind the `Source` interface."""

from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from torch.utils.data import Dataset

import oarlock
from oarlock.tasks.file_tree import entries, find_split, is_folder
from oarlock.tasks.images import downloads, folders, idx, samples
from oarlock.tasks.images.samples import Shape

NAMES = ("mnist", "fashion-mnist", "cifar10")


class Source(Protocol):
    """An image data set with its splits."""

    @property
    def classes(self) -> int: ...

    @property
    def stored_shape(self) -> Shape | None:
        """Channels, height and width, or None where each image has its own."""

    def dataset(self, split: str, shape: Shape, augment: bool) -> Dataset[Any] | None: ...


class ClassFolders:
    """train/CLASS/ folders of images and, optionally, val/CLASS/."""

    stored_shape = None

    def __init__(self, train: Path, val: Path | None) -> None:
        self._folders = {"train": train, "val": val}
        self.names = folders.class_names(train)
        self._indexes: dict[str, folders.Index] = {}
        self.classes = len(self.names)

    def dataset(self, split: str, shape: Shape, augment: bool) -> Dataset[Any] | None:
        index = self.index(split)
        return None if index is None else samples.FolderImages(index, shape[1], augment)

    def index(self, split: str) -> folders.Index | None:
        if (folder := self._folders[split]) is None:
            return None
        if split not in self._indexes:
            self._indexes[split] = folders.scan(folder, self.names, every_class=split == "train")
        return self._indexes[split]


class IdxFiles:
    """The user's own IDX files."""

    def __init__(self, pairs: dict[str, idx.Pair]) -> None:
        self._pairs = pairs

    @cached_property
    def _train(self) -> tuple[Any, Any]:
        return self._pairs["train"].read()

    @property
    def classes(self) -> int:
        return int(self._train[1].max()) + 1

    @property
    def stored_shape(self) -> Shape:
        _, height, width = self._train[0].shape
        return 1, height, width

    def dataset(self, split: str, shape: Shape, augment: bool) -> Dataset[Any] | None:
        if (pair := self._pairs.get(split)) is None:
            return None
        images, labels = self._train if split == "train" else pair.read()
        if labels.max() >= self.classes:
            raise oarlock.BadInput(
                f"{pair.labels} has the label {labels.max()}, but the training labels end at "
                f"{self.classes - 1}; use files from one data set"
            )
        return samples.from_arrays(images, labels, shape, augment=False)


class NamedIdx:
    """MNIST or Fashion-MNIST, downloaded on first use."""

    classes = 10
    stored_shape = (1, 28, 28)

    def __init__(self, name: str, root: Path) -> None:
        self._name = name
        self._root = root

    @cached_property
    def _files(self) -> IdxFiles:
        files = IdxFiles(downloads.idx_files(self._name, self._root))
        if files.classes > self.classes:
            raise oarlock.BadInput(
                f"the IDX files in {self._root} have {files.classes} classes, so they are not {self._name}; "
                "leave out dataset= to train on them"
            )
        return files

    def dataset(self, split: str, shape: Shape, augment: bool) -> Dataset[Any] | None:
        return self._files.dataset(split, shape, augment)


class Cifar10:
    classes = 10
    stored_shape = (3, 32, 32)

    def __init__(self, root: Path) -> None:
        self._root = root

    def dataset(self, split: str, shape: Shape, augment: bool) -> Dataset[Any]:
        return samples.from_arrays(*downloads.cifar10(self._root, split), shape, augment)


def by_name(name: str, root: Path | None) -> Source:
    """Return the source for one of `NAMES`, kept in `root` or else in the user's cache."""
    root = root or downloads.cache_folder()
    return Cifar10(root) if name == "cifar10" else NamedIdx(name, root)


def in_folder(root: Path) -> Source:
    """Return the source that suits the folder's content, or explain what the folder should hold."""
    if not root.is_dir():
        fault = "is a file, not a folder" if root.exists() else "does not exist"
        raise oarlock.BadInput(f"the data folder {root} {fault}; check --data-dir")
    if train := find_split(root, "train"):
        return ClassFolders(train, find_split(root, "val"))
    if pairs := idx.find(root):
        return IdxFiles(pairs)
    found = entries(root)
    if any(entry.name.startswith(("cifar-10-batches-py", "cifar-10-python")) for entry in found):
        raise oarlock.BadInput(f"{root} holds CIFAR-10; add --set dataset=cifar10")
    advice = "it needs train/CLASS/ folders of images (and val/CLASS/ to validate), or IDX files"
    if not found:
        raise oarlock.BadInput(f"the data folder {root} is empty; {advice}")
    names = [entry.name + "/" * is_folder(entry) for entry in found[:4]] + ["..."] * (len(found) > 4)
    raise oarlock.BadInput(f"the data folder {root} holds {', '.join(names)}; {advice}")

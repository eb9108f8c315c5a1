"""Recognise which format a data folder is in, and put each format behind the `Source` interface."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.tasks.file_tree import cache_folder, entries, find_split, is_folder
from oarlock.tasks.images import downloads, folders, idx
from oarlock.tasks.images.samples import Shape

NAMES = ("mnist", "fashion-mnist", "cifar10")


class Arrays(NamedTuple):
    images: NDArray[np.uint8]
    labels: NDArray[np.int64]
    file: Path | None = None


class Source(Protocol):
    """An image dataset with its splits."""

    @property
    def names(self) -> list[str]:
        """The class names, in the order of their labels."""

    @property
    def stored_shape(self) -> Shape | None:
        """Channels, height and width, or None where each image has its own."""

    def read(self, split: str) -> folders.Index | Arrays | None: ...


class ClassFolders:
    """train/CLASS/ folders of images and, optionally, val/CLASS/ and test/CLASS/."""

    stored_shape = None

    def __init__(self, root: Path, classes: Sequence[str] | None, named_by: str | None) -> None:
        """Without `classes`, they are the folders in train/."""
        self._root, self._named_by = root, named_by
        self._indexes: dict[str, folders.Index] = {}
        self.names = list(classes or folders.class_names(self.folder("train") or root / "train"))

    def folder(self, split: str) -> Path | None:
        return find_split(self._root, split) if self._root.is_dir() else None

    def read(self, split: str) -> folders.Index | None:
        if (folder := self.folder(split)) is None:
            return None
        if split not in self._indexes:
            every_class = split == "train" and not self._named_by
            self._indexes[split] = folders.scan(
                folder, self.names, every_class=every_class, named_by=self._named_by
            )
        return self._indexes[split]


class IdxFiles:
    """The user's own IDX files."""

    def __init__(self, pairs: dict[str, idx.Pair], classes: Sequence[str] | None = None) -> None:
        self._pairs, self._classes = pairs, classes

    @cached_property
    def _train(self) -> tuple[Any, Any]:
        return self._pairs["train"].read()

    @property
    def names(self) -> list[str]:
        return list(self._classes or map(str, range(int(self._train[1].max()) + 1)))

    @property
    def stored_shape(self) -> Shape:
        _, height, width = self._train[0].shape
        return 1, height, width

    def read(self, split: str) -> Arrays | None:
        if (pair := self._pairs.get(split)) is None:
            return None
        images, labels = self._train if split == "train" else pair.read()
        if labels.max() >= len(self.names):
            fault = "the classes end" if self._classes else "the training labels end"
            advice = "name every class in classes=" if self._classes else "use files from one dataset"
            raise oarlock.BadInput(
                f"{pair.labels} has the label {labels.max()}, but {fault} at {len(self.names) - 1}; {advice}"
            )
        return Arrays(images, labels, pair.images)


class NamedIdx:
    """MNIST or Fashion-MNIST, downloaded on first use."""

    stored_shape = (1, 28, 28)

    def __init__(self, name: str, root: Path, classes: Sequence[str]) -> None:
        self._name, self._root, self.names = name, root, list(classes)

    @cached_property
    def _files(self) -> IdxFiles:
        files = IdxFiles(downloads.idx_files(self._name, self._root))
        if len(files.names) > len(self.names):
            raise oarlock.BadInput(
                f"the IDX files in {self._root} have {len(files.names)} classes, so they are not {self._name}; "
                "leave out dataset= to train on them"
            )
        return files

    def read(self, split: str) -> Arrays | None:
        return self._files.read(split)


class Cifar10:
    stored_shape = (3, 32, 32)

    def __init__(self, root: Path, classes: Sequence[str]) -> None:
        self._root, self.names = root, list(classes)

    def read(self, split: str) -> Arrays:
        return Arrays(*downloads.cifar10(self._root, split))


_CLASSES = {
    "mnist": "0,1,2,3,4,5,6,7,8,9",
    "fashion-mnist": "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot",
    "cifar10": "airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck",
}


def by_name(name: str, root: Path | None, classes: Sequence[str] | None) -> Source:
    """Return the source for one of `NAMES`, kept in `root` or else in the user's cache."""
    root, classes = root or cache_folder("datasets"), classes or _CLASSES[name].split(",")
    if len(classes) != 10:
        raise oarlock.BadInput(
            f"{name} has 10 classes, not {len(classes)}; name them all in classes=, or none"
        )
    return Cifar10(root, classes) if name == "cifar10" else NamedIdx(name, root, classes)


def in_folder(root: Path, classes: Sequence[str] | None) -> Source:
    """Return the source that suits the folder's content, or explain what the folder should hold."""
    if not root.is_dir():
        fault = "is a file, not a folder" if root.exists() else "does not exist"
        raise oarlock.BadInput(f"the data folder {root} {fault}; check --data-dir")
    if find_split(root, "train"):
        return ClassFolders(root, classes, "classes=" if classes else None)
    if pairs := idx.find(root):
        return IdxFiles(pairs, classes)
    if classes and find_split(root, "val"):
        return ClassFolders(root, classes, "classes=")  # a coordinator's, which only scores
    if _holds_cifar10(root):
        raise oarlock.BadInput(f"{root} holds CIFAR-10; add --set dataset=cifar10")
    found = entries(root)
    advice = "it needs train/CLASS/ folders of images (and val/CLASS/ to validate), or IDX files"
    if not found:
        raise oarlock.BadInput(f"the data folder {root} is empty; {advice}")
    names = [entry.name + "/" * is_folder(entry) for entry in found[:4]] + ["..."] * (len(found) > 4)
    raise oarlock.BadInput(f"the data folder {root} holds {', '.join(names)}; {advice}")


def for_trained_model(name: str | None, root: Path | None, classes: Sequence[str]) -> Source:
    """Return the source for a trained model. It needs no training data, and `root` may be loose images."""
    if name and not (root and _is_only_pictures(root)):
        return by_name(name, root, classes)
    assert root is not None
    if not root.exists():
        raise oarlock.BadInput(f"the data folder {root} does not exist; check --data-dir")
    if root.is_dir() and not find_split(root, "train") and (pairs := idx.find(root, needs_train=False)):
        return IdxFiles(pairs, classes)
    return ClassFolders(root, classes, "the model")


def _is_only_pictures(root: Path) -> bool:
    if not root.is_dir():
        return root.exists()
    has_data_set = _holds_cifar10(root) or idx.find_in(root, False) or any(root.glob("*MNIST/raw"))
    return not has_data_set and folders.has_images(root)


def _holds_cifar10(root: Path) -> bool:
    return any(entry.name.startswith(("cifar-10-batches-py", "cifar-10-python")) for entry in entries(root))

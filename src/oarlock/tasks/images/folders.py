"""Index a split that is stored as one folder of images for each class."""

import os
from array import array
from collections.abc import Sequence
from pathlib import Path

import oarlock
from oarlock.tasks.file_tree import composed, entries, is_folder, walk
from oarlock.tasks.images.classes import nearest, unknown_folder
from oarlock.tasks.images.decoding import kind


class Index:
    """A sequence of (path, label), stored in three flat buffers.

    A list of strings is several times larger, and every loader worker ends up with its own copy, because
    reading an item writes to its reference count.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._skip = len(os.fsencode(root / "_")) - 1 if root.parts else 0
        self._names = bytearray()
        self._ends = array("q", [0])
        self.labels = array("i")

    def add(self, path: str, label: int) -> None:
        self._names += os.fsencode(path.removeprefix("./"))[self._skip :]
        self._ends.append(len(self._names))
        self.labels.append(label)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, position: int) -> tuple[Path, int]:
        return self._root / self.name(position), self.labels[position]

    def name(self, position: int) -> str:
        """The image's path from the indexed folder."""
        position = range(len(self))[position]
        return os.fsdecode(bytes(self._names[self._ends[position] : self._ends[position + 1]]))


def names_in(split: Path) -> list[str]:
    return sorted({composed(entry.name) for entry in _class_folders(split)})


def check_known(split: Path, stored: Sequence[str]) -> None:
    """Refuse a class folder that a stored model does not have."""
    found = {composed(entry.name): Path(entry.path) for entry in entries(split) if is_folder(entry)}
    if unknown := sorted(found.keys() - set(stored)):
        raise unknown_folder(found[unknown[0]], stored, list(found))


def class_names(train: Path) -> list[str]:
    """Return the class names, in the order of their labels."""
    names = names_in(train)
    if len(names) < 2:
        found = f"only the class folder {names[0]}" if names else "no class folders"
        raise oarlock.BadInput(
            f"{train} has {found}; put each class's images in a folder of its own, such as {train / 'cat'}"
        )
    return names


def scan(folder: Path, classes: Sequence[str], *, every_class: bool, named_by: str | None = None) -> Index:
    """Index one split's images, labelled by their folder's position in `classes`.

    With `every_class`, a class without images is an error. `named_by` says where the classes came from, unless from
    the training folder.
    """
    labels = {name: label for label, name in enumerate(classes)}
    index = Index(folder)
    unreadable = []
    for entry in _class_folders(folder):
        name = composed(entry.name)
        for path in walk(entry.path):
            found = kind(path)
            if found == "unreadable":
                unreadable.append(path)
            elif found == "image":
                if name not in labels:
                    raise _unknown_class(entry.path, name, classes, named_by)
                index.add(path, labels[name])
    _refuse_unreadable(unreadable)
    if every_class and (empty := set(labels.values()) - set(index.labels)):
        raise oarlock.BadInput(
            f"the class folder {folder / classes[min(empty)]} has no images; add some or remove the folder"
        )
    if not index:
        raise oarlock.BadInput(f"{folder} has no images; add class folders of images or remove the folder")
    return index


def scan_unlabelled(place: Path) -> Index:
    """Index one image, or all under a folder at any depth. Each gets the label 0."""
    if not place.exists():
        raise oarlock.BadInput(f"{place} does not exist; check --data-dir")
    index, unreadable = Index(place if place.is_dir() else place.parent), []
    for path in walk(place) if place.is_dir() else [str(place)]:
        if (found := kind(path)) == "image":
            index.add(path, 0)
        elif found == "unreadable":
            unreadable.append(path)
    _refuse_unreadable(unreadable)
    if not index:
        fault = "has no images" if place.is_dir() else "is not an image"
        raise oarlock.BadInput(f"{place} {fault}; give --data-dir an image, or a folder of them")
    return index


def has_images(folder: Path) -> bool:
    return any(kind(path) != "other" for path in walk(folder))


def _refuse_unreadable(paths: Sequence[str]) -> None:
    if paths:
        others = f" (and {len(paths) - 1} more)" if len(paths) > 1 else ""
        raise oarlock.BadInput(
            f"{paths[0]}{others} is in an image format that cannot be read; "
            "convert it to JPEG or PNG, or move it out of the folder"
        )


def _class_folders(folder: Path) -> list[os.DirEntry[str]]:
    folders = []
    for entry in entries(folder):
        if is_folder(entry):
            folders.append(entry)
        elif entry.is_symlink() and not Path(entry.path).exists():
            raise oarlock.BadInput(f"{entry.path} is a link to nothing; repair or remove it")
        elif kind(entry.path) != "other":
            raise oarlock.BadInput(
                f"{entry.path} is not in a class folder, so it has no label; "
                f"move each image to {folder / 'CLASS' / entry.name} or out of {folder}"
            )
    return folders


def _unknown_class(path: str, name: str, classes: Sequence[str], named_by: str | None) -> oarlock.BadInput:
    if named_by == "the model":
        return unknown_folder(Path(path), classes, names_in(Path(path).parent))
    meant = nearest(name, classes)
    advice = f"did you mean {meant}?" if meant else "add that class to it or remove this folder"
    return oarlock.BadInput(
        f"{path} is a class that {named_by or 'the training folder'} does not have; {advice}"
    )

"""Download MNIST, Fashion-MNIST and CIFAR-10 through torchvision. A file lock lets one rank do it for all."""

import fcntl
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock import fetching
from oarlock.tasks.images import idx

_FAILURES = (OSError, RuntimeError, HTTPException)
_TIMEOUT_SECONDS = 30


def idx_files(name: str, root: Path) -> dict[str, idx.Pair]:
    """Return each split's files of "mnist" or "fashion-mnist", downloading them if needed."""
    from torchvision import datasets

    sources = {"mnist": datasets.MNIST, "fashion-mnist": datasets.FashionMNIST}

    def holds(folder: Path, which: str) -> bool:
        return all(datasets.utils.check_integrity(folder / f, md5) for f, md5 in sources[which].resources)

    source = sources[name]
    raw = root / source.__name__ / "raw"
    if holds(raw, name):
        return idx.find_in(raw)
    # Repacked copies, such as Debian's, have other checksums. Those can only expose the wrong set.
    if root.is_dir() and (pairs := idx.find_in(root)):
        for other in sources.keys() - {name}:
            if holds(root, other):
                raise oarlock.BadInput(f"{root} holds {other}, not {name}; change --data-dir or dataset=")
        return pairs
    # torchvision itself needs only the unpacked files, so people delete the packed ones.
    if all(
        (raw / file).with_suffix("").is_file() and not (raw / file).exists() for file, _ in source.resources
    ):
        return idx.find_in(raw)
    with downloading(name, root, f"its four .gz files into {raw}"):
        for file, md5 in source.resources:
            for mirror in source.mirrors:
                try:
                    datasets.utils.download_url(mirror + file, raw, file, md5)
                    break
                except _FAILURES:
                    if mirror == source.mirrors[-1]:
                        raise
    return idx.find_in(raw)


def cifar10(root: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return one split's images (count x height x width x colour) and labels, downloading them if needed."""
    from torchvision import datasets

    source = datasets.CIFAR10

    def read() -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        # The batches are pickles. torchvision opens them only if all match the published checksums.
        data = source(root, train=split == "train")
        return data.data, np.array(data.targets, dtype=np.int64)

    with suppress(RuntimeError):
        return read()
    with downloading("cifar10", root, f"{source.filename} into {root}"):
        with suppress(RuntimeError):  # another rank may have finished while this one waited
            return read()
        datasets.utils.download_and_extract_archive(
            source.url, root, filename=source.filename, md5=source.tgz_md5
        )
        return read()


@contextmanager
def downloading(name: str, root: Path, by_hand: str) -> Iterator[None]:
    """Hold the download lock, and turn a failure into an error that says which files to copy `by_hand`."""
    fetching.check(name)
    timeout = socket.getdefaulttimeout()
    try:
        root.mkdir(parents=True, exist_ok=True)
        with (root / f".{name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # torchvision sets no limit, and a cluster's firewall often drops packets without an answer.
            socket.setdefaulttimeout(_TIMEOUT_SECONDS)
            yield
    except _FAILURES as error:
        raise oarlock.BadInput(
            f"cannot download {name} into {root}: {error}; check the network and that the folder "
            f"is writable, or copy {by_hand}"
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)

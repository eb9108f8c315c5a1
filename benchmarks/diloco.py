"""DiLoCo with int8 against data parallelism on `text`, for the same tokens: bytes and time on a slow link, and loss."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shaped_link import ADDRESSES, ShapedLink

import oarlock

OARLOCK = [sys.executable, "-m", "oarlock"]
BATCH_PER_WORKER = 16


def split_text(source, folder):
    """Whole files go at random to validation, or to one of two silos. Data parallelism gets both silos' files."""
    files = sorted(Path(source).rglob("*.txt"))
    random.Random(0).shuffle(files)
    parts = {"a/train": files[12::2], "b/train": files[13::2], "all/train": files[12:], "all/val": files[:12]}
    for name, chosen in parts.items():
        (path := folder / f"{name}.txt").parent.mkdir(exist_ok=True)
        path.write_bytes(b"".join(file.read_bytes() for file in chosen))


def sizes(options):
    return {name: getattr(options, name) for name in ("layers", "width", "context")}


def text(options):
    return ["text", *(f"--set={name}={size}" for name, size in sizes(options).items())]


def data_parallel(link, folder, options):
    words = [
        *OARLOCK,
        "train",
        *text(options),
        f"--data-dir={folder / 'all'}",
        f"--output-dir={folder / 'dp'}",
    ]
    words += [
        f"--steps={options.rounds * options.local_steps}",
        f"--batch-size={2 * BATCH_PER_WORKER}",
        "--device=cpu",
    ]
    return [link.start_rank(rank, words, stdout=subprocess.DEVNULL) for rank in (0, 1)], folder / "dp"


def diloco(link, folder, options):
    """The coordinator is on one side and both silos on the other, so every byte crosses the link."""
    invites = oarlock.fed.init(folder / "fed", "a,b", host=ADDRESSES[0])
    words = [
        *OARLOCK,
        "fed",
        "serve",
        folder / "fed",
        *text(options),
        f"--data-dir={folder / 'all'}",
        "--no-own-scores",
    ]
    words += [
        "--algorithm=diloco",
        "--compress-updates=int8",
        "--weighting=uniform",
        f"--batch-size={BATCH_PER_WORKER}",
    ]
    words += [f"--{name.replace('_', '-')}={getattr(options, name)}" for name in _OF_DILOCO]
    processes = [link.start(0, words, stdout=subprocess.DEVNULL)]
    for invite in invites:
        words = [
            *OARLOCK,
            "fed",
            "join",
            invite,
            *text(options),
            f"--data-dir={folder / invite.stem}",
            "--set=val_fraction=0",
        ]
        words += [f"--output-dir={folder / f'silo-{invite.stem}'}", "--threads=1", "--device=cpu"]
        processes.append(link.start(1, words, {"NO_PROXY": "*", "no_proxy": "*"}, stdout=subprocess.DEVNULL))
    return processes, folder / "fed"


_OF_DILOCO = ("rounds", "local_steps", "server_lr", "server_momentum")

if __name__ == "__main__":
    contenders = {"dp": data_parallel, "diloco": diloco}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", default="/usr/share/doc/python3.11/html/_sources", help="from python3.11-doc"
    )
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=list(contenders))
    parser.add_argument("--megabits", type=int, default=100)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=64)
    parser.add_argument("--local-steps", type=int, default=64)
    parser.add_argument("--server-lr", type=float, default=0.7)
    parser.add_argument("--server-momentum", type=float, default=0.9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        split_text(options.text, folder := Path(scratch))
        for name in options.contenders:
            with ShapedLink(options.megabits) as link:
                started = time.perf_counter()
                processes, run = contenders[name](link, folder, options)
                if any(process.wait() for process in processes):
                    sys.exit(f"{name} failed")
                seconds, sent = time.perf_counter() - started, link.bytes_sent()
            report = oarlock.evaluate(
                "text", run / "model.safetensors", data_dir=folder / "all", device="cpu", set=sizes(options)
            )
            print(
                f"{name:<8}{sent / 1e6:>10,.1f} MB{seconds:>8,.0f} s   validation loss {report.loss:.4f}",
                flush=True,
            )

"""ResNet-50 on a class folder of JPEGs, loading included: `images` beside a plain loop, on 1, 2, 4... GPUs.

The plain loop has torchvision's ImageFolder and a DataLoader. Both have the same crops, workers and SGD, in bf16, with
channels-last and cuDNN's search. Each rank keeps its batch as ranks are added. For reference, 8 V100s are published
at 6.6 times one. `--device cpu` rehearses it on tiny crops, in float32.
"""

import argparse
import contextlib
import io
import itertools
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from contenders import joined
from measuring import print_table, spread
from PIL import Image
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, models, transforms

import oarlock
from oarlock.comm import host
from oarlock.launch import local
from oarlock.tasks.images import Images

# A lap's steps must use up the batches that the workers loaded while cuDNN searched.
SIZES = {
    "cuda": {"side": 224, "per_rank": 256, "lap": 48, "classes": 1000, "precision": "bf16"},
    "cpu": {"side": 32, "per_rank": 2, "lap": 2, "classes": 4, "precision": "fp32"},
}
LAPS = 3
"""Timed, after one to warm up."""


def write_folder(train, count, classes):
    """A picture for each class, of ImageNet's usual 500 x 375 pixels and 110 kB. Hard links make up the count."""
    random = np.random.default_rng(0)
    for label in range(classes):
        (folder := train / f"{label:04}").mkdir(parents=True)
        shapes = Image.fromarray(random.integers(32, 224, (12, 16, 3), np.uint8)).resize((500, 375))
        grain = random.integers(-24, 25, (375, 500, 1))
        pixels = (np.asarray(shapes) + grain).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(first := folder / "0.jpg", quality=93)
        for number in range(1, -(-count // classes)):
            (folder / f"{number}.jpg").hardlink_to(first)


class WithoutValidation(Images):
    def dataset(self, split):
        return super().dataset(split) if split == "train" else None


def ours(options):
    """Images a second in each lap, from metrics.jsonl. A callback would make each step wait for the GPU."""
    with contextlib.redirect_stdout(io.StringIO()):
        oarlock.train(
            WithoutValidation(options.data_dir, model="resnet50", size=options.side),
            device=options.device,
            precision=options.precision,
            workers=options.workers,
            batch_size_per_rank=options.per_rank,
            drop_last=True,
            optimizer="sgd",
            lr=0.01,
            momentum=0.9,
            schedule="constant",
            steps=(1 + LAPS) * options.lap,
            print_freq=options.lap,
            save_freq=0,
            output_dir=options.run,
            overwrite=True,
        )
    lines = map(json.loads, (options.run / "metrics.jsonl").read_text().splitlines())
    return [line["samples_per_second"] for line in lines][1:]


def plain_batches(folder, options):
    sampler = DistributedSampler(folder)
    loader = DataLoader(
        folder,
        options.per_rank,
        sampler=sampler,
        num_workers=options.workers,
        pin_memory=options.device == "cuda",
        drop_last=True,
        persistent_workers=options.workers > 0,
        multiprocessing_context="fork" if options.workers else None,
    )
    if not len(loader):
        raise oarlock.BadInput(f"{folder.root} has only {len(folder)} images, too few for one step")
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def plain(options):
    """Images a second in each lap, of a PyTorch loop with DDP where there are several ranks."""
    device, ranks = joined(options), dist.get_world_size()
    host.share_cores(ranks, threads=None)
    torch.backends.cudnn.benchmark = True
    prepare = [transforms.RandomResizedCrop(options.side), transforms.RandomHorizontalFlip()]
    prepare += [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    folder = datasets.ImageFolder(options.data_dir / "train", transforms.Compose(prepare))
    model = models.resnet50(num_classes=len(folder.classes)).to(device, memory_format=torch.channels_last)
    if ranks > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    batches, times = plain_batches(folder, options), []
    for _ in range(1 + LAPS):
        for batch in itertools.islice(batches, options.lap):
            images, labels = (each.to(device, non_blocking=True) for each in batch)
            with torch.autocast(device.type, torch.bfloat16, enabled=options.precision == "bf16"):
                loss = F.cross_entropy(model(images.contiguous(memory_format=torch.channels_last)), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())
    batches.close()
    dist.destroy_process_group()
    return [
        ranks * options.per_rank * options.lap / (end - start) for start, end in itertools.pairwise(times)
    ]


def rows(options):
    alone = None
    for ranks in options.ranks:
        laps = [local.run(partial(loop, options), ranks)[0] for loop in (ours, plain)]
        speeds = [statistics.median(each) for each in laps]
        alone = alone or speeds
        yield (
            str(ranks),
            *(spread(each, 0) for each in laps),
            f"{speeds[0] / speeds[1]:.2f}",
            *(f"{speed / first:.2f}" for speed, first in zip(speeds, alone, strict=True)),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cuda")
    parser.add_argument("--data-dir", type=Path, help="has train/CLASS/ folders; by default they are made up")
    parser.add_argument("--workers", type=int, help="for each rank: the spare cores, up to 8")
    options = parser.parse_args()
    vars(options).update(SIZES[options.device])
    if not (most := torch.cuda.device_count() if options.device == "cuda" else 2):
        parser.error("no GPU was found; rehearse with --device cpu")
    options.ranks = sorted({most, *(2**power for power in range(most.bit_length()))})
    if options.workers is None:
        options.workers = max(1, min(8, host.cores() // most - 1))
    with tempfile.TemporaryDirectory() as scratch:
        options.run = Path(scratch, "run")
        if options.data_dir is None:
            options.data_dir = Path(scratch, "images")
            in_one_epoch = most * options.per_rank * options.lap * (1 + LAPS)
            write_folder(options.data_dir / "train", in_one_epoch, options.classes)
        print_table(
            [
                f"Ranks, of {options.workers} workers each",
                "Oarlock, images/s",
                "A plain loop's",
                "Ratio",
                "Oarlock, to one rank",
                "The plain loop, to one rank",
            ],
            rows(options),
        )

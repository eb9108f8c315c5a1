"""Fine-tune timm/resnet18.a1_in1k on a folder of images, on a CPU: `images` beside a loop of timm's own parts.

Both have the same crops and flips, label smoothing, AdamW and cosine schedule, decode in the training process, and take
turns. Each seed is one run of each, scored at its end. The folder is by default Fashion-MNIST, written as PNG files.
"""

import argparse
import contextlib
import io
import itertools
import math
import statistics
import tempfile
from pathlib import Path

import timm
import torch
from measuring import interleaved, print_table, ratio, spread
from PIL import Image
from timm.data import create_dataset, create_loader, resolve_data_config
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from turns import Turns

import oarlock
from oarlock.comm import host
from oarlock.tasks.images import Images, idx

MODEL, LR, DECAY, SMOOTHING = "timm/resnet18.a1_in1k", 1e-3, 0.01, 0.1
SIZES = {
    "full": {"size": 64, "per_rank": 32, "rounds": 8, "steps": 8, "seeds": 3, "validation": 1000},
    "tiny": {"size": 32, "per_rank": 8, "rounds": 2, "steps": 1, "seeds": 2, "validation": 40},
}


class Ticking(Images):
    """It ticks as a forward pass begins, since a callback changes how Oarlock's loop runs."""

    def inputs(self, batch):
        if torch.is_grad_enabled():
            self.tick()
        return batch[0]


def ours(options, steps, tick):
    task = Ticking(options.data_dir, model=MODEL, size=options.size, label_smoothing=SMOOTHING)
    task.tick = tick
    with contextlib.redirect_stdout(io.StringIO()):
        result = oarlock.train(
            task,
            device="cpu",
            threads=options.threads,
            workers=0,
            seed=options.seed,
            batch_size=options.per_rank,
            drop_last=True,
            steps=steps,
            lr=LR,
            weight_decay=DECAY,
            schedule="cosine",
            output_dir=options.scratch / "run",
            overwrite=True,
        )
    (options.scratch / "Oarlock").write_text(str(result.validation.metrics["accuracy"]))


def timms(options, steps, tick):
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    train, val = (create_dataset("", str(options.data_dir), split) for split in ("train", "validation"))
    model = timm.create_model(f"hf-hub:{MODEL}", pretrained=True, num_classes=len(train.reader.class_to_idx))
    config = resolve_data_config({"img_size": options.size}, model=model)
    config |= {"batch_size": options.per_rank, "device": torch.device("cpu")}
    config |= {"num_workers": 0, "persistent_workers": False}
    loader = create_loader(train, is_training=True, color_jitter=None, **config)
    optimizer = create_optimizer_v2(model, "adamw", LR, DECAY, filter_bias_and_bn=False)
    schedule = CosineLRScheduler(optimizer, steps, t_in_epochs=False)
    loss = LabelSmoothingCrossEntropy(SMOOTHING)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, (images, labels) in enumerate(itertools.islice(epochs, steps), 1):
        tick()
        optimizer.zero_grad()
        loss(model(images), labels).backward()
        optimizer.step()
        schedule.step_update(step)
    with torch.no_grad():
        model.eval()
        right = sum(
            int((model(images).argmax(1) == labels).sum()) for images, labels in create_loader(val, **config)
        )
    (options.scratch / "timm").write_text(str(right / len(val)))


CONTENDERS = {"Oarlock": ours, "timm": timms}


def write_folder(source, folder, counts):
    for split, count in counts.items():
        images, labels = idx.find(source)[split].read()
        for number in range(count):
            (place := folder / split / str(labels[number])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[number]).save(place / f"{number}.png")


def with_error(values):
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values) / math.sqrt(len(values)):.3f}"


def main(options):
    if options.data_dir is None:
        # One epoch, with a step to spare, so that no validation falls into a turn.
        steps = Turns([], 0, options.steps, options.rounds).total_steps + 1
        counts = {"train": options.per_rank * steps, "val": options.validation}
        write_folder(options.fashion_mnist, folder := options.scratch / "images", counts)
        options.data_dir = folder
    speeds, accuracies = {name: [] for name in CONTENDERS}, {name: [] for name in CONTENDERS}
    for seed in range(options.seeds):
        options.seed = seed
        for name, each in interleaved(CONTENDERS, options, 1, options.steps, options.rounds).items():
            speeds[name] += each
            accuracies[name].append(float((options.scratch / name).read_text()))
    print_table(
        [
            "Pixels",
            "Oarlock, images/s",
            "timm's",
            "Ratio (target: 1)",
            f"Oarlock, accuracy ± standard error over {options.seeds} seeds",
            "timm's",
        ],
        [
            (
                str(options.size),
                *(spread(each, 0) for each in speeds.values()),
                ratio(*speeds.values()),
                *map(with_error, accuracies.values()),
            )
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="has train/CLASS/ and val/CLASS/ folders")
    parser.add_argument("--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--size", type=int, help="the side that the model sees: 64, where its own is 224")
    parser.add_argument("--threads", type=int, default=host.cores())
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    options = parser.parse_args()
    sizes = SIZES["tiny" if options.tiny else "full"]
    vars(options).update(sizes, size=options.size or sizes["size"], device="cpu")
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        main(options)

"""One process on one thread, loading included, beside a plain loop with a DataLoader: both eager, and both compiled."""

import argparse
import itertools
from functools import partial

import contenders
import torch
from measuring import interleaved, print_table, ratio, spread
from torch.utils.data import DataLoader, Dataset, random_split
from workloads import WORKLOADS

import oarlock
from oarlock.tasks.images import Images


class InTensors(Images):
    """The `images` CNN on Fashion-MNIST."""

    per_rank = 128

    def __init__(self, data_dir, device):
        super().__init__(data_dir)
        self.device = device

    def plain_optimizer(self, parameters):
        return torch.optim.AdamW(parameters)


class Split(InTensors):
    def dataset(self, split):
        return random_split(super().dataset(split), [0.9, 0.1])[0] if split == "train" else None


class Opaque(Dataset):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]


class SampleBySample(InTensors):
    """A class of the user's own might draw random numbers, so Oarlock seeds the generators for each sample."""

    def dataset(self, split):
        return Opaque(super().dataset(split)) if split == "train" else None


FASHION_MNIST = {"tensors": InTensors, "split": Split, "samples": SampleBySample}
TITLES = {
    "tensors": "A `TensorDataset`",
    "split": "A `Subset` of one",
    "samples": "A `Dataset` class of your own",
    "resnet": "ResNet",
    "gpt": "GPT",
}


def plain_loop(task, steps, tick, compile):
    """With the task's optimizer, schedule and metrics. One compiled function has the model and the loss."""
    model, defaults = task.model().to(task.device), task.defaults()
    optimizer, schedule = task.plain_optimizer(model.parameters()), None
    if "schedule" in defaults:
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, defaults["lr"], steps)

    def forward_loss(batch):
        loss = task.loss(output := model(batch[0]), batch)
        return loss.total / loss.count if isinstance(loss, oarlock.Mean) else loss, output.detach()

    forward_loss = torch.compile(forward_loss) if compile else forward_loss
    loader = DataLoader(task.dataset("train"), task.per_rank, shuffle=True, pin_memory=task.device == "cuda")
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        batch = [each.to(task.device, non_blocking=True) for each in batch]
        optimizer.zero_grad()
        loss, output = forward_loss(batch)
        loss.backward()
        task.metrics(output, batch)
        optimizer.step()
        if schedule:
            schedule.step()
        tick()


def rows(workload, options):
    if is_images := workload in FASHION_MNIST:
        task = FASHION_MNIST[workload](options.data_dir, options.device)
    else:
        task = WORKLOADS[workload](options.device)
    loops = {
        (name, mode): partial(loop, compile=mode == "compiled")
        for mode in options.modes
        for name, loop in {"Oarlock": contenders.ours, "plain": plain_loop}.items()
    }
    steps = options.steps or (10 if is_images or options.device == "cuda" else 2)
    speeds = interleaved(loops, task, 1, steps, options.rounds)
    for mode in options.modes:
        ours, plain = speeds["Oarlock", mode], speeds["plain", mode]
        yield TITLES[workload], mode, spread(ours, 1), spread(plain, 1), ratio(ours, plain)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=TITLES, default=list(FASHION_MNIST))
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    parser.add_argument("--data-dir", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument(
        "--steps", type=int, help="timed steps in each turn: 10, or 2 of resnet and gpt on CPUs"
    )
    options = parser.parse_args()
    print_table(
        ["Workload", "Both", "Oarlock, samples/s", "A plain loop's", "Ratio"],
        (row for workload in options.workloads for row in rows(workload, options)),
    )

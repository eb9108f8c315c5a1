"""The `images` CNN on Fashion-MNIST in one process, loading included, beside a plain loop with a DataLoader."""

import argparse
import itertools

import contenders
import torch
from measuring import interleaved, print_table, ratio, spread
from torch.utils.data import DataLoader, Subset

from oarlock.tasks.images import Images


class InTensors(Images):
    per_rank = 128

    def __init__(self, data_dir, device):
        super().__init__(data_dir)
        self.device = device


class SampleBySample(InTensors):
    """Oarlock reads a TensorDataset a batch at a time, and any other data set as a DataLoader does."""

    def dataset(self, split):
        return Subset(data := super().dataset(split), range(len(data))) if split == "train" else None


def plain_loop(task, steps, tick):
    """With the task's optimizer, schedule and metrics."""
    model = task.model().to(task.device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, task.defaults()["lr"], steps)
    loader = DataLoader(task.dataset("train"), task.per_rank, shuffle=True, pin_memory=task.device == "cuda")
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        batch = [each.to(task.device, non_blocking=True) for each in batch]
        optimizer.zero_grad()
        task.loss(output := model(batch[0]), batch).backward()
        task.metrics(output.detach(), batch)
        optimizer.step()
        schedule.step()
        tick()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=20)
    options, rows = parser.parse_args(), []
    for name, kind in {"A `TensorDataset`": InTensors, "Read sample by sample": SampleBySample}.items():
        both = {"ours": contenders.ours, "plain": plain_loop}
        speeds = interleaved(both, kind(options.data_dir, options.device), 1, 10, options.rounds)
        rows.append([name, spread(speeds["ours"], 0), ratio(speeds["ours"], speeds["plain"])])
    print_table(["Fashion-MNIST", "Samples/s", "Ratio to a plain loop"], rows)

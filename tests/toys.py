"""Tiny tasks, and a plain PyTorch loop that uses none of Oarlock's code."""

import random
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Dataset, IterableDataset, TensorDataset

import oarlock


def tensors(count, seed, width=6):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, width, generator=generator, dtype=torch.float64)
    labels = torch.randint(3, (count, 4), generator=generator)
    labels[torch.rand(count, 4, generator=generator) < 0.4] = -100
    labels[:, 0] = torch.randint(3, (count,), generator=generator)
    return inputs, labels


class Block(nn.Module):
    def __init__(self, width, dropout=0.0, batch_norm=False):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norm = nn.BatchNorm1d(width) if batch_norm else nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(torch.tanh(self.up(self.norm(x)))))


class Masked(oarlock.Task):
    """Four labels a sample, some of them masked. Nothing in it is random."""

    def __init__(self, samples: int = 23, dropout: float = 0.0, batch_norm: bool = False, blocks: int = 2):
        self.samples, self.dropout, self.batch_norm, self.blocks = samples, dropout, batch_norm, blocks

    def model(self):
        blocks = [Block(8, self.dropout, self.batch_norm) for _ in range(self.blocks)]
        return nn.Sequential(nn.Linear(6, 8), *blocks, nn.Dropout(self.dropout), nn.Linear(8, 12))

    def dataset(self, split):
        return TensorDataset(*(tensors(self.samples, 1) if split == "train" else tensors(7, 2)))

    def loss(self, output, batch):
        labels = batch[1].flatten()
        return oarlock.Mean(F.cross_entropy(output.view(-1, 3), labels, reduction="sum"), (labels >= 0).sum())

    def metrics(self, output, batch):
        labels = batch[1].flatten()
        return {"accuracy": oarlock.Mean((output.view(-1, 3).argmax(1) == labels).sum(), (labels >= 0).sum())}


class TwoOptimizers(Masked):
    def optimizer(self, model):
        named = dict(model.named_parameters())
        matrices = [named.pop(name) for name in list(named) if name.endswith(("up.weight", "down.weight"))]
        return [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(named.values(), 0.01)]


class Augmented(Dataset):
    def __init__(self, plain, pause=0.0):
        self.plain, self.pause = plain, pause

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        time.sleep(self.pause)
        inputs, labels = self.plain[index]
        return inputs + 0.1 * (torch.randn(6) + np.random.rand() + random.random()), labels


class Noisy(Masked):
    """Every source of drift at once: dropout, BatchNorm, masked labels, augmentation, a short last batch."""

    def __init__(self, samples: int = 23, pause: float = 0.0, blocks: int = 2):
        super().__init__(samples, dropout=0.3, batch_norm=True, blocks=blocks)
        self.pause = pause

    def dataset(self, split):
        plain = super().dataset(split)
        return Augmented(plain, self.pause) if split == "train" else plain


class Regression(oarlock.Task):
    """y = w x for one weight that starts at 1. A sample's x is its index."""

    def __init__(self, samples: int = 20):
        self.samples = samples

    def model(self):
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        return model

    def dataset(self, split):
        x = torch.arange(float(self.samples))[:, None]
        return TensorDataset(x, 2 * x) if split == "train" else None

    def loss(self, output, batch):
        return F.mse_loss(output, batch[1]) / 100


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.first, self.shared = (
            nn.Linear(6, 8).requires_grad_(False),
            nn.Linear(8, 8),
            Block(8),
        )
        self.rare, self.never, self.head = nn.Linear(8, 8), nn.Linear(8, 1), nn.Linear(8, 12)
        self.scale, self.table = nn.Parameter(torch.tensor(1.0)), nn.Embedding(2, 8, sparse=True)

    def forward(self, x):
        chosen = x[:, 0] > 1.2
        hidden = self.first(self.frozen(x)) + self.table(chosen.long())
        # Each reentrant checkpoint delivers the shared block's gradient once more.
        for _ in range(2):
            hidden = checkpoint(self.shared, hidden, use_reentrant=True)
        if chosen.any():
            hidden = hidden + chosen[:, None] * self.rare(hidden)
        return self.head(hidden) * self.scale


class Branches(Masked):
    def model(self):
        return Branching()


class DenseBranches(Branches):
    """For the plain loop, whose clipping and weight decay take no sparse gradients."""

    def model(self):
        model = super().model()
        model.table.sparse = False
        return model


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 4, batch_first=True)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.lstm(x.view(-1, 3, 2))[0].flatten(1)


class Recurrent(Masked):
    def model(self):
        with torch.device("meta"):
            return Reader()


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


class Uneven(Regression):
    """Each rank has its own number of samples."""

    def __init__(self, lengths=(6, 10), gather=False):
        self.lengths, self.gather = lengths, gather

    def dataset(self, split):
        def samples():
            rank = oarlock.comm.rank()
            values = (torch.tensor([float(sum(self.lengths[:rank]) + n)]) for n in range(self.lengths[rank]))
            return ((x, 2 * x) for x in values)

        return Stream(samples)

    def metrics(self, output, batch):
        if self.gather:
            oarlock.comm.all_gather(output)
        return {"x": batch[0].mean()}


class Contrastive(Regression):
    def model(self):
        return nn.Sequential(nn.BatchNorm1d(6).eval(), nn.Linear(6, 4))

    def dataset(self, split):
        return TensorDataset(tensors(self.samples, 3)[0])

    def loss(self, output, batch):
        rows = oarlock.comm.all_gather(output)
        return F.cross_entropy(rows @ rows.T, torch.arange(len(rows)))


def plain_loop(task, batch_size, epochs, make_optimizer, clip_norm=None, dtype=torch.float64, schedule=None):
    """Whole batches in order, in one process. Returns the weights, and each step's loss and gradient norm."""
    torch.manual_seed(0)
    model = task.model().to(dtype).train()
    data, optimizer, steps = task.dataset("train"), make_optimizer(model), []
    scheduler = schedule and schedule(optimizer)
    for _ in range(epochs):
        for start in range(0, len(data), batch_size):
            batch = task.collate([data[index] for index in range(start, min(len(data), start + batch_size))])
            if isinstance(batch, list):
                batch = [each.to(dtype) if each.is_floating_point() else each for each in batch]
            loss = task.loss(task.forward(model, batch), batch)
            loss = loss.total / loss.count if isinstance(loss, oarlock.Mean) else loss
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), clip_norm or float("inf"))
            optimizer.step()
            if scheduler:
                scheduler.step()
            steps.append((loss.item(), norm.item()))
    return model.state_dict(), steps


def sgd(lr=0.1, **options):
    return lambda model: torch.optim.SGD(model.parameters(), lr, **options)

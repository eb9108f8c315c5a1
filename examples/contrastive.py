"""CLIP in small: match the top half of a handwritten digit with its own bottom half, among all in the batch.

    oarlock train examples/contrastive.py --nproc 2

Each rank scores its own rows against every rank's. The gradient is that of one process on the whole batch.
"""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import oarlock
from oarlock import comm
from oarlock.tasks import digits


class TwoEncoders(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.top, self.bottom = (
            nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, width)) for _ in range(2)
        )
        self.log_scale = nn.Parameter(torch.tensor([2.0]))

    def forward(self, tops, bottoms):
        return self.log_scale.exp() * F.normalize(self.top(tops)), F.normalize(self.bottom(bottoms))


class Contrastive(oarlock.Task):
    def __init__(self, width: int = 32):
        self.width = width

    def model(self):
        return TwoEncoders(self.width)

    def dataset(self, split):
        images, _ = digits.Digits().dataset(split).tensors
        return TensorDataset(images[:, :32], images[:, 32:])

    def inputs(self, batch):
        return tuple(batch)

    def loss(self, output, batch):
        tops, bottoms = output
        all_tops, all_bottoms = comm.all_gather((tops, bottoms))
        partners = own_places(tops)
        downwards = F.cross_entropy(tops @ all_bottoms.T, partners)
        upwards = F.cross_entropy(bottoms @ all_tops.T, partners)
        return (downwards + upwards) / 2

    def metrics(self, output, batch):
        tops, bottoms = output
        guesses = (tops @ comm.all_gather(bottoms).T).argmax(1)
        return {"matched": oarlock.Mean((guesses == own_places(tops)).sum(), len(tops))}

    def defaults(self):
        return {"batch_size": 128, "epochs": 20, "optimizer": "adamw", "lr": 0.003}


def own_places(rows):
    """Where this rank's rows lie among the gathered ones. Ranks may have different numbers of them."""
    owners = comm.all_gather(torch.full((len(rows),), comm.rank()))
    return owners.tolist().index(comm.rank()) + torch.arange(len(rows), device=rows.device)

"""Tasks that several of the GPU tests train."""

import torch
from language_models import Language
from torch import nn
from torch.utils.data import TensorDataset
from toys import Masked, tensors

import oarlock

SAMPLES, WIDTH, DROPOUT = 40, 16, 0.25


class InBlocks(Language):
    """Blocks this small are sharded one by one only if they are named."""

    def splits(self, model):
        return oarlock.Splits(blocks=["blocks.*"])


class OnDemand(InBlocks):
    logits_on_demand = True


class TracedBlock(nn.Module):
    """Each sample has a bias of its own before the dropout. It starts at zero, and moves only where the mask keeps."""

    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(DROPOUT)
        self.trace = nn.Embedding.from_pretrained(torch.zeros(SAMPLES, WIDTH), freeze=False)
        self.masks = None

    def forward(self, hidden, index):
        branch = torch.tanh(self.linear(hidden)) + self.trace(index)
        if self.masks is None:
            return hidden + self.dropout(branch)
        return hidden + branch * self.masks[index] / (1 - DROPOUT)


class TracedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, WIDTH)
        self.blocks = nn.ModuleList(TracedBlock() for _ in range(2))
        self.head = nn.Linear(WIDTH, 12)

    def forward(self, x, index):
        hidden = self.first(x)
        for block in self.blocks:
            hidden = block(hidden, index)
        return self.head(hidden)


class TracedDropout(Masked):
    """After one epoch the weights show which masks were drawn, so that a plain loop can use the same ones."""

    def model(self):
        return TracedModel()

    def dataset(self, split):
        return TensorDataset(*tensors(SAMPLES, 1), torch.arange(SAMPLES)) if split == "train" else None

    def forward(self, model, batch):
        return model(batch[0], batch[2])

    def splits(self, model):
        return oarlock.Splits(blocks=["blocks.*"])

"""The task that the stored runs and federations train. Their weights depend on it: do not change it."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import oarlock


class Waves(oarlock.Task):
    def __init__(self, site: int = 0):
        self.site = site

    def model(self):
        return nn.Sequential(nn.Linear(8, 10), nn.Tanh(), nn.Dropout(0.25), nn.Linear(10, 2))

    def dataset(self, split):
        count = 14 + 4 * self.site if split == "train" else 4
        inputs = torch.arange(8 * count, dtype=torch.float64).add(self.site).square().sin().view(count, 8)
        return TensorDataset(inputs, inputs[:, :2] * inputs[:, 2:4])

    def loss(self, output, batch):
        return nn.functional.mse_loss(output, batch[1])

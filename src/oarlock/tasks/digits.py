"""The built-in task `digits`: 1,797 handwritten digits of 8x8 pixels. Credit and licence: digits.LICENSE."""

import gzip
from importlib import resources
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import oarlock


class Digits(oarlock.Task):
    """Classify handwritten digits. The data is inside the package."""

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(64, 128, bias=False),
            nn.BatchNorm1d(128),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, 10),
        )

    def dataset(self, split: str) -> TensorDataset | None:
        if split not in ("train", "val"):
            return None
        packed = resources.files("oarlock.tasks").joinpath("digits.csv.gz").read_bytes()
        lines = gzip.decompress(packed).decode().splitlines()
        rows = torch.from_numpy(np.loadtxt(lines, delimiter=",", dtype=np.int64))
        # By position and not by a random draw, so that runs with different seeds score on the same images.
        held_out = torch.arange(len(rows)) % 5 == 0
        rows = rows[held_out if split == "val" else ~held_out]
        return TensorDataset(rows[:, :64] / 16, rows[:, 64])

    def loss(self, output: Tensor, batch: tuple[Tensor, Tensor]) -> Tensor:
        return functional.cross_entropy(output, batch[1])

    def metrics(self, output: Tensor, batch: tuple[Tensor, Tensor]) -> dict[str, oarlock.Mean]:
        return {"accuracy": oarlock.Mean((output.argmax(1) == batch[1]).sum(), len(output))}

    def contract(self) -> oarlock.Contract:
        # A subclass may have other data or another head.
        is_plain = type(self).dataset is Digits.dataset and type(self).model is Digits.model
        return oarlock.Contract(classes=list("0123456789") if is_plain else None)

    def defaults(self) -> dict[str, Any]:
        return {
            "batch_size": 64,
            # Pinned, so that BatchNorm and dropout give one model on any number of ranks.
            "micro_batch_size": 32,
            "epochs": 10,
            "optimizer": "adamw",
            "lr": 0.01,
            "schedule": "cosine",
            "best_metric": "accuracy:max",
        }

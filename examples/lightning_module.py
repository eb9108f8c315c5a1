"""A LightningModule and its data module, with no word of Oarlock.

oarlock train examples/lightning_module.py:Classifier --epochs 3
"""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy


class Classifier(lightning.LightningModule):
    """Tell the points inside a circle from those outside.

    Args:
        hidden: The width of the hidden layer.
        rate: Adam's learning rate, which halves after each epoch.
    """

    def __init__(self, hidden: int = 32, rate: float = 0.05):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(2, hidden), nn.ReLU(), nn.Linear(hidden, 2))
        self.accuracy = MulticlassAccuracy(2)

    def forward(self, points):
        return self.layers(points)

    def training_step(self, batch, batch_idx):
        points, labels = batch
        loss = F.cross_entropy(self(points), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        points, labels = batch
        logits = self(points)
        self.accuracy.update(logits, labels)
        self.log_dict({"val_loss": F.cross_entropy(logits, labels), "val_accuracy": self.accuracy})

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Circle(lightning.LightningDataModule):
    """Random points.

    Args:
        points: How many there are. A fifth of them validate.
    """

    def __init__(self, points: int = 1000):
        super().__init__()
        self.points = points

    def setup(self, stage):
        points = torch.randn(self.points, 2)
        self.train, self.val = random_split(
            TensorDataset(points, (points.norm(dim=1) < 1).long()), [0.8, 0.2]
        )

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=32)

"""The models that the benchmarks train, on random data."""

import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchvision.models import resnet18

import oarlock
from oarlock.tasks.gpt import GPT


class Workload(oarlock.Task):
    def __init__(self, device="cpu"):
        self.device = device


class ResNet(Workload):
    """ResNet-18 with 10 classes on 3x32x32 images, 32 a rank, SGD with momentum."""

    per_rank = 32

    def model(self):
        return resnet18(num_classes=10)

    def dataset(self, split):
        if split == "train":
            return TensorDataset(torch.randn(4096, 3, 32, 32), torch.randint(10, (4096,)))
        return None

    def loss(self, output, batch):
        return F.cross_entropy(output, batch[1])

    def defaults(self):
        return {"batch_size_per_rank": self.per_rank, "optimizer": "sgd", "lr": 0.01, "momentum": 0.9}

    def blocks(self, model):
        return [*model.layer1, *model.layer2, *model.layer3, *model.layer4]

    def plain_optimizer(self, parameters, **options):
        return torch.optim.SGD(parameters, lr=0.01, momentum=0.9, **options)


class Gpt(Workload):
    """A GPT of 6 layers and width 512 (20M parameters), 4 sequences of 128 tokens a rank, AdamW."""

    per_rank, vocabulary, context, layers, width = 4, 2048, 128, 6, 512

    def model(self):
        return GPT(self.vocabulary, self.context, self.layers, self.width, heads=8)

    def dataset(self, split):
        tokens = torch.randint(self.vocabulary, (1024, self.context + 1))
        return TensorDataset(tokens[:, :-1], tokens[:, 1:]) if split == "train" else None

    def loss(self, output, batch):
        return F.cross_entropy(output.flatten(0, 1), batch[1].flatten())

    def defaults(self):
        return {"batch_size_per_rank": self.per_rank, "optimizer": "adamw", "lr": 1e-4}

    def blocks(self, model):
        return model.blocks

    def plain_optimizer(self, parameters, **options):
        return torch.optim.AdamW(parameters, lr=1e-4, **options)


class LargeGpt(Gpt):
    """100M parameters, and one short sequence a rank, so that memory is mostly the model's state."""

    per_rank, vocabulary, context, layers, width = 1, 256, 32, 8, 1024


class IdleGpt(LargeGpt):
    """Runs the same code with next to no state: what a rank costs before it holds a model."""

    width = 64


class TinyGpt(Gpt):
    """12 blocks of width 64: for counting bytes, and for trying a script out."""

    per_rank, vocabulary, context, layers, width = 4, 256, 8, 12, 64


WORKLOADS = {"resnet": ResNet, "gpt": Gpt}

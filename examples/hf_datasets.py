"""A Hugging Face data set as a task's data. It needs pip install '.[datasets]'.

    oarlock train examples/hf_datasets.py --nproc 2
    oarlock train examples/hf_datasets.py --nproc 2 --set streaming=true

The handwritten digits stand in for the result of `datasets.load_dataset`, so nothing is downloaded.
"""

import datasets
from torch import nn
from torch.nn import functional as F

import oarlock
from oarlock.tasks import digits


def load_digits():
    splits = {}
    for name, split in {"train": "train", "test": "val"}.items():
        pixels, labels = digits.Digits().dataset(split).tensors
        splits[name] = datasets.Dataset.from_dict({"pixels": pixels.tolist(), "label": labels.tolist()})
    return datasets.DatasetDict(splits)


class HuggingFaceDigits(oarlock.Task):
    def __init__(self, streaming: bool = False):
        self.streaming = streaming

    def model(self):
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def dataset(self, split):
        data = load_digits()["train" if split == "train" else "test"]
        if self.streaming:
            data = data.to_iterable_dataset(num_shards=4)
        if self.streaming and split == "train":
            # With a seed, all ranks see one stream, and Oarlock deals it out. Each epoch has a new order.
            data = data.shuffle(seed=0, buffer_size=256)
        return data.with_format("torch")

    def inputs(self, batch):
        return batch["pixels"]

    def loss(self, output, batch):
        return F.cross_entropy(output, batch["label"])

    def metrics(self, output, batch):
        return {"accuracy": oarlock.Mean((output.argmax(1) == batch["label"]).sum(), len(output))}

    def defaults(self):
        return {"batch_size": 64, "epochs": 5, "optimizer": "adamw", "lr": 0.01}

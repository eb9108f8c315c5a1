"""Tramèr and Boneh's DP-SGD recipe for a small CNN on Fashion-MNIST, which they report at 86.0%."""

import argparse
import tempfile

from torch import nn

import oarlock
from oarlock.tasks.images import Images


class TanhCnn(Images):
    def model(self):
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 8, 2, padding=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
            *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1), nn.Flatten()),
            *(nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
        )

    def defaults(self):
        recipe = {"batch_size": 2048, "micro_batch_size": 128, "steps": 40 * (60_000 // 2048)}
        return recipe | {
            "optimizer": "sgd",
            "lr": 4,
            "momentum": 0.9,
            "sample_clip": 0.1,
            "sample_noise": 2.15,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--device", default="auto")
    with tempfile.TemporaryDirectory() as run:
        oarlock.train(TanhCnn, output_dir=run, print_freq=290, **vars(parser.parse_args()))

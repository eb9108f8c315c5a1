import os
import sys
from pathlib import Path

import keras_silo
import pytest
import torch
from federations import Federation
from harness import difference, in_background, lines
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import oarlock
from oarlock.tasks.digits import Digits

pytestmark = pytest.mark.tools

# An odd batch gives the two devices unequal parts, and site 1's last batch of one leaves a device none.
BATCH_SIZE, LR = 239, 0.1
SHAPES = {"hidden/kernel": (64, 32), "hidden/bias": (32,), "logits/kernel": (32, 10), "logits/bias": (10,)}

WATCHED = """
from pathlib import Path
from keras_silo import KerasSilo

class Watched(KerasSilo):
    def arrays(self):
        copies = self.strategy.experimental_local_results(self.model.weights[0].value)
        Path("devices").write_text(" ".join(copy.device[-5:] for copy in copies))
        return super().arrays()
"""


def logits(weights, images):
    hidden = (images @ weights["digits/hidden/kernel"] + weights["digits/hidden/bias"]).tanh()
    return hidden @ weights["digits/logits/kernel"] + weights["digits/logits/bias"]


def plain_epoch(weights, site):
    images, labels = (each[site::2] for each in Digits().dataset("train").tensors)
    own = {name: each.clone().requires_grad_() for name, each in weights.items()}
    optimizer = torch.optim.SGD(own.values(), LR)
    for batch in torch.arange(len(labels)).split(BATCH_SIZE):
        optimizer.zero_grad()
        F.cross_entropy(logits(own, images[batch]), labels[batch]).backward()
        optimizer.step()
    return {name: each.detach() for name, each in own.items()}, len(labels)


def plain_round(weights):
    (first, m), (second, n) = plain_epoch(weights, 0), plain_epoch(weights, 1)
    return {name: (m * first[name] + n * second[name]) / (m + n) for name in weights}


class TorchSilo(oarlock.fed.ArraySilo):
    def arrays(self):
        return {f"digits/{name}": torch.zeros(shape).numpy() for name, shape in SHAPES.items()}

    def train(self, arrays, round):
        weights = {name: torch.tensor(each) for name, each in arrays.items()}
        save_file(weights, f"before-round-{round.number}.safetensors")
        weights, count = plain_epoch(weights, site=0)
        return {name: each.numpy() for name, each in weights.items()}, count


def _become_oarlock(log, words):
    os.dup2(descriptor := os.open(log, os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(descriptor, 2)
    os.execv(sys.executable, [sys.executable, "-m", "oarlock", "fed", *map(str, words)])


class MixedFederation(Federation):
    def start_afresh(self, name, *words):
        """In a new interpreter, since this one's Keras runs on torch."""
        self._keep(name, in_background(_become_oarlock, f"{self.folder}-{name}.log", words))

    def start_torch_silo(self, name):
        self._keep(name, in_background(oarlock.fed.join, self.invite(name), TorchSilo))

    def _keep(self, name, process):
        process.name = name
        self.processes.append(process)


def test_a_tensorflow_silo_on_two_devices_and_a_torch_silo_give_plain_federated_averaging(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(keras_silo.__file__).parent), prepend=os.pathsep)
    Path("watched.py").write_text(WATCHED)
    federation = MixedFederation("north,south")
    flags = ["--rounds=2", f"--lr={LR}", f"--batch-size={BATCH_SIZE}", "--no-shuffle"]
    try:
        federation.start_afresh("coordinator", "serve", federation.folder, keras_silo.__file__, *flags)
        federation.start_afresh("south", "join", federation.invite("south"), "watched.py", "--set=site=1")
        federation.start_torch_silo("north")
        weights = federation.finish()
    finally:
        federation.close()
    expected = plain_round(plain_round(load_file("before-round-1.safetensors")))
    assert difference(weights, expected) < 1e-5
    assert Path("devices").read_text() == "CPU:0 CPU:1"
    images, labels = (each[1::2] for each in Digits().dataset("val").tensors)
    loss = float(F.cross_entropy(logits(expected, images), labels))
    assert lines(federation.folder, "val")[-1]["loss"] == pytest.approx(loss, abs=1e-5)

"""Real federations on loopback, their tiny tasks, and federated averaging in plain PyTorch."""

import contextlib
import json
import os
import secrets
import socket
import sys
import time
from pathlib import Path

import numpy as np
import torch
from harness import final_weights, in_background, lines, wait_until
from safetensors.torch import save_file
from torch.utils.data import TensorDataset
from toys import Masked, tensors

import oarlock
from oarlock import cli, fed
from oarlock.federation.flat_files import FlatFile
from oarlock.federation.pki import membership
from oarlock.federation.protocol import Unreachable
from oarlock.federation.transport.https.client import HttpsTransport

EXACT = {"precision": "fp64", "batch_size": 4, "shuffle": False, "lr": 0.1}


def free_port():
    """Below those that the system hands out, so that no rank's socket takes it before it is used."""
    while True:
        port = 10_000 + secrets.randbelow(19_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _logged(log, words):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = sys.stderr = os.fdopen(descriptor, "w", buffering=1)
    cli.main(words)


class Federation:
    """Runs the commands in forked processes, each with a log."""

    def __init__(self, silos, folder="f", **options):
        self.folder, self.port, self.processes = Path(folder), options.pop("port", None) or free_port(), []
        fed.init(folder, silos, port=self.port, **options)

    def _start(self, name, words, flags):
        for key, value in flags.items():
            flag = key.replace("_", "-")
            if isinstance(value, dict):
                words += [word for pair in value.items() for word in ("--set", "{}={}".format(*pair))]
            else:
                words += (
                    [f"--{'no-' * (not value)}{flag}"] if isinstance(value, bool) else [f"--{flag}", value]
                )
        process = in_background(_logged, f"{self.folder}-{name}.log", ["fed", *map(str, words)])
        process.name = name
        self.processes.append(process)
        return process

    def serve(self, task, **flags):
        return self._start("coordinator", ["serve", self.folder, f"federations:{task}"], flags)

    def join(self, silo, task, **flags):
        words = ["join", self.invite(silo), f"federations:{task}"]
        return self._start(silo, words, {"output_dir": f"{self.folder}-{silo}"} | flags)

    def invite(self, silo):
        return self.folder / "invites" / f"{silo}.json"

    def change_invite(self, silo, **changes):
        self.invite(silo).write_text(json.dumps(json.loads(self.invite(silo).read_text()) | changes))

    def transport(self, silo, folder=None):
        """For a test that speaks as a silo itself."""
        self.wait_for("Status page")
        return HttpsTransport(
            membership.read_invite(self.invite(silo)), Path(folder or f"{self.folder}-{silo}")
        )

    def log(self, name="coordinator"):
        path = Path(f"{self.folder}-{name}.log")
        return path.read_text() if path.exists() else ""

    def wait_for(self, text, name="coordinator"):
        try:
            wait_until(lambda: text in self.log(name))
        except AssertionError:
            raise AssertionError(f"no {text!r} in:\n{self.log(name)}") from None

    def exit_code(self, process):
        process.join(120)
        assert "Traceback" not in self.log(process.name), self.log(process.name)
        self.processes.remove(process) if process.exitcode is not None else None
        return process.exitcode

    def kill(self, process):
        process.kill()
        self.exit_code(process)

    def finish(self):
        wait_until(lambda: any(codes := [each.exitcode for each in self.processes]) or None not in codes, 200)
        for process in sorted(self.processes, key=lambda each: not each.exitcode):
            assert self.exit_code(process) == 0, self.log(process.name)
        return final_weights(self.folder)

    def rounds(self):
        return lines(self.folder, "train") if (self.folder / "metrics.jsonl").exists() else []

    def audit(self, event):
        every = map(json.loads, (self.folder / "audit.jsonl").read_text().splitlines())
        return [line for line in every if line["event"] == event]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def next_instruction(transport, wanted):
    while True:
        with contextlib.suppress(Unreachable):
            if (instruction := transport.ask("order", {"phase": "waiting"}))["do"] == wanted:
                return instruction
            if instruction["do"] == "score":
                transport.ask("score", {"model": instruction["model"], "figures": None})


def passing(name):
    """Count one more pass of this name, and stay in it while a file named after its number exists."""
    with Path(f"{name}.passes").open("a") as file:
        file.write(".")
    while Path(f"{name}.hold-{passes(name)}").exists():
        time.sleep(0.01)


def passes(name):
    return len(path.read_text()) if (path := Path(f"{name}.passes")).exists() else 0


class Site(Masked):
    """Each site has data of its own."""

    def __init__(self, site: int = 0, samples: int = 8, noisy: bool = False, watched: str = ""):
        super().__init__(samples, dropout=0.3 * noisy, batch_norm=noisy)
        self.site, self.watched = site, watched

    def dataset(self, split):
        return TensorDataset(
            *tensors(self.samples if split == "train" else 3 + self.site, 10 * self.site + len(split))
        )

    def loss(self, output, batch):
        if self.watched and torch.is_grad_enabled():
            passing(self.watched)
        return super().loss(output, batch)

    def splits(self, model):
        return oarlock.Splits(tensor={"*.up": "column", "*.down": "row"})


class Adder(fed.ArraySilo):
    """Adds `step` to every value, or in round 1 makes one kind of mistake."""

    def __init__(
        self,
        step: float = 1,
        count: float = 1,
        fault: str = "",
        size: int = 4,
        watched: str = "",
        pause: float = 0,
    ):
        self.step, self.count, self.fault, self.size, self.watched, self.pause = (
            step,
            count,
            fault,
            size,
            watched,
            pause,
        )

    def arrays(self):
        return {"w": np.zeros((2, 2)), "long": np.arange(self.size, dtype=np.float32)}

    def train(self, arrays, round):
        if self.watched:
            passing(self.watched)
        time.sleep(self.pause)
        faults = {
            "nan": np.full((2, 2), np.nan),
            "shape": np.ones(1),
            "dtype": np.ones((2, 2), np.float32),
            "huge": np.full((2, 2), 1e30),
        }
        fault = self.fault if round.number == 1 else ""
        trained = arrays | {"w": faults.get(fault, arrays["w"] + self.step)}
        return trained, 1e15 if fault == "count" else self.count, {"loss": self.step}


def plain_federation(
    sites, rounds, algorithm="fedavg", steps=None, weighting="size", make_optimizer=None, mu=0.5
):
    """Each algorithm as its paper writes it, in float64, on batches of 4 in order. The outer rates are the defaults."""
    torch.manual_seed(0)
    model = sites[0].model().double()
    weights = {name: each.detach().clone() for name, each in model.named_parameters()}

    def zeros():
        return {name: torch.zeros_like(each) for name, each in weights.items()}

    make_optimizer = make_optimizer or (lambda model: torch.optim.SGD(model.parameters(), 0.1))
    first, second, control, own = zeros(), zeros(), zeros(), [zeros() for _ in sites]
    optimizers, taken = [make_optimizer(model) for _ in sites], [0] * len(sites)
    for _ in range(rounds):
        changes, sizes, lengths = [], [], []
        for place, site in enumerate(sites):
            model.load_state_dict(weights)
            optimizer = optimizers[place] if algorithm == "diloco" else make_optimizer(model)
            batches = list(zip(*(each.split(4) for each in site.dataset("train").tensors), strict=True))
            count, counted = steps or len(batches), 0
            for step in range(taken[place], taken[place] + count):
                batch = batches[step % len(batches)]
                mean = site.loss(model(batch[0]), batch)
                loss, counted = mean.total / mean.count, counted + int(mean.count)
                for name, each in model.named_parameters():
                    if algorithm == "fedprox":
                        loss = loss + mu / 2 * (each - weights[name]).square().sum()
                    if algorithm == "scaffold":
                        loss = loss + (each * (control[name] - own[place][name])).sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            taken[place] += count
            changes.append({name: each.detach() - weights[name] for name, each in model.named_parameters()})
            sizes.append({"size": site.samples, "counted": counted, "uniform": 1}[weighting])
            rho = optimizer.defaults.get("momentum", 0)
            lengths.append((count - rho * (1 - rho**count) / (1 - rho)) / (1 - rho))
            for name in weights:
                own[place][name] = own[place][name] - control[name] - changes[-1][name] / (0.1 * lengths[-1])
        shares = [size / sum(sizes) for size in sizes]
        for name in weights:
            control[name] = sum(share * each[name] for share, each in zip(shares, own, strict=True))
            delta = sum(share * change[name] for share, change in zip(shares, changes, strict=True))
            if algorithm == "fednova":
                triples = list(zip(shares, changes, lengths, strict=True))
                delta = sum(p * a for p, _, a in triples) * sum(
                    p * change[name] / a for p, change, a in triples
                )
            elif algorithm in ("fedavgm", "diloco"):
                first[name] = 0.9 * first[name] + delta
                delta = first[name] if algorithm == "fedavgm" else 0.7 * (delta + 0.9 * first[name])
            elif algorithm in ("fedadam", "fedyogi"):
                first[name] = 0.9 * first[name] + 0.1 * delta
                if algorithm == "fedadam":
                    second[name] = 0.99 * second[name] + 0.01 * delta**2
                else:
                    second[name] = second[name] - 0.01 * delta**2 * torch.sign(second[name] - delta**2)
                delta = 0.01 * first[name] / (second[name].sqrt() + 1e-3)
            weights[name] = weights[name] + delta
    return weights


class Drawn(fed.ArraySilo):
    """Adds seeded noise to one long array, and counts."""

    def __init__(self, site: int = 0, gain: float = 1, size: int = 140_000):
        self.site, self.gain, self.size = site, gain, size

    def arrays(self):
        return {"w": np.zeros(self.size, np.float32), "count": np.zeros(1, np.int64)}

    def train(self, arrays, round):
        change = np.random.default_rng(self.site).normal(0, 0.5, self.size).astype(np.float32)
        trained = {"w": arrays["w"] + np.float32(self.gain) * change, "count": arrays["count"] + 3}
        return trained, 60_000 + self.site, {"loss": self.site}


class Classes(Masked):
    """One label a sample, in float64."""

    def __init__(self, samples: int = 24):
        super().__init__(samples)

    def model(self):
        return super().model().double()

    def dataset(self, split):
        inputs, labels = super().dataset(split).tensors
        return TensorDataset(inputs, labels[:, 0])

    def loss(self, output, batch):
        return torch.nn.functional.cross_entropy(output, batch[1])

    def metrics(self, output, batch):
        return {}


def flat_file(path, **tensors):
    Path(path).parent.mkdir(exist_ok=True)
    save_file(tensors, path)
    return FlatFile(Path(path))


class Peaking(fed.ArraySilo):
    """`w` counts the rounds, and `own` this silo's steps. The loss is least where `w` is `peak`."""

    def __init__(self, peak: float = 2, step: float = 1, watched: str = "", slow_score: float = 0):
        self.peak, self.step, self.watched, self.slow_score = peak, step, watched, slow_score

    def arrays(self):
        return {"w": np.zeros(1), "own": np.zeros(1)}

    def train(self, arrays, round):
        if self.watched:
            passing(self.watched)
        return {"w": arrays["w"] + 1, "own": arrays["own"] + self.step}, 1

    def score(self, arrays):
        time.sleep(self.slow_score)
        return {"loss": float(arrays["w"][0] - self.peak) ** 2, "own": float(arrays["own"][0])}, 10


SITES = {"a": 0, "b": 1}


class Named(Site):
    def __init__(self, silo: str = "a", norm: bool = False):
        super().__init__(SITES[silo], samples=8 + 4 * SITES[silo])
        self.batch_norm = norm

    def contract(self):
        return oarlock.Contract(arguments=["norm"])


class FedDyn(fed.Strategy):
    state_names = local_state_names = ("drift",)
    alpha = 0.3

    def local_gradient(self, name, gradient, change, state):
        return gradient - state["drift"] + self.alpha * change

    def local_update(self, name, change, state):
        state["drift"] -= self.alpha * change
        return 0.9 * change

    def step(self, name, change, state):
        state["drift"] -= self.alpha * change
        return change - state["drift"] / self.alpha


class Labelled(Classes):
    """Its data set names its classes, as an ImageFolder does. The coordinator has none."""

    def __init__(self, names: str = "", columns: str = "", smoothing: float = 0):
        super().__init__(8)
        self.names, self.columns = names, columns

    def model(self):
        return torch.nn.Linear(6, 3).double()

    def dataset(self, split):
        if not self.names:
            return None
        dataset = super().dataset(split)
        dataset.classes = self.names.split(",")
        return dataset

    def contract(self):
        return oarlock.Contract(
            columns=self.columns.split(",") if self.columns else None, arguments=["smoothing"]
        )

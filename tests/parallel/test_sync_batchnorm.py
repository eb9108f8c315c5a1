from dataclasses import replace

import pytest
import torch
from harness import difference, on_ranks, run_engine
from torch import nn
from torch.utils.data import TensorDataset
from toys import Masked, plain_loop, sgd, tensors

import oarlock
from oarlock import cli
from oarlock.parallel import mesh

RECIPE = {"precision": "fp64", "batch_size": 10, "lr": 0.1, "shuffle": False, "epochs": 2}


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


class Normed(Masked):
    """13 samples on 3 ranks: micro-batches of 4, 4 and 2; then 3 and two dummies. Their means lie far apart."""

    def __init__(self, last=nn.BatchNorm1d):
        super().__init__(13)
        self.last = last

    def model(self):
        stem = [nn.BatchNorm1d(6, affine=False), nn.Linear(6, 8), nn.Unflatten(1, (2, 2, 2)), Activated(2)]
        blocks = [nn.Sequential(nn.Linear(8, 8), self.last(8, momentum=None), nn.Tanh()) for _ in range(2)]
        return nn.Sequential(*stem, nn.Flatten(), *blocks, nn.Linear(8, 12))

    def dataset(self, split):
        inputs, labels = tensors(self.samples, 1)
        return TensorDataset(inputs + 10 * (torch.arange(self.samples) // 4)[:, None], labels)


class TorchsOwn(Normed):
    def model(self):
        model = super().model()
        return nn.Sequential(model[1], *nn.SyncBatchNorm.convert_sync_batchnorm(model[5:]))


class ItsPlainTwin(Normed):
    def model(self):
        model = super().model()
        return nn.Sequential(model[1], *model[5:])


def test_sync_batch_norm_on_unequal_batches_is_that_of_the_joined_batch():
    variants = [{}, {"layout": "zero=3"}, {"activation_checkpointing": True}, {"precision": "fp32"}]

    def work():
        found = [run_engine(Normed(), sync_batch_norm=True, **RECIPE | each)[0] for each in variants]
        half = run_engine(Normed(), sync_batch_norm=True, **RECIPE | {"precision": "bf16", "epochs": 1})[1]
        return *found, run_engine(TorchsOwn(), **RECIPE)[0], run_engine(Normed(), **RECIPE)[0], half

    *exact, single, torchs_own, unsynchronised, half = on_ranks(3, work)[0]
    expected, steps = plain_loop(Normed(), 10, 2, sgd())
    assert all(difference(each, expected) < 1e-9 for each in exact)
    assert difference(single, expected) < 2e-3 and difference(unsynchronised, expected) > 0.1
    assert difference(torchs_own, plain_loop(ItsPlainTwin(), 10, 2, sgd())[0]) < 1e-9
    assert abs(half[0]["loss"] - steps[0][0]) < 0.05


@pytest.mark.long
def test_verify_shows_it_under_a_pipeline_too(capfd):
    assert (
        cli.run(["verify", "toys:Noisy", "--layout=dp=2,pp=2", "--sync-batch-norm", "--batch-size=10"]) == 0
    )
    assert "gives the one-process result" in capfd.readouterr().out


class Forked(Normed):
    def forward(self, model, batch):
        return model[int(oarlock.comm.rank() > 0) :](batch[0])


def test_ranks_in_different_layers_get_an_error_and_compiled_code_can_gather():
    def work():
        with pytest.raises(oarlock.BadInput, match="different synchronised BatchNorm layers"):
            run_engine(Forked(), sync_batch_norm=True, shared_memory=False, **RECIPE)
        gather = torch.compile(lambda x: oarlock.comm.all_gather(2 * x) + 1, backend="eager")
        return gather(torch.ones(1)).tolist()

    assert on_ranks(2, work) == [[3, 3], [3, 3]]


def test_the_calls_of_cudas_kernels_fit_their_formulas(monkeypatch):
    """The kernels exist only for CUDA, so these stand in for them. tests/gpu/ runs the real ones."""

    def summed(values):
        return values.transpose(0, 1).flatten(1).sum(1)

    def spread(like, *vectors):
        return (each.view(-1, *[1] * (like.ndim - 2)) for each in vectors)

    def stats(x, eps):
        variance, mean = torch.var_mean(x.transpose(0, 1).flatten(1), 1, correction=0)
        return mean, (variance + eps).rsqrt()

    def reduce(dy, x, mean, inverse, *_):
        along = summed(dy * (x - next(spread(x, mean))))
        return summed(dy), along, along * inverse, summed(dy)

    def elemt(dy, x, *vectors):
        mean, inverse, weight, level, along, count = spread(x, *vectors)
        return (dy - level / count - (x - mean) * inverse**2 * along / count) * weight * inverse

    for name, formula in [("stats", stats), ("backward_reduce", reduce), ("backward_elemt", elemt)]:
        monkeypatch.setattr(torch, f"batch_norm_{name}", formula)
    monkeypatch.setattr(mesh, "CPU_POLICY", replace(mesh.CPU_POLICY, experimental=True))
    weights = on_ranks(3, lambda: run_engine(Normed(), sync_batch_norm=True, **RECIPE)[0])[0]
    assert difference(weights, plain_loop(Normed(), 10, 2, sgd())[0]) < 1e-9

"""Tasks that use collectives, against one process that sees the whole batch."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import difference, on_ranks, run_engine
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from toys import Regression

from oarlock import comm

Contrastive = runpy.run_path(str(Path(__file__).parents[3] / "examples/contrastive.py"))["Contrastive"]
BATCH, LR = 7, 0.5


@pytest.mark.parametrize(("ranks", "samples"), [(2, 15), (3, 16)])
def test_the_gradient_on_any_number_of_ranks_is_that_of_the_whole_batch(ranks, samples):
    """Batches of 7 give the ranks unequal rows, and the short last one leaves a rank without any."""
    tops, bottoms = (half[:samples].double() for half in Contrastive().dataset("train").tensors)

    class Few(Contrastive):
        def dataset(self, split):
            return TensorDataset(tops, bottoms)

        def defaults(self):
            return {}

    torch.manual_seed(0)
    model, norms = Few().model().double(), []
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for batch in zip(tops.split(BATCH), bottoms.split(BATCH), strict=True):
        upper, lower = model(*batch)
        scores, partners = upper @ lower.T, torch.arange(len(upper))
        optimizer.zero_grad()
        ((F.cross_entropy(scores, partners) + F.cross_entropy(scores.T, partners)) / 2).backward()
        norms.append(float(torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])))
        optimizer.step()

    settings = {"precision": "fp64", "batch_size": BATCH, "epochs": 1, "shuffle": False, "optimizer": "sgd"}
    weights, reports = on_ranks(ranks, lambda: run_engine(Few(), lr=LR, momentum=0, **settings))[0]
    assert [report["grad_norm"] for report in reports] == pytest.approx(norms, abs=1e-12)
    assert difference(weights, model.state_dict()) < 1e-12


def test_a_dummy_micro_batch_is_left_out_of_a_group_that_the_task_names():
    class Centred(Regression):
        def loss(self, output, batch):
            group = dist.group.WORLD
            total, count = comm.all_reduce((output.sum(0), torch.tensor(len(output))), group=group)
            return super().loss(output - total / count, batch)

    settings = {"precision": "fp64", "batch_size": 6, "lr": 0.1}
    weights, _ = on_ranks(3, lambda: run_engine(Centred(7), layout="zero=3", **settings))[0]
    assert difference(weights, run_engine(Centred(7), **settings)[0]) < 1e-12

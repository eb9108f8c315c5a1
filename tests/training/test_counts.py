"""A scalar loss over masked tokens weighs each token alike, however the batch is cut."""

import pytest
import torch
from harness import difference, on_ranks, run_engine
from language_models import Language
from torch.nn import functional as F
from toys import Masked, plain_loop, sgd

import oarlock

RECIPE = {"batch_size": 8, "epochs": 1, "lr": 0.1, "shuffle": False, "precision": "fp64"}


class OwnLoss(Language):
    """The model computes the loss, from labels that it shifts itself."""

    def collate(self, samples):
        batch = super().collate(samples)
        return batch | {"labels": batch["input_ids"].masked_fill(batch["labels"] < 0, -100)}

    def inputs(self, batch):
        return batch

    def loss(self, output, batch):
        return output.loss

    def metrics(self, output, batch):
        return {}


class OnDemand(OwnLoss):
    logits_on_demand = True


def test_a_hugging_face_models_own_loss_is_the_whole_batchs_in_any_layout():
    task, cases = (
        OwnLoss("gpt2", num_hidden_layers=2),
        [(OwnLoss, "dp=2"), (OwnLoss, "pp=2"), (OnDemand, "zero=3")],
    )
    weights, steps = plain_loop(task, 8, 1, sgd())

    def work():
        return [
            run_engine(kind("gpt2", num_hidden_layers=2), layout=layout, micro_batch_size=2, **RECIPE)
            for kind, layout in cases
        ]

    for ours, reports in on_ranks(2, work)[0]:
        # transformers computes its loss in float32.
        assert difference(ours, weights) < 1e-6
        assert [(each["loss"], each["grad_norm"]) for each in reports] == [
            pytest.approx(each) for each in steps
        ]
    with oarlock.Engine(task, micro_batch_size=2, **RECIPE) as engine:
        whole = engine.model(**task.collate(task.dataset("val"))).loss.item()
        assert engine.evaluate().loss == pytest.approx(whole)


class Scalar(Masked):
    def __init__(self, loss):
        super().__init__()
        self.of = loss

    def dataset(self, split):
        (data := super().dataset(split)).tensors[1][3:6] = -100
        return data

    def loss(self, output, batch):
        return self.of(output.view(-1, 3), batch[1].flatten())


def _each(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


@pytest.mark.unit
@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, labels: torch.nn.CrossEntropyLoss()(logits, labels) / 2,
        lambda logits, labels: F.nll_loss(logits.log_softmax(1), labels.clamp(-1), ignore_index=-1),
        lambda logits, labels: _each(logits, labels)[labels >= 0].mean(),
        lambda logits, labels: _each(logits, labels).sum() / (labels >= 0).sum().clamp(min=1),
        lambda logits, labels: _each(logits, labels).sum() / max((labels >= 0).sum().item(), 1),
        lambda logits, labels: _each(logits, labels).sum() / max(1, int((labels >= 0).sum())),
        lambda logits, labels: (
            (kept := _each(logits, labels)[labels >= 0]).sum() / len(kept)
            if (labels >= 0).any()
            else 0 * logits.sum()
        ),
        lambda logits, labels: _each(logits, labels)[torch.where(labels >= 0)].mean(),
        lambda logits, labels: _each(logits, labels).masked_fill(labels < 0, torch.nan).nanmean(),
        # A selection that is written back leaves a mean over the samples.
        lambda logits, labels: logits.index_put((labels != 0,), 2 * logits[labels != 0]).square().mean(),
    ],
)
def test_a_count_is_found_however_the_mean_is_written(loss, capsys):
    ours, _ = run_engine(Scalar(loss), micro_batch_size=3, **RECIPE)
    assert difference(ours, plain_loop(Scalar(loss), 8, 1, sgd())[0]) < 1e-12
    assert "Mean" not in capsys.readouterr().err


@pytest.mark.unit
@pytest.mark.parametrize("micro_batch_size", [4, 8])
def test_a_hidden_count_is_remarked_on_where_it_matters(micro_batch_size, capsys):
    task = Scalar(lambda logits, labels: F.cross_entropy(logits, labels) + logits.square().mean())
    run_engine(task, micro_batch_size=micro_batch_size, **RECIPE)
    assert ("Mean(" in capsys.readouterr().err) == (micro_batch_size < 8)


@pytest.mark.unit
def test_the_backward_pass_of_a_whole_batch_has_a_plain_loops_scale():
    def loss(logits, labels):
        logits.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        return F.cross_entropy(logits, labels)

    assert difference(run_engine(Scalar(loss), **RECIPE)[0], plain_loop(Scalar(loss), 8, 1, sgd())[0]) < 1e-12

"""Pooled metrics are those of one process on all the silos' samples, and say whom they leave out."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sklearn

from oarlock import metrics, tallies
from oarlock.federation.metrics import NOT_METRICS, format_metrics, pooled
from oarlock.federation.protocol import Metrics

pytestmark = pytest.mark.unit


def scored(logits, labels, with_tallies=True):
    whole = {"auc": metrics.auc(logits, labels), "f1": metrics.f1(logits, labels)}
    return Metrics(
        samples=len(labels),
        means={"loss": 1} | {name: each.function(*each.tensors) for name, each in whole.items()},
        counts={"loss": len(labels)},
        tallies={
            name: tallies.of(each.function, each.tensors) for name, each in whole.items() if with_tallies
        },
    )


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.sampled_from([1, 2, 4]), st.sampled_from([0.001, 1, 10]), st.integers(2, 5))
def test_auc_and_f1_are_scikit_learns_on_all_samples_though_a_silo_has_one_class(seed, outputs, scale, silos):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(max(2, outputs), (300,), generator=generator)
    labels[:60] = 0
    signal = torch.eye(outputs)[labels] if outputs > 1 else labels[:, None]
    logits = (signal + torch.randn(300, outputs, generator=generator, dtype=torch.float64)) * scale - 3
    parts = zip(
        logits.tensor_split([60, *range(100, 300, 250 // silos)]),
        labels.tensor_split([60, *range(100, 300, 250 // silos)]),
        strict=True,
    )
    line = pooled({str(place): scored(*part) for place, part in enumerate(parts)})
    chances = logits.softmax(1) if outputs > 2 else logits[:, -1] - logits[:, 0] * (outputs == 2)
    predicted = logits.argmax(1) if outputs > 1 else logits[:, 0] > 0
    assert line["auc"] == pytest.approx(sklearn.roc_auc_score(labels, chances, multi_class="ovr"), abs=1e-3)
    assert line["f1"] == pytest.approx(
        sklearn.f1_score(labels, predicted, average="macro" if outputs > 2 else "binary")
    )
    assert not line.keys() & {"without", "averaged"}


def test_silos_that_rank_well_on_different_scales_do_not_pool_to_their_mean():
    labels = torch.tensor([0, 1])
    low, high = torch.tensor([-3.0, -2.0]), torch.tensor([2.0, 3.0])
    assert pooled({"a": scored(low, labels), "b": scored(high, labels)})["auc"] == 0.75
    withheld = pooled({"a": scored(low, labels), "b": scored(high, labels, with_tallies=False)})
    assert (withheld["auc"], withheld["averaged"]) == (1, ["auc", "f1"])
    assert "auc 1 (mean of the silos')" in format_metrics(withheld)


def test_coarser_bins_hold_the_least_count_and_still_give_the_auc():
    torch.manual_seed(0)
    labels = torch.arange(6000) % 2
    whole = scored(labels + torch.randn(6000), labels)
    assert len(whole.tallies["auc"].counts) <= 1024
    coarse = tallies.coarsened("auc", whole.tallies["auc"].counts, 50)
    assert min(coarse.values()) >= 50 and sum(coarse.values()) == 6000
    assert tallies.value("auc", coarse) == pytest.approx(whole.means["auc"], abs=2e-4)
    assert tallies.coarsened("auc", {"1 0 5 6": 20, "1 1 7 8": 2}, 5) is None


def test_a_silo_with_a_nan_is_left_out_by_name():
    line = pooled(
        {name: Metrics(samples=2, means={"loss": loss}) for name, loss in [("a", math.nan), ("b", 3)]}
    )
    assert format_metrics(line) == "loss 3 (not finite at a, and left out)"


def test_perplexity_is_that_of_the_pooled_loss_and_counts_that_make_no_sense_are_not_used():
    def silo(loss, kind="perplexity"):
        tally = {"kind": kind, "counts": {"loss": 10 * loss, "tokens": 10}}
        return Metrics(
            samples=1,
            means={"perplexity": math.exp(loss)},
            counts={"loss": 10},
            tallies={"perplexity": tally},
        )

    assert pooled({"a": silo(1), "b": silo(3)})["perplexity"] == pytest.approx(math.exp(2))
    assert pooled({"a": silo(1, "auc"), "b": silo(3, "auc")})["averaged"] == ["perplexity"]


def test_a_metric_that_is_named_like_a_lines_own_key_does_not_vanish():
    line = pooled({"a": Metrics(samples=2, means=dict.fromkeys(NOT_METRICS, 7.0))})
    assert {line[f"task_{name}"] for name in NOT_METRICS} == {7} and line["samples"] == 2

import math

import pytest
import torch
from harness import on_ranks
from sklearn import metrics as sklearn
from toys import Regression

import oarlock
from oarlock import metrics
from oarlock.federation.metrics import pooled
from oarlock.federation.protocol import Metrics


def value(metric):
    if isinstance(metric, oarlock.Mean):
        return float(metric.total) / float(metric.count)
    return metric.function(*metric.tensors)


def drawn(classes, labelled):
    """Logits with many ties, and labels of only the first classes."""
    random = torch.Generator().manual_seed(classes + labelled)
    rows = torch.randn(12, classes, generator=random, dtype=torch.float64)
    return rows[torch.randint(12, [90], generator=random)], torch.randint(labelled, [90], generator=random)


@pytest.mark.unit
@pytest.mark.parametrize(("classes", "labelled"), [(2, 2), (3, 3), (7, 4), (20, 2)])
def test_figures_are_scikit_learns_with_ties_and_missing_classes(classes, labelled):
    logits, labels = drawn(classes, labelled)
    predicted, scores = logits.argmax(1), logits.softmax(1)
    areas = [sklearn.roc_auc_score(labels == each, scores[:, each]) for each in range(labelled)]
    due = [
        sklearn.accuracy_score(labels, predicted),
        sklearn.f1_score(labels, predicted, average="binary" if classes == 2 else "macro"),
        sum(areas) / labelled,
    ]
    padded = (
        torch.cat([logits, logits]).view(4, -1, classes),
        torch.cat([labels, labels * 0 - 100]).view(4, -1),
    )
    forms = [(logits, labels), (scores, labels), padded]
    if classes == 2:
        margin = logits[:, 1] - logits[:, 0]
        forms += [(margin, labels.bool()), (margin[:, None], labels[:, None].float())]
    for form in forms:
        ours = [value(metric(*form)) for metric in (metrics.accuracy, metrics.f1, metrics.auc)]
        assert ours == pytest.approx(due, abs=1e-12)


@pytest.mark.unit
def test_one_class_has_no_auc_and_no_positives_have_an_f1_of_zero():
    logits, labels = torch.tensor([[1.0, 0], [2, 0]]), torch.tensor([0, 0])
    assert math.isnan(value(metrics.auc(logits, labels)))
    assert value(metrics.f1(logits, labels)) == 0


@pytest.mark.unit
@pytest.mark.parametrize(
    ("labels", "complaint"),
    [(torch.eye(3), "class's number"), (torch.tensor([1, 2, 3]), "label 3"), (["a"] * 3, "and list")],
)
def test_labels_that_are_no_classes_are_refused(labels, complaint):
    with pytest.raises(oarlock.BadInput, match=complaint):
        value(metrics.auc(torch.eye(3), labels))


class Words(Regression):
    def __init__(self, second="length"):
        super().__init__(5)
        self.second = second

    def dataset(self, split):
        return [(torch.tensor([float(index)]), "é" * index) for index in range(5)]

    def loss(self, output, batch):
        return output.mean()

    def metrics(self, output, batch):
        def figures(words, numbers):
            return {
                "in_order": words == ["é" * int(each) for each in sorted(numbers)],
                self.second: len("".join(words)),
                "auc": metrics.auc(numbers, numbers > 2),
            }

        return {"words": oarlock.WholeSet(figures, batch[1], batch[0][:, 0]), "one": 1.0}


def scored(task):
    with oarlock.Engine(task, batch_size=3) as engine:
        return engine.evaluate().metrics


def test_a_whole_set_takes_strings_and_gives_several_figures_on_any_ranks():
    assert on_ranks(2, lambda: scored(Words())) == [{"one": 1, "in_order": 1, "length": 10, "auc": 1}] * 2


@pytest.mark.unit
def test_a_figure_cannot_take_another_metrics_name():
    with pytest.raises(oarlock.BadInput, match="words reports one, and so does another"):
        scored(Words("one"))


@pytest.mark.unit
def test_a_silo_with_one_class_is_left_out_of_the_pooled_auc():
    def silo(loss, auc):
        return Metrics(samples=2, means={"loss": loss, "auc": auc}, counts={"loss": 2})

    assert pooled({"a": silo(1, math.nan), "b": silo(3, 0.75)}) == {
        "loss": 2,
        "samples": 4,
        "auc": 0.75,
        "without": {"auc": ["a"]},
    }

import pytest
import torch
from harness import lines, on_ranks
from torch import nn
from torch.utils.data import TensorDataset
from toys import Regression

import oarlock


def auc(scores, labels):
    return (scores[labels == 1][:, None] > scores[labels == 0][None]).double().mean()


class FirstIsWrong(Regression):
    def dataset(self, split):
        return TensorDataset(torch.arange(float(self.samples))[:, None], torch.arange(self.samples) % 2)

    def loss(self, output, batch):
        return output.mean()

    def metrics(self, output, batch):
        return {
            "accuracy": oarlock.Mean((output > 0).sum(), len(output)),
            "in_order": oarlock.WholeSet(
                lambda rows: rows.flatten().tolist() == list(range(self.samples)), output
            ),
            "auc": oarlock.WholeSet(auc, output[:, 0], batch[1]),
            **({"large": output.mean()} if output.min() > 3 else {}),
        }


def scored(samples, **settings):
    with oarlock.Engine(FirstIsWrong(samples), **settings) as engine:
        return engine.evaluate().as_dict()


@pytest.mark.parametrize("shared_memory", [True, False])
def test_each_sample_counts_once_and_whole_set_metrics_see_them_in_order(shared_memory):
    def work():
        return [scored(5, batch_size=size, shared_memory=shared_memory, drop_last=True) for size in (2, 4, 5)]

    first, second = on_ranks(2, work)
    assert first == second
    for report in first:
        assert (report["samples"], report["accuracy"], report["loss"]) == (5, 0.8, 2)
        assert (report["in_order"], report["auc"]) == (1, 0.5)
    assert first[0]["large"] == 4


def test_one_sample_on_three_ranks():
    for report in on_ranks(3, lambda: scored(1)):
        assert (report["samples"], report["accuracy"], report["in_order"]) == (1, 0, 1)


@pytest.mark.unit
def test_evaluation_runs_in_eval_mode_and_gives_each_module_its_mode_back():
    class Task(FirstIsWrong):
        def model(self):
            return nn.Sequential(super().model(), nn.Dropout(0.9), nn.BatchNorm1d(1).eval())

    with oarlock.Engine(Task(5)) as engine:
        assert engine.evaluate().metrics["accuracy"] == 0.8
        assert [module.training for module in engine.model] == [True, True, False]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("metrics", "complaint"),
    [({"loss": 1.0}, "rename it"), ({"rows": torch.ones(2)}, r"shape \[2\]"), (0.5, "dict of names")],
)
def test_metrics_of_the_wrong_kind_are_refused(metrics, complaint):
    class Task(FirstIsWrong):
        def metrics(self, output, batch):
            return metrics

    with pytest.raises(oarlock.BadInput, match=complaint), oarlock.Engine(Task()) as engine:
        engine.evaluate()


@pytest.mark.unit
def test_a_best_metric_that_counted_nothing_is_not_an_improvement():
    class Task(FirstIsWrong):
        def metrics(self, output, batch):
            return {"precision": oarlock.Mean(0, 0)}

    run = oarlock.train(Task(), best_metric="precision:max").output_dir
    assert [line["precision"] for line in lines(run)] == [None, None]
    assert not (run / "best.safetensors").exists()

"""The hooks around a LightningModule's validation, against Lightning's own Trainer."""

import pytest
import torch
from compat.test_lightning import by_lightning, by_oarlock, loader, module, plateau
from harness import difference, final_weights
from torch.nn import functional as F

import oarlock
from oarlock import fed
from oarlock.compat.lightning import LightningTask

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.filterwarnings("ignore")]


class Habits:
    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1]) * (1 + self.total)

    def on_validation_epoch_start(self):
        self.right = 0

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.losses.append(F.cross_entropy(logits, batch[1]) + batch_idx)
        self.right += (logits.argmax(1) == batch[1]).sum()
        self.group.update(logits, batch[1])
        self.auc(logits, batch[1])
        self.log_dict({"auc": self.auc, "logit": logits.mean()})

    def on_validation_epoch_end(self):
        loss = torch.stack(self.losses).mean()
        self.total += float(loss) / 10
        self.log_dict({"val_loss": loss, "right": self.right.float(), "twice": 2 * self.auc.compute()})
        self.log_dict(self.group.compute())
        self.log("probe", self(torch.ones(1, 4, dtype=torch.float64)).sum())
        self.group.reset()
        self.losses.clear()


def with_habits(**members):
    habits = {name: each for name, each in vars(Habits).items() if not name.startswith("_")}
    lit = module(plateau, **habits | members)
    lit.losses, lit.total = [], 0.0
    return lit


@pytest.mark.parametrize(
    "settings",
    [
        {"micro_batch_size": 3, "best_metric": "val_loss:min"},
        {"nproc": 2},
        {"layout": "dp=2,zero=3"},
        {"towers": "cpu,cpu"},
    ],
)
def test_hooks_see_the_whole_set_and_a_resume_has_what_they_changed(settings):
    weights, figures = by_lightning(with_habits())
    by_oarlock(with_habits(), epochs=1, output_dir="run", **settings)
    ours, result = by_oarlock(with_habits(), output_dir="run", resume=True, **settings)
    assert difference(ours, weights) < 1e-12
    assert result.validation.metrics == pytest.approx(figures, abs=1e-6)
    assert (result.validation.loss, result.validation.samples) == (pytest.approx(figures["val_loss"]), 17)


def test_a_loss_that_is_a_torchmetrics_object_steps_the_plateau():
    from torchmetrics import MeanMetric

    def validation_step(self, batch):
        self.mean(F.cross_entropy(self(batch[0]), batch[1]), len(batch[1]))
        self.log("val_loss", self.mean)

    def lit():
        made = module(plateau, validation_step=validation_step)
        made.mean = MeanMetric()
        return made

    assert difference(by_oarlock(lit())[0], by_lightning(lit())[0]) < 1e-12


def test_a_hook_that_reads_one_ranks_training_or_changes_a_buffer_is_refused():
    def training_step(self, batch):
        self.losses.append((loss := F.cross_entropy(self(batch[0]), batch[1])).detach())
        return loss

    with pytest.raises(oarlock.BadInput, match="logs another val_loss on each rank"):
        by_oarlock(with_habits(training_step=training_step), nproc=2)
    lit = module(on_validation_epoch_end=lambda self: self.best.add_(1))
    lit.register_buffer("best", torch.zeros(()))
    with pytest.raises(oarlock.BadInput, match="changes the buffer best"):
        by_oarlock(lit)


def test_a_silo_reports_what_a_hook_logs():
    def end(self):
        self.log("fixed", 3.0)

    class Hooked(LightningTask):
        def __init__(self):
            super().__init__(module(on_validation_epoch_end=end), loader(23), loader(17))

    result = fed.simulate(Hooked, silos=2, rounds=1, output_dir="study")
    assert result.validation.metrics["fixed"] == 3 and final_weights("study")

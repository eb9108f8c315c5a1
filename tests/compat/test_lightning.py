"""LightningModules through the adapter, against Lightning's own Trainer."""

import importlib.util
import json
import sys

import pytest
import torch
from harness import difference, final_weights, lines
from manual import ROOT, blocks
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as rates
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, default_collate

import oarlock
from oarlock import cli, fed
from oarlock.compat.lightning import LightningTask

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
if not importlib.util.find_spec("lightning"):
    pytest.skip("needs lightning", allow_module_level=True)
EXAMPLE = f"{ROOT}/examples/lightning_module.py"


def loader(count, **options):
    generator = torch.Generator().manual_seed(count)
    inputs = torch.randn(count, 4, generator=generator, dtype=torch.float64)
    return DataLoader(TensorDataset(inputs, torch.randint(3, (count,), generator=generator)), 10, **options)


def module(configure=lambda self, sgd: sgd, package="lightning.pytorch", **members):
    from torchmetrics import MetricCollection, classification

    class Lit(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
            self.auc = classification.MulticlassAUROC(3)
            self.group = MetricCollection(
                [classification.MulticlassF1Score(3), classification.MulticlassRecall(3)]
            )

        def forward(self, x):
            return self.layers(x)

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(self(batch[0]), batch[1], ignore_index=0)
            self.log("seen", float(self.global_step))
            return {"loss": loss * (1 + self.current_epoch + batch_idx / 10)}

        def validation_step(self, batch, batch_idx):
            logits = self(batch[0])
            self.auc.update(logits, batch[1])
            self.group.update(logits, batch[1])
            self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "auc": self.auc})
            self.log_dict(self.group)
            self.log("largest", logits.max(), reduce_fx="max")
            self.log("when", float(self.current_epoch))

        def configure_optimizers(self):
            return configure(self, torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9))

    torch.manual_seed(0)
    return type("Lit", (Lit,), members)().double()


def by_lightning(lit, package="lightning.pytorch", epochs=3):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    # Looking for a cluster would start MPI in this process, whose later mpirun would then fail.
    alone = importlib.import_module(f"{package}.plugins.environments").LightningEnvironment()
    trainer = importlib.import_module(package).Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        precision="64-true",
        num_sanity_val_steps=0,
        plugins=[alone],
        **quiet,
    )
    trainer.fit(lit, loader(23), loader(17))
    return lit.state_dict(), {name: float(value) for name, value in trainer.callback_metrics.items()}


def by_oarlock(lit, epochs=3, **settings):
    result = oarlock.train(LightningTask(lit, loader(23), loader(17)), epochs=epochs, **settings)
    return final_weights(result.output_dir), result


def one_cycle(self, sgd):
    scheduler = rates.OneCycleLR(sgd, 0.2, total_steps=self.trainer.estimated_stepping_batches)
    return {"optimizer": sgd, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def two_schedulers(self, sgd):
    warm_up = {"scheduler": rates.LambdaLR(sgd, lambda step: step / 4), "interval": "step", "frequency": 2}
    return [sgd], [warm_up, {"scheduler": rates.StepLR(sgd, 1, 0.5), "frequency": 2}]


def plateau(self, sgd):
    scheduler = rates.ReduceLROnPlateau(sgd, patience=0, threshold=0.9)
    return {"optimizer": sgd, "lr_scheduler": scheduler, "monitor": "val_loss"}


FORMS = {
    "list": lambda self, sgd: [sgd],
    "dicts": lambda self, sgd: ({"optimizer": sgd, "lr_scheduler": rates.ExponentialLR(sgd, 0.5)},),
    "epochs": lambda self, sgd: ([sgd], [rates.CosineAnnealingLR(sgd, self.trainer.max_epochs)]),
    "steps": one_cycle,
    "frequencies": two_schedulers,
    "plateau": plateau,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_configure_optimizers_gives_lightnings_weights(form):
    assert difference(by_oarlock(module(FORMS[form]))[0], by_lightning(module(FORMS[form]))[0]) < 1e-12


@pytest.mark.parametrize(
    ("package", "settings"),
    [
        ("lightning.pytorch", {"nproc": 2, "layout": "zero=3", "micro_batch_size": 3}),
        pytest.param("pytorch_lightning", {}, marks=pytest.mark.long),
        pytest.param("pytorch_lightning", {"nproc": 3, "layout": "zero=1"}, marks=pytest.mark.long),
        pytest.param("lightning.pytorch", {"towers": "cpu,cpu"}, marks=pytest.mark.long),
    ],
)
def test_weights_and_logged_figures_are_lightnings(package, settings):
    def plain_loss(self, batch):
        self.log("seen", float(self.global_step))
        return F.cross_entropy(self(batch[0]), batch[1], ignore_index=0) * (1 + self.current_epoch)

    weights, figures = by_lightning(module(one_cycle, package, training_step=plain_loss), package)
    ours, result = by_oarlock(module(one_cycle, package, training_step=plain_loss), print_freq=1, **settings)
    assert difference(ours, weights) < 1e-12
    assert lines(result.output_dir, "train")[-1]["seen"] == figures.pop("seen") == 8
    assert result.validation.metrics == pytest.approx(figures, abs=1e-6)
    assert result.validation.loss == pytest.approx(figures["val_loss"])


def test_a_resume_within_an_epoch_goes_on_with_the_schedule_and_the_counters():
    def stop(engine, report):
        if report.step == 4:
            engine.stop()

    by_oarlock(module(FORMS["epochs"]), output_dir="run", callbacks=[stop])
    resumed, _ = by_oarlock(module(FORMS["epochs"]), output_dir="run", resume=True)
    assert difference(resumed, by_lightning(module(FORMS["epochs"]))[0]) < 1e-12


def test_the_lr_flag_scales_the_modules_schedule():
    rates_of = [
        [
            line["lr"]
            for line in lines(by_oarlock(module(one_cycle), print_freq=1, **flag)[1].output_dir, "train")
        ]
        for flag in ({}, {"lr": 0.02, "weight_decay": 0.1, "no_decay": "bias"})
    ]
    assert rates_of[1] == pytest.approx([rate / 10 for rate in rates_of[0]])


def test_each_split_keeps_its_collate_function_sampler_and_step():
    def doubled(samples):
        return [2 * default_collate(samples)[0]]

    def test_step(self, batch):
        self.log("test_loss", batch[0].mean())

    def own_loader(self):
        return loader(9, collate_fn=doubled, sampler=SubsetRandomSampler([1, 4]))

    members = {"test_step": test_step, "test_dataloader": own_loader, "predict_dataloader": own_loader}
    task, inputs = LightningTask(module(**members), loader(23)), 2 * loader(9).dataset[[1, 4]][0]
    with oarlock.Engine(task) as engine:
        assert torch.allclose(engine.predict("predict"), engine.model(inputs))
        weights = engine.export("first.safetensors")
    assert oarlock.evaluate(task, weights, split="test").loss == pytest.approx(float(inputs.mean()))


@pytest.mark.parametrize(
    ("members", "named"),
    [
        ({"automatic_optimization": False}, "manual optimization"),
        (
            {"on_train_epoch_end": print, "optimizer_step": print},
            r"epoch_end\(\).*\n.*optimizer_step\(\)",
        ),
        ({"on_before_optimizer_step": print}, "on_before_optimizer_step"),
        ({"configure": lambda self, sgd: [sgd, sgd]}, "one torch optimizer"),
        ({"configure": lambda self, sgd: {"optimizer": sgd, "interval": "step"}}, "key interval"),
        ({"configure": lambda self, sgd: plateau(self, sgd) | {"monitor": "auc"}}, "--best-metric auc:min"),
        (
            {"configure": lambda self, sgd: plateau(self, sgd) | {"monitor": "train_loss"}},
            "monitors train_loss",
        ),
        ({"training_step": lambda self, dataloader_iter: None}, "dataloader_iter"),
        ({"training_step": lambda self, batch: self.trainer.callback_metrics}, "trainer.callback_metrics"),
        ({"on_train_epoch_start": lambda self: self.log("a", 1)}, "outside a training"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(members, named):
    with pytest.raises(oarlock.BadInput, match=named):
        by_oarlock(module(**members))


def test_loaders_that_cannot_be_taken_apart_are_refused():
    with pytest.raises(oarlock.BadInput, match="one plain DataLoader"):
        LightningTask(module(), {"a": loader(5), "b": loader(5)})
    with pytest.raises(oarlock.BadInput, match="batch_sampler"):
        LightningTask(module(), DataLoader(loader(5).dataset, batch_sampler=[[0, 1]]))
    with pytest.raises(oarlock.BadInput, match="no train_dataloader"):
        LightningTask(module())


def test_the_manuals_call():
    *_, call, _fedml = blocks("migration.md")
    made = call.run(oarlock=oarlock, module=module(), train_loader=loader(23), val_loader=loader(17))
    assert made["result"].steps == 9 and "auc" in made["result"].validation.metrics


def test_a_module_and_its_data_module_train_from_the_command_line(capfd, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    words = ["train", f"{EXAMPLE}:Classifier", "--epochs", "2", "--set", "hidden=16", "--set", "points=500"]
    assert cli.run(words) == 0
    last = lines("runs/classifier", "val")[-1]
    assert last["val_accuracy"] > 0.8 and last["samples"] == 100
    assert final_weights("runs/classifier")["layers.0.bias"].shape == (16,)
    capfd.readouterr()
    assert cli.run(["eval", EXAMPLE, "runs/classifier"]) == 0
    assert json.loads(capfd.readouterr().out)["val_accuracy"] == last["val_accuracy"]


class Wrapped(LightningTask):
    def __init__(self):
        super().__init__(module(one_cycle), loader(23), loader(17))

    def splits(self, model):
        return oarlock.Splits(tensor={"layers.0": "column", "layers.2": "row"})


@pytest.mark.long
def test_tensor_parallelism_gives_lightnings_weights():
    result = oarlock.train(Wrapped, layout="tp=2", epochs=3)
    assert difference(final_weights(result.output_dir), by_lightning(module(one_cycle))[0]) < 1e-12


@pytest.mark.long
def test_one_silo_that_keeps_its_optimizer_gives_lightnings_weights():
    fed.simulate(Wrapped, silos=1, rounds=3, keep_optimizer=True, output_dir="study")
    assert difference(final_weights("study"), by_lightning(module(one_cycle))[0]) < 1e-9


@pytest.mark.long
@pytest.mark.parametrize("words", [["verify", "--nproc", "2", "--steps", "5"], ["plan"]])
def test_verify_and_plan_take_a_module_that_reads_the_runs_counters(words):
    assert cli.run([words[0], f"{__name__}:Wrapped", *words[1:]]) == 0


@pytest.mark.long
def test_a_module_trains_as_a_silo(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    words = ["fed", "simulate", EXAMPLE, "--silos", "2", "--rounds", "3", "--output-dir", "study"]
    assert cli.run(words) == 0
    assert lines("study", "val")[-1]["val_accuracy"] > 0.85

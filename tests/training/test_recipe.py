"""--ema, --patience, the plateau schedule, --warmup-ratio and --no-decay, against plain PyTorch in float64."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness import difference, final_weights, lines, on_ranks, run_engine, weights_of
from safetensors.torch import load_file
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset
from toys import Masked, Regression, plain_loop, tensors

import oarlock
from oarlock import cli
from oarlock.parallel import mesh

PLAIN = {"batch_size": 8, "shuffle": False, "precision": "fp64"}
RECIPE = PLAIN | {
    "epochs": 30,
    "optimizer": "adamw",
    "lr": 0.05,
    "weight_decay": 0.5,
    "no_decay": "bias,norm",
    "ema": 0.6,
    "schedule": "plateau",
    "plateau_patience": 1,
    "decay_factor": 0.5,
    "warmup_ratio": 0.02,
    "patience": 5,
}


class Split(Masked):
    def splits(self, model):
        return oarlock.Splits(tensor={"*.up": "column", "*.down": "row"})


class Tied(Split):
    """With tied weights and a frozen one."""

    def model(self):
        model = super().model()
        model[2].up.weight = model[1].up.weight
        model[0].bias.requires_grad_(False)
        return model


def loss_of(task, model, batch):
    loss = task.loss(model(batch[0]), batch)
    return loss.total / loss.count


def plain_recipe(task):
    """`RECIPE`. Returns the last average, the best one with its step, and each validation's loss."""
    torch.manual_seed(0)
    model, data = task.model().double(), task.dataset("train")
    named = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    exempt = [each for name, each in named if "bias" in name or "norm" in name]
    others = [each for name, each in named if not ("bias" in name or "norm" in name)]
    optimizer = torch.optim.AdamW(
        [{"params": others}, {"params": exempt, "weight_decay": 0}], 0.05, weight_decay=0.5
    )
    warmup, plateau = LambdaLR(optimizer, lambda t: (t + 1) / 2), ReduceLROnPlateau(optimizer, "min", 0.5, 1)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.6), use_buffers=True).eval()
    losses, step = [], 0
    while not losses or len(losses) - 1 - losses.index(min(losses)) < 5:
        for start in range(0, len(data), 8):
            optimizer.zero_grad()
            loss_of(task, model, data[start : start + 8]).backward()
            optimizer.step()
            average.update_parameters(model)
            if (step := step + 1) == 1:
                warmup.step()
        with torch.no_grad():
            losses.append(loss_of(task, average, task.dataset("val")[:]).item())
        plateau.step(losses[-1])
        if losses[-1] == min(losses):
            best = step, {key: each.clone() for key, each in average.module.state_dict().items()}
    assert optimizer.param_groups[0]["lr"] < 0.05 / 2
    return average.module.state_dict(), best, losses


def assert_follows_plain_recipe(result, task):
    last, (best_step, best), losses = plain_recipe(task)
    assert [line["loss"] for line in result.history if line["split"] == "val"] == pytest.approx(
        losses, abs=1e-9
    )
    assert (result.stopped, result.steps, result.best_step) == (True, 3 * len(losses), best_step)
    assert difference(final_weights(result.output_dir), last) < 1e-9
    assert difference(load_file(result.output_dir / "best.safetensors"), best) < 1e-9


def crash_at(step):
    return lambda engine, report: 1 / (report.step - step)


@pytest.mark.unit
def test_the_recipe_is_a_plain_loops_and_its_checkpoint_gives_the_average(capsys):
    result = oarlock.train(Tied(), **RECIPE)
    assert_follows_plain_recipe(result, Tied())
    said = capsys.readouterr().out
    assert "AdamW at learning rate 0.05, plateau schedule" in said and "loss has not improved in 5" in said
    assert result.history == lines(result.output_dir)
    assert oarlock.evaluate(Tied(), result.output_dir).loss == pytest.approx(
        result.validation.loss, abs=1e-12
    )
    assert cli.run(["export", str(result.output_dir), "exported.safetensors"]) == 0
    assert difference(load_file("exported.safetensors"), final_weights(result.output_dir)) == 0


@pytest.mark.unit
@pytest.mark.parametrize("saving", [{}, {"save_freq": 0, "save_steps": 5, "save_in_background": True}])
def test_resumes_give_the_unbroken_run_and_a_stopped_run_stays_stopped(saving):
    expected = oarlock.train(Tied(), **RECIPE)
    for step in (expected.steps - 11, expected.steps - 4):
        with pytest.raises(ZeroDivisionError):
            oarlock.train(Tied(), output_dir="run", resume=True, callbacks=crash_at(step), **RECIPE | saving)
    for _ in range(2):
        result = oarlock.train(Tied(), output_dir="run", resume=True)
        assert (result.steps, result.best_step, result.stopped) == (expected.steps, expected.best_step, True)
        assert difference(final_weights("run"), final_weights(expected.output_dir)) == 0
    assert oarlock.train(Tied(), output_dir="run", resume=True, patience=6).steps > expected.steps


def case(*layouts, mark=pytest.mark.long):
    named = "-".join(str(each.get("layout") or each) for each in layouts)
    return pytest.param(*layouts, marks=[pytest.mark.slow, mark], id=named)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        case({"layout": "dp=2,zero=1"}, {"layout": "tp=2"}, mark=pytest.mark.slow),
        case({"layout": "pp=2"}, {"layout": "dp=2,zero=3"}, mark=pytest.mark.slow),
        case({"layout": "dp=2,zero=2"}, {"layout": "dp=2,zero=1", "shared_memory": False}),
        case({"layout": "dp=3,zero=3", "offload": "optimizer"}, {"layout": "dp=2"}),
        case({"layout": "dp=2,tp=2,zero=1"}, {"layout": "dp=2,pp=2,zero=1", "offload": "optimizer"}),
        case({"towers": "cpu,cpu"}, {"layout": "dp=4,shard=2,zero=3"}),
    ],
)
def test_the_recipe_is_a_plain_loops_in_each_layout_and_across_a_resume(first, second):
    def stop(engine, report):
        if report.step == 11:
            engine.stop()

    oarlock.train(Tied(), output_dir="run", callbacks=stop, micro_batch_size=2, **RECIPE | first)
    # The stop has added a validation, which an unbroken run lacks.
    kept = [
        text for text in Path("run/metrics.jsonl").read_text().splitlines(True) if '"step": 11,' not in text
    ]
    Path("run/metrics.jsonl").write_text("".join(kept))
    assert_follows_plain_recipe(oarlock.train(Tied(), output_dir="run", resume=True, **second), Tied())


class Spoilt(Split):
    """BatchNorm, and a second batch that is not finite."""

    def __init__(self):
        super().__init__(32, batch_norm=True)

    def dataset(self, split):
        inputs, labels = tensors(32, 1)
        inputs[9] = math.nan if split == "train" else 0
        return TensorDataset(inputs, labels)


def plain_average(task):
    torch.manual_seed(0)
    model, data = task.model().double(), task.dataset("train")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)
    for start in (0, 16, 24) * 2:
        optimizer.zero_grad()
        loss_of(task, model, data[start : start + 8]).backward()
        optimizer.step()
        average.update_parameters(model)
    counters = {key: each for key, each in model.state_dict().items() if "num_batches" in key}
    return average.module.state_dict() | counters


@pytest.mark.unit
@pytest.mark.parametrize("on_device", [False, True])
def test_the_average_has_batch_statistics_and_leaves_out_skipped_steps(on_device, monkeypatch):
    monkeypatch.setattr(mesh, "CPU_POLICY", replace(mesh.CPU_POLICY, defer_host_reads=on_device))
    with oarlock.Engine(Spoilt(), epochs=2, lr=0.1, ema=0.7, **PLAIN) as engine:
        for batch in engine.batches():
            engine.step(batch)
            engine.evaluate()
        exported, predictions = weights_of(engine), engine.predict()
    assert difference(exported, plain_average(Spoilt())) < 1e-12
    assert difference(engine.model.state_dict(), exported) == 0
    assert torch.allclose(predictions, engine.model.eval()(Spoilt().dataset("val")[:][0]))
    with pytest.raises(oarlock.BadInput, match="before it"):
        engine.save("late")


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("layout", ["zero=1", "zero=3", "tp=2", "pp=2"])
def test_ranks_average_batch_statistics_and_close_with_the_average(layout):
    def work():
        settings = PLAIN | {"epochs": 2, "lr": 0.1, "ema": 0.7, "layout": layout, "micro_batch_size": 8}
        with oarlock.Engine(Spoilt(), **settings) as engine:
            for batch in engine.batches():
                engine.step(batch)
                engine.evaluate()
        return dict(engine.model.state_dict())

    for weights in on_ranks(2, work):
        assert difference(weights, plain_average(Spoilt())) < 1e-12


@pytest.mark.unit
def test_a_half_precision_models_average_takes_small_steps():
    class Half(Regression):
        def model(self):
            return super().model().bfloat16()

    settings = {"batch_size": 4, "precision": "bf16", "lr": 0.1}
    with oarlock.Engine(Half(), **settings) as engine:
        first, *later = [engine.step(batch) and engine.model.weight.item() for batch in engine.batches()]
    for weight in later:
        first += 0.001 * (weight - first)
    assert run_engine(Half(), ema=0.999, **settings)[0]["weight"].item() == pytest.approx(first, abs=1e-6)


@pytest.mark.unit
def test_a_resume_can_drop_the_average_and_goes_on_from_the_live_weights():
    oarlock.train(Masked(), output_dir="run", ema=0.9, lr=0.1, **PLAIN)
    oarlock.train(Masked(), output_dir="run", resume=True, epochs=2, ema=0)
    expected, _ = plain_loop(Masked(), 8, 2, lambda model: torch.optim.SGD(model.parameters(), 0.1))
    assert difference(final_weights("run"), expected) < 1e-12


class OwnPlateau(Masked):
    def __init__(self, mode: str = "max"):
        super().__init__()
        self.mode = mode

    def schedule(self, optimizer, total_steps):
        return ReduceLROnPlateau(optimizer, self.mode, 0.3, patience=0, cooldown=1, min_lr=0.02)


@pytest.mark.unit
@pytest.mark.parametrize(("mode", "followed"), [("max", "accuracy"), ("min", "loss")])
def test_a_tasks_own_plateau_scheduler_follows_validation_across_a_resume(mode, followed):
    settings = PLAIN | {"output_dir": "run", "resume": True, "lr": 0.5, "print_freq": 3}
    for epochs in (3, 8):
        oarlock.train(OwnPlateau(mode), epochs=epochs, best_metric="accuracy:max", **settings)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    scheduler = OwnPlateau(mode).schedule(optimizer, 24)
    for train, validation in zip(lines("run", "train"), lines("run", "val"), strict=True):
        assert train["lr"] == optimizer.param_groups[0]["lr"]
        scheduler.step(validation[followed])
    assert train["lr"] < 0.1


@pytest.mark.unit
def test_an_engines_evaluations_step_the_plateau_schedule_down_to_its_floor():
    settings = {"schedule": "plateau", "plateau_patience": 0, "decay_to": 0.05, "lr": 1e-5, "batch_size": 23}
    with oarlock.Engine(Masked(), epochs=4, **settings) as engine:
        rates = [
            (engine.step(batch).lr, engine.evaluate(), engine.evaluate())[0] for batch in engine.batches()
        ]
    assert rates == pytest.approx([1e-5, 1e-5, 1e-6, 5e-7])


@pytest.mark.unit
def test_a_warm_up_ratio_is_a_share_of_the_steps_rounded_up():
    by_ratio, by_steps = (
        [each["lr"] for each in run_engine(Regression(), steps=10, schedule="cosine", **warmup)[1]]
        for warmup in ({"warmup_ratio": 0.25}, {"warmup_steps": 3})
    )
    assert by_ratio == by_steps and by_ratio[0] == pytest.approx(0.01 / 3)


class Named(Regression):
    def model(self):
        model = nn.ModuleDict(
            {"ln_1": nn.LayerNorm(1), "layers": nn.Sequential(*(nn.Linear(1, 1) for _ in range(11)))}
        )
        model["head"] = nn.Linear(1, 1, bias=False)
        model["head"].weight = model["layers"][0].weight
        return model


@pytest.mark.unit
@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("layers.1", {"layers.1.weight", "layers.1.bias"}),
        (["LayerNorm", "head"], {"ln_1.weight", "ln_1.bias", "layers.0.weight"}),
        ("*.[23].bias, LN_1.weight", {"layers.2.bias", "layers.3.bias", "ln_1.weight"}),
        ("transformers", {"ln_1.weight", "ln_1.bias", *(f"layers.{n}.bias" for n in range(11))}),
    ],
)
def test_patterns_name_parameters_by_part_wildcard_class_or_tied_name(patterns, expected):
    with oarlock.Engine(Named(), weight_decay=0.1, no_decay=patterns) as engine:
        exempt = {
            each
            for group in engine.optimizer.param_groups
            if not group["weight_decay"]
            for each in group["params"]
        }
        assert {name for name, each in engine.model.named_parameters() if each in exempt} == expected


@pytest.mark.unit
def test_no_decay_splits_the_groups_of_a_tasks_own_optimizer():
    class Own(Masked):
        def optimizer(self, model):
            groups = [
                {"params": model[:2].named_parameters(), "lr": 0.3},
                {"params": model[2:].named_parameters()},
            ]
            return torch.optim.SGD(groups, 0.1, momentum=0.5, weight_decay=0.2)

    def by_hand(model):
        groups = [
            {"params": [each], "lr": 0.3 if name < "2" else 0.1, "weight_decay": 0.2 * ("bias" not in name)}
            for name, each in model.named_parameters()
        ]
        return torch.optim.SGD(groups, momentum=0.5)

    weights, _ = run_engine(Own(), no_decay="bias", **PLAIN)
    assert difference(weights, plain_loop(Masked(), 8, 1, by_hand)[0]) < 1e-12


@pytest.mark.unit
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train toys:Masked --no-decay bias,nrom", "'nrom', which matches no parameter"),
        ("train toys:Masked --ema 1", "--ema should be less than 1"),
        ("train toys:Masked --warmup-ratio 0.1 --warmup-steps 2", "exclude each other"),
        ("train toys:Masked --plateau-patience 2", "applies to --schedule plateau"),
        ("train toys:Masked --schedule plateau --decay-factor 2", "below 1"),
        ("train toys:Regression --schedule plateau", "needs validation data"),
        ("train toys:Regression --patience 2", "--patience needs validation data"),
        (f"train {__file__}:OwnPlateau", "--best-metric NAME:max"),
        ("fed simulate toys:Masked --ema 0.9", "--ema is not a setting of fed simulate"),
        ("fed simulate toys:Masked --callbacks a.py:b", "the task's callbacks()"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(command, message, capsys):
    assert cli.run(command.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.long
def test_a_federation_of_one_follows_the_recipe_or_refuses_a_plateau(capfd):
    shared = PLAIN | {"lr": 0.1, "weight_decay": 0.5, "no_decay": "bias", "warmup_ratio": 0.5}
    result = oarlock.fed.simulate(Masked, silos=1, rounds=2, nproc=1, **shared)
    assert difference(final_weights(result.output_dir), run_engine(Masked(), epochs=2, **shared)[0]) < 1e-12
    assert result.history == lines(result.output_dir)
    for words in (["toys:Masked", "--schedule=plateau"], [f"{__file__}:OwnPlateau", "--set=mode=min"]):
        assert cli.run(["fed", "simulate", *words, "--nproc=1"]) == 2
        assert "no plateau schedule" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.long
def test_verify_compares_the_average_and_plan_counts_its_memory(monkeypatch, capfd):
    words = (
        "verify toys:Masked --layout=dp=2,zero=1 --batch-size=8 --ema=0.5 --schedule=plateau --no-decay=bias"
    )
    words = [*words.split(), "--weight-decay=0.1", "--warmup-ratio=0.5", "--lr=0.1"]
    assert cli.run(words) == 0
    monkeypatch.setattr(
        "oarlock.training.optim.average.get_ema_multi_avg_fn", lambda _: get_ema_multi_avg_fn(0.6)
    )
    assert cli.run(words) == 1 and "its average differs" in capfd.readouterr().err

    def optimizer_bytes(*flags):
        assert cli.run(["plan", "--params=1e8", "--devices=1", "--json", *flags]) == 0
        return json.loads(capfd.readouterr().out)[0]["optimizer_bytes"]

    assert optimizer_bytes("--ema=0.9") == pytest.approx(1.5 * optimizer_bytes())

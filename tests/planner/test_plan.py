import json
import shlex
from pathlib import Path

import psutil
import pytest
import torch
from harness import difference, final_weights, on_ranks
from language_models import Language
from toys import Masked, Noisy

import oarlock
from oarlock import cli
from oarlock.launch import plan as planning
from oarlock.planner.search import settings_of
from oarlock.tasks.gpt import GPT


def planned(capfd, words):
    assert cli.run(["plan", *words.split(), "--json"]) == 0
    return json.loads(capfd.readouterr().out)


@pytest.mark.unit
def test_a_bare_size_gives_the_zero_papers_sizes_and_a_choice_that_fits(capfd):
    words = "--params 7.5e9 --devices 64 --device-memory 80GB --precision fp16"
    rows = planned(capfd, words)
    plain = sorted((row for row in rows if row["dp"] == 64), key=lambda row: row["zero"])
    assert [round(row["zero_paper_bytes"] / 1e9, 1) for row in plain] == [120, 31.4, 16.6, 1.9]
    assert [round(row["model_state_bytes"] / 1e9, 1) for row in plain] == [120, 60.9, 16.9, 1.9]
    assert all(row["dp"] * row["tp"] * row["pp"] == 64 for row in rows) and not plain[0]["fits"]
    (chosen,) = (row for row in rows if row["chosen"])
    assert chosen["fits"] and chosen["peak_bytes"] < 80e9 and any(row["bubble"] > 0.1 for row in rows)
    assert cli.run(["plan", *words.split()]) == 0
    text = capfd.readouterr().out
    assert "Estimates" in text and f"--layout={chosen['layout']}" in text.splitlines()[-1]


def test_a_slow_network_moves_the_choice_to_less_traffic(capfd):
    fast, slow = (
        next(
            row
            for row in planned(capfd, f"--params 7B --devices 32 --batch-size 512 --network {name}")
            if row["chosen"]
        )
        for name in ("ndr", "1")
    )
    assert slow["pp"] > fast["pp"] == 1 and slow["step_seconds"] > fast["step_seconds"]


class Huge(Language):
    def model(self):
        return GPT(50_000, 2048, layers=3, width=32_768, heads=4)

    def dataset(self, split):
        return [torch.ones(2049, dtype=torch.int64)] * 64


def test_a_model_far_beyond_this_machine_is_measured_without_its_memory():
    before = psutil.Process().memory_info().rss
    plan, _ = planning.plan(
        f"{__file__}:Huge", {"devices": 16, "gpu": "h200", "precision": "bf16", "optimizer": "adamw"}
    )
    parameters = 12 * 3 * 32_768**2 + 52_048 * 32_768
    assert plan.workload.parameters == pytest.approx(parameters, rel=1e-3)
    flops = sum(module.flops.per_rank(1) for module in plan.workload.modules)
    assert flops == pytest.approx(6 * parameters * 2048, rel=0.02)
    assert {each.variant.layout.tp for each in plan.estimates} == {1, 2, 4}
    assert {each.variant.layout.pp for each in plan.estimates} == {1, 2, 4}
    assert psutil.Process().memory_info().rss - before < 500e6


@pytest.mark.oldest
@pytest.mark.slow
def test_the_model_state_is_what_the_ranks_really_hold():
    recipe = {"optimizer": "adamw", "batch_size": 8}
    plan, _ = planning.plan("language_models:Language", {"devices": 2, "gpu": "t4", **recipe})

    def held(settings):
        with oarlock.Engine(Language(), shared_memory=False, **recipe | settings) as engine:
            engine.step(next(engine.batches()))
            return sum(
                each.nbytes
                for state in engine.optimizer.state.values()
                for each in state.values()
                if each.ndim
            )

    assert len(plan.estimates) == 10
    wanted = ("dp=2", "dp=2,zero=1", "dp=2,zero=3", "dp=1,tp=2", "dp=1,pp=2", "dp=1,zero=2,cp=2")
    some = [next(each for each in plan.estimates if str(each.variant.layout) == name) for name in wanted]
    found = on_ranks(2, lambda: [held(settings_of(each)) for each in some])
    assert list(map(max, *found)) == pytest.approx([each.memory.optimizer for each in some], rel=0.05)


class Peeking(Masked):
    def loss(self, output, batch):
        return output[batch[1][:, 1] > -1000].mean() * float(output.max() < 1e9)


@pytest.mark.slow
def test_the_printed_command_trains_also_for_a_task_that_reads_its_values(capfd):
    assert cli.run(["doctor", "--json"]) == 0
    Path("speeds.json").write_text(capfd.readouterr().out)
    assert cli.run(["plan", f"{__file__}:Peeking", "--speeds=speeds.json", "--steps=2"]) == 0
    _, *words = shlex.split(capfd.readouterr().out.splitlines()[-1])
    assert "--nproc=2" in words and cli.run(words) == 0


@pytest.mark.slow
def test_layout_auto_trains_the_same_model_and_keeps_a_resumed_runs_micro_batch(capfd):
    recipe = {"precision": "fp64", "batch_size": 8}
    oarlock.train(Noisy(), steps=1, micro_batch_size=2, output_dir="run", **recipe)
    oarlock.train(Noisy(), steps=3, layout="auto", nproc=2, resume=True, output_dir="run")
    unbroken = oarlock.train(Noisy(), steps=3, micro_batch_size=2, **recipe)
    assert difference(final_weights("run"), final_weights(unbroken.output_dir)) < 1e-9
    assert "--layout auto takes" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan", "name a task, or give a bare size"),
        ("plan --params lots", "--params should be a valid number"),
        ("plan --params 1e9 --gpu h1000", "did you mean h100"),
        ("plan --params 1e9 --devices 6 --layout tp=3", "no such layout"),
        ("plan --params 1e9 --devices 12 --devices-per-host 8", "do not fill hosts of 8"),
        ("plan --params 1e9 --gpu v100 --precision bf16", "has no bf16"),
        ("plan --params 1e9 --layout ep=2", "a model without experts"),
        ("plan digits --gpu t4 --layout dp=2,ep=2", "finds no experts"),
        ("plan --params 1e9 --layout dp=8 --offload parameters", "needs zero=2 or zero=3"),
        ("plan --params 1e9 --layout dp=8 --sequence-parallel", "needs tp"),
        ("plan digits --context 8", "applies to --params"),
        ("verify digits --layout auto", "is for oarlock train"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(words, message, capfd):
    assert cli.run(words.split()) == 2
    assert message in capfd.readouterr().err


def test_the_command_has_as_many_ranks_as_the_plan_and_spells_out_a_deepspeed_file():
    assert "--nproc=6 --nnodes=2" in planning.plan(None, {"params": 1e9, "devices": 12})[1]
    Path("hosts.yaml").write_text("task: digits\nnproc: 2\nnnodes: 3")
    assert planning.plan("hosts.yaml", {})[0].hardware.devices == 6
    Path("ds.json").write_text('{"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}}')
    command = planning.plan("digits", {"devices": 2, "gpu": "a100", "deepspeed": Path("ds.json")})[1]
    assert "--batch-size=8" in command and "deepspeed" not in command and "zero" not in command


class Recurrent(oarlock.Task):
    def model(self):
        return torch.nn.LSTM(16, 32, batch_first=True)

    def dataset(self, split):
        return torch.utils.data.TensorDataset(torch.ones(4, 10, 16), torch.ones(4))

    def loss(self, output, batch):
        return output[0].mean()


@pytest.mark.unit
def test_a_recurrent_layers_products_are_counted():
    work = planning.plan(f"{__file__}:Recurrent", {"devices": 1, "gpu": "a100"})[0].workload
    assert sum(module.flops.per_rank(1) for module in work.modules) == pytest.approx(
        6 * 10 * 4 * 32 * (16 + 32), rel=0.2
    )

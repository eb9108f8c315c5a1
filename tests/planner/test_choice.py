"""Which layouts and settings the planner offers, and what `--layout auto` does with them."""

import json
import shlex
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from harness import difference, final_weights
from language_models import Language
from torch import nn
from torch.nn import functional as F

import oarlock
from oarlock import cli
from oarlock.config.layout import Layout
from oarlock.config.training import Settings
from oarlock.errors import BadInput
from oarlock.launch import auto_layout
from oarlock.planner import dry_run, microbenchmarks, search
from oarlock.planner.hardware import from_table


def planned(capfd, words):
    assert cli.run(["plan", *words.split(), "--json"]) == 0
    return json.loads(capfd.readouterr().out)


def choice(capfd, words):
    return next(row for row in planned(capfd, words) if row["chosen"])


@pytest.mark.unit
def test_one_layout_is_estimated_as_it_is_given_on_the_ranks_that_it_needs(capfd):
    layout = "dp=32,tp=2,pp=2,zero=3,shard=16,cp=2"
    (row,) = planned(
        capfd, f"--params 8B --context 8192 --layout {layout} --sequence-parallel --offload optimizer"
    )
    assert (row["layout"], row["cp"], row["shard"], row["batch_size"]) == (layout, 2, 16, 256)
    assert (row["sequence_parallel"], row["offload"], row["optimizer_bytes"]) == (True, "optimizer", 0)


@pytest.mark.unit
def test_the_table_for_many_ranks_is_short_and_the_command_has_what_the_choice_needs(capfd):
    assert cli.run(["plan", "--params=70B", "--devices=256", "--context=262144", "--batch-size=8"]) == 0
    lines = capfd.readouterr().out.splitlines()
    assert len(lines) < 36 and any("more layouts" in line for line in lines)
    flags = shlex.split(lines[-1])
    assert ",cp=" in next(each for each in flags if each.startswith("--layout"))
    assert "--activation-checkpointing" in flags


@pytest.mark.unit
def test_offloading_is_the_last_resort(capfd):
    assert choice(capfd, "--params 3B --devices 1")["offload"] is None
    assert choice(capfd, "--params 7B --devices 1")["offload"] == "optimizer"
    assert choice(capfd, "--params 30B --devices 2")["offload"] == "parameters"


@pytest.mark.unit
def test_sharding_stays_within_a_host_where_the_network_is_slow_and_the_model_fits(capfd):
    def shard(words):
        rows = planned(capfd, f"--devices 16 --batch-size 256 --micro-batch-size 1 {words}")
        return next(row["shard"] for row in rows if (row["dp"], row["zero"]) == (16, 3))

    assert shard("--params 7B --network 25gbe") == 8
    assert shard("--params 7B --network ndr") is shard("--params 50B --network 25gbe") is None


@pytest.mark.unit
def test_muon_keeps_one_value_for_hidden_matrices_and_is_offered_every_stage():
    plan = auto_layout.planned_for(Language(layers=1), {"optimizer": "muon"}, from_table("t4", 2, 8))
    (plain,) = (each for each in plan.estimates if str(each.variant.layout) == "dp=2")
    assert plain.memory.optimizer == 4 * (2 * plan.workload.parameters - 12 * 16**2)
    assert {"dp=2,zero=3", "dp=1,tp=2"} <= {str(each.variant.layout) for each in plan.estimates}


@pytest.mark.parametrize(
    "experts",
    [pytest.param("eager", marks=pytest.mark.long), pytest.param("grouped_mm", marks=pytest.mark.slow)],
)
def test_a_large_mixture_is_traced_with_only_the_chosen_experts_work(experts):
    sizes = {"hidden_size": 4096, "intermediate_size": 4096, "num_local_experts": 8, "num_hidden_layers": 1}
    task = Language("mixtral", meta=True, experts=experts, **sizes)
    plan = auto_layout.planned_for(
        task, {"optimizer": "adamw", "precision": "bf16"}, from_table("h100", 4, 8)
    )
    work, of_expert = plan.workload, 3 * 4096**2
    assert f"{round(work.parameters) - 6 * of_expert:,} of them active" in work.description
    for modules in (work.modules, work.modules_under_ep):
        flops = sum(each.flops.per_rank() for each in modules)
        assert flops == pytest.approx(6 * 2 * of_expert * work.tokens, rel=0.01)
    assert not any(map(plan.caveat, plan.estimates))
    by_layout = {str(each.variant.layout): each.memory.model_state for each in plan.estimates}
    assert by_layout["dp=4"] - by_layout["dp=4,ep=4"] == 16 * 6 * of_expert


class Block(nn.Module):
    tensor_plan = {"qkv": "column:3", "out": "row"}  # noqa: RUF012

    def __init__(self, habit):
        super().__init__()
        self.habit, self.norm, self.qkv, self.out = habit, nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.register_buffer("table", torch.ones(16, 8))

    def forward(self, hidden):
        states = (
            each.unflatten(-1, (-1, 2)).transpose(1, 2) for each in self.qkv(self.norm(hidden)).chunk(3, -1)
        )
        mixed = self.out(F.scaled_dot_product_attention(*states).transpose(1, 2).flatten(2))
        return hidden + HABITS[self.habit](self, mixed)


HABITS = {
    "none": lambda block, x: x * x.square().mean(-1, keepdim=True),
    "pools": lambda block, x: x - x.mean(1, keepdim=True),
    "shifts": lambda block, x: torch.cat([x[:, 1:], x[:, :1]], 1),
    "counts": lambda block, x: x * torch.arange(x.shape[1])[:, None],
    "looks up": lambda block, x: x + block.table[: x.shape[1]],
    "keeps statistics": lambda block, x: x + 0 * block.table.add_(1).sum(),
    "drops": lambda block, x: F.dropout(x, 0.1),
    "reads a weight": lambda block, x: x * block.qkv.weight.mean(),
}


class Habit(oarlock.Task):
    def __init__(self, habit):
        self.habit = habit

    def model(self):
        return nn.Sequential(nn.Linear(3, 8), Block(self.habit), Block(self.habit))

    def dataset(self, split):
        return [(torch.ones(12, 3), 0)] * 8

    def loss(self, output, batch):
        return output.mean()


@pytest.mark.unit
@pytest.mark.parametrize(
    ("habit", "sure"),
    [
        ("none", "tp sequence cp"),
        *((habit, "tp") for habit in ("pools", "shifts", "counts", "looks up", "keeps statistics", "drops")),
        ("reads a weight", "cp"),
    ],
)
def test_an_axis_is_offered_only_if_it_is_sure_to_give_one_processs_result(habit, sure):
    work = dry_run.workload_of(Habit(habit), Settings(), 2)
    ways = {"tp": (Layout(tp=2), False), "sequence": (Layout(tp=2), True), "cp": (Layout(cp=2), False)}
    assert [
        name for name, way in ways.items() if not (work.caveat(*way) or work.changes_dropout(*way))
    ] == sure.split()


def only_fitting(task, settings, wanted):
    """Two GPUs, with just enough memory for the layout that needs the least of those that `wanted` names."""
    roomy = from_table("h100", 2, 8)
    work = dry_run.workload_of(task, Settings(**settings), 2)
    peak = search.plan(work, roomy, Settings(**settings | wanted)).estimates[0].memory.peak
    return replace(roomy, memory=peak / 0.9 + 1, host_memory=1)


class Long(Language):
    def dataset(self, split):
        generator = torch.Generator().manual_seed(0)
        return [torch.randint(1, 37, (17,), generator=generator) for _ in range(4)]


@pytest.mark.slow
def test_auto_applies_what_its_choice_needs_and_trains_the_same_model(capfd):
    recipe = {"precision": "fp64", "batch_size": 4, "micro_batch_size": 4, "steps": 2, "recompute": "none"}
    hardware = only_fitting(Long(layers=1), recipe, {"layout": "tp=2", "sequence_parallel": True})
    with patch.object(microbenchmarks, "measure", lambda _: hardware):
        ours = oarlock.train(Long(layers=1), layout="auto", nproc=2, **recipe)
    assert "--layout auto takes" in (said := capfd.readouterr().err) and (
        "cp=2" in said or "--sequence-parallel" in said
    )
    plain = oarlock.train(Long(layers=1), **recipe)
    assert difference(final_weights(ours.output_dir), final_weights(plain.output_dir)) < 1e-9


@pytest.mark.long
def test_auto_does_not_take_a_layout_with_other_dropout_masks():
    recipe = {"batch_size": 4, "micro_batch_size": 4, "recompute": "none"}
    hardware = only_fitting(task := Long(layers=1, dropout=0.1), recipe, {"layout": "tp=2"})
    with (
        patch.object(microbenchmarks, "measure", lambda _: hardware),
        pytest.raises(BadInput, match="dropout masks"),
    ):
        oarlock.train(task, layout="auto", nproc=2, **recipe)

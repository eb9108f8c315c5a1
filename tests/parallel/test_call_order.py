"""With the choices for GPUs, ranks make their calls in an order in which NCCL cannot deadlock."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import recording
import torch
from harness import difference, on_ranks, weights_of
from language_models import Language
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Block, Masked, plain_loop, sgd

import oarlock
from oarlock.parallel import mesh
from oarlock.parallel.pipeline import schedules

RECIPE = {"lr": 0.1, "precision": "fp64", "shuffle": False, "shared_memory": False, "bucket_mb": 1e-4}


def recorded(task, fixed_order=True, **settings):
    """The calls of an epoch and a validation, and the weights after them."""
    with (
        mock.patch.object(mesh, "CPU_POLICY", replace(mesh.GPU_POLICY, fixed_order=fixed_order)),
        recording.calls() as calls,
        oarlock.Engine(task, workers=0, **RECIPE | settings) as engine,
    ):
        for batch in engine.batches():
            engine.step(batch)
        engine.evaluate()
        return calls, weights_of(engine)


def each_case(ranks, cases):
    """For each case, what `recorded` gave: all ranks' calls, and the first's weights."""
    results = on_ranks(ranks, lambda: [recorded(task, **settings) for task, settings in cases])
    return [([calls for calls, _ in each], each[0][1]) for each in zip(*results, strict=True)]


@pytest.mark.unit
def test_every_schedules_transfers_finish_even_if_each_blocks():
    both = (False, True)
    for ranks, *shape in itertools.product((2, 3, 4), (1, 2, 3), (0, 1, 3, 4, 9), both, both):
        by_rank = [[] for _ in range(ranks)]
        for rank, calls in enumerate(by_rank):
            for backward, sends in schedules.transfers(rank, ranks, *shape):
                step = -1 if backward else 1
                pair = (rank, (rank + step) % ranks) if sends else ((rank - step) % ranks, rank)
                calls.append((backward, pair, "transfer"))
        per_rank, micro_batches, _, training = shape
        assert sum(map(len, by_rank)) == 2 * (ranks * per_rank - 1) * micro_batches * (1 + training)
        assert not recording.deadlock(by_rank), (ranks, shape)


def check_pipelines(ranks, layouts):
    task, sizes = Masked(23, blocks=8), {"batch_size": 14, "micro_batch_size": 2}
    cases = [
        (task, sizes | {"layout": layout, "pipeline_schedule": schedule}) for layout, schedule in layouts
    ]
    *results, (unordered, _) = each_case(ranks, [*cases, (task, cases[0][1] | {"fixed_order": False})])
    expected = plain_loop(task, 14, 1, sgd())[0]
    for layout, (calls, weights) in zip(layouts, results, strict=True):
        assert not recording.deadlock(calls), layout
        assert difference(weights, expected) < 1e-12, layout
    assert all("transfer" in what for *_, what in recording.deadlock(unordered).values())
    assert recording.deadlock(unordered)


@pytest.mark.slow
def test_two_pipeline_ranks_keep_one_order():
    check_pipelines(2, [("pp=2", "interleaved"), ("pp=2", "1f1b")])


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "layouts"), [(3, ["pp=3"]), (4, ["pp=4", "pp=2", "pp=2,zero=1", "pp=2,zero=2", "pp=2,zero=3"])]
)
def test_longer_pipelines_and_those_beside_other_axes_keep_one_order(ranks, layouts):
    check_pipelines(ranks, list(itertools.product(layouts, ["interleaved", "1f1b", "gpipe"])))


@pytest.mark.long
@pytest.mark.parametrize(
    "layout", ["ep=2,cp=2", "dp=4,ep=2,zero=3", "cp=2,pp=2,zero=1", "ep=2,pp=2", "cp=2,zero=3,shard=1"]
)
def test_sequences_and_experts_keep_one_order(layout):
    task = Language("mixtral", num_hidden_layers=2, num_local_experts=4)
    ((calls, weights),) = each_case(4, [(task, {"layout": layout, "batch_size": 9, "micro_batch_size": 2})])
    assert not recording.deadlock(calls)
    assert difference(weights, plain_loop(task, 9, 1, sgd())[0]) < 1e-6


def shared(hidden):
    return hidden + 0.1 * oarlock.comm.all_gather(hidden).mean(0)


class Uneven(nn.Module):
    """Rank 1 leaves out the last layer in some steps, so its first bucket fills late."""

    def __init__(self, collective):
        super().__init__()
        self.collective, self.passes = collective, 0
        self.first, self.block, self.head = (
            nn.Linear(6, 8),
            Block(8, 0, collective == "norm"),
            nn.Linear(8, 12),
        )
        self.rare = nn.Linear(12, 12)

    def forward(self, x):
        hidden, self.passes = self.block(self.first(x)), self.passes + 1
        if self.collective == "gather":
            hidden = shared(hidden)
        elif self.collective == "recomputed" and torch.is_grad_enabled():
            hidden = checkpoint(shared, hidden, use_reentrant=True)
        elif self.collective == "hook" and torch.is_grad_enabled():
            hidden.register_hook(lambda gradient: oarlock.comm.all_reduce(gradient, "mean"))
        output = self.head(hidden)
        return output if oarlock.comm.rank() == 1 and self.passes == 3 else self.rare(output)


class Sometimes(Masked):
    def __init__(self, collective):
        super().__init__(24)
        self.collective = collective

    def model(self):
        return Uneven(self.collective)


def test_a_parameter_that_one_rank_leaves_out_moves_no_bucket_past_a_collective_of_the_task():
    sizes = {"batch_size": 6, "micro_batch_size": 3}
    cases = [
        (Sometimes(name), sizes | {"sync_batch_norm": name == "norm", "fixed_order": fixed})
        for name in ("gather", "norm", "recomputed", "hook")
        for fixed in (True, False)
    ]
    results = each_case(2, cases)
    for (task, _), (calls, weights), (unordered, expected) in zip(
        cases[::2], results[::2], results[1::2], strict=True
    ):
        assert not recording.deadlock(calls) and recording.deadlock(unordered), task.collective
        assert difference(weights, expected) < 1e-12


def test_buckets_still_leave_during_backward_once_the_losss_gather_has_run():
    class Gathering(Masked):
        def loss(self, output, batch):
            return super().loss(shared(output), batch)

    def work():
        with (
            mock.patch.object(mesh, "CPU_POLICY", mesh.GPU_POLICY),
            oarlock.Engine(Gathering(12), batch_size=6, workers=0, **RECIPE) as engine,
        ):
            reducer, sent = engine._trainer.model.grad_sync.ddp, []
            engine.model[0].register_forward_hook(
                lambda _module, _inputs, output: (
                    output.register_hook(lambda _: sent.append(reducer._launched)) and None
                )
            )
            for batch in engine.batches():
                engine.step(batch)
            return sent, sum(
                not any(name.startswith("0.") for name in each.views) for each in reducer.buckets
            )

    sent, of_later_layers = on_ranks(2, work)[0]
    assert sent == [0, of_later_layers] and of_later_layers > 3

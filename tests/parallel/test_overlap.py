"""What GPU ranks overlap or leave out, switched on for CPU ranks."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
from counting import fsdp_bytes, graphs
from harness import difference, on_ranks, run_engine, weights_of
from language_models import Language
from toys import Masked, plain_loop, sgd

import oarlock
from oarlock.comm.group import Group
from oarlock.parallel import fsdp, mesh

RECIPE = {"lr": 0.1, "batch_size": 12, "micro_batch_size": 2, "precision": "fp64", "shuffle": False}
RECIPE |= {"shared_memory": False}


def policy(**choices):
    return mock.patch.object(mesh, "CPU_POLICY", replace(mesh.CPU_POLICY, **choices))


class Penalised(Masked):
    """It reads the last layer's weight before any module has run."""

    def forward(self, model, batch):
        return model[-1].weight.sum() + model(batch[0])


def test_zero1_waits_for_each_bucket_just_before_its_block_runs():
    def work():
        events, start = [], Group.start_all_gather

        def noting(group, parts):
            wait = start(group, parts)
            return lambda: events.append("wait") or wait()

        with oarlock.Engine(Masked(48, blocks=3), layout="zero=1", bucket_mb=0.002, **RECIPE) as engine:
            for block in engine.model[1:4]:
                block.register_forward_hook(lambda *_: events.append("block"))
            with mock.patch.object(Group, "start_all_gather", noting):
                for batch in engine.batches():
                    events.clear()
                    engine.step(batch)
            return events, weights_of(engine)

    with policy(overlap_gather=True):
        events, weights = on_ranks(2, work)[0]
    assert " ".join(events).startswith("wait wait block wait block wait block block")
    assert difference(weights, plain_loop(Masked(48, blocks=3), 12, 1, sgd())[0]) < 1e-12


@pytest.mark.oldest
def test_whoever_reads_a_weight_during_zero1s_gather_gets_the_new_one():
    def work():
        with oarlock.Engine(Penalised(36), layout="zero=1", bucket_mb=0.001, **RECIPE) as engine:
            readers = [copy.deepcopy, lambda model: model, lambda model: model]
            for batch, read in zip(engine.batches(), readers, strict=True):
                engine.step(batch)
                seen = read(engine.model)
            last = {name: each.clone() for name, each in seen.state_dict().items()}
        with oarlock.Engine(Penalised(12), layout="zero=1", **RECIPE) as engine:
            views = engine.model.state_dict()
            engine.step(next(engine.batches()))
            assert difference(copy.deepcopy(views), engine.model.state_dict()) == 0
        assert {type(each) for each in engine.model.parameters()} == {torch.nn.Parameter}
        return last

    with policy(overlap_gather=True):
        for weights in on_ranks(2, work):
            assert difference(weights, plain_loop(Penalised(36), 12, 1, sgd())[0]) < 1e-12


@pytest.mark.slow
def test_zero1s_gather_costs_the_compiler_no_graph():
    def work(task):
        with graphs() as made:
            weights = run_engine(task, layout="zero=1", bucket_mb=0.001, compile=True, **RECIPE)[0]
        return weights, len(made.functions), made.breaks

    task = Masked(36)
    before = on_ranks(2, lambda: work(task)[1:])[0]
    with policy(overlap_gather=True):
        weights, *after = on_ranks(2, lambda: work(task))[0]
    assert tuple(after) == before
    assert difference(weights, plain_loop(task, 12, 1, sgd())[0]) < 1e-12


class PartlyUsed(Language):
    def model(self):
        model = super().model()
        model.blocks[0].spare = torch.nn.Linear(16, 16)
        return model


def own_loop(task, **settings):
    with oarlock.Engine(task, **settings) as engine:
        for batch in engine.batches():
            for data in batch.micro_batches():
                engine.backward(task.loss(task.forward(engine.model, data), data))
            engine.update()
        return weights_of(engine)


@pytest.mark.oldest
@pytest.mark.slow
def test_zero2_reduces_once_for_three_micro_batches_if_memory_allows():
    task, settings = PartlyUsed(samples=22, layers=2), RECIPE | {"layout": "zero=2"}

    def reduced(**changes):
        with fsdp_bytes() as counts:
            weights = run_engine(task, **settings | changes)[0]
        return weights, sum(size for (kind, _), size in counts.items() if kind == "reduced")

    def work():
        with mock.patch.object(fsdp, "REDUCE_ONCE_BELOW", 1e-9):
            each_time = reduced()[1]
        return each_time, *reduced(), reduced(precision="bf16")[0], own_loop(task, **settings)

    with policy(reduce_once=True):
        each_time, weights, once, in_half, by_hand = on_ranks(2, work)[0]
    expected = plain_loop(task, 12, 1, sgd())[0]
    assert each_time == 3 * once
    assert max(difference(weights, expected), difference(by_hand, expected)) < 1e-12
    assert difference(in_half, expected) < 2e-3


@pytest.mark.slow
@pytest.mark.oldest
def test_hybrid_sharding_is_fsdps_own_and_sums_the_replicas_once_a_step():
    task = PartlyUsed(samples=30, layers=2)
    settings = RECIPE | {"batch_size": 16, "clip_norm": 0.5}

    def work():
        with oarlock.Engine(task, layout="zero=3,shard=2", **settings) as engine:
            placements = str(engine.model.norm.weight.placements)
            replicas = engine.model.norm.weight.device_mesh.get_group(0)
            with mock.patch.object(
                torch.distributed, "all_reduce", wraps=torch.distributed.all_reduce
            ) as calls:
                for batch in engine.batches():
                    engine.step(batch)
            sums = sum(
                call.kwargs.get("group") is replicas and call.args[0].numel() > 2
                for call in calls.call_args_list
            )
            results = [weights_of(engine)]
        results += [own_loop(task, layout="zero=2,shard=2", **settings)]
        for layout in ("zero=2,shard=2", "zero=2,pp=2"):
            interleaved = {"pipeline_schedule": "interleaved"} if "pp" in layout else {}
            results.append(run_engine(task, layout=layout, **settings, **interleaved)[0])
        return placements, sums, results

    with policy(native_fsdp_collectives=True, reduce_once=True):
        placements, sums, results = on_ranks(4, work)[0]
    assert (placements, sums) == ("(Replicate(), Shard(dim=0))", 2 * 3)
    expected = plain_loop(task, 16, 1, sgd(), 0.5)[0]
    assert [difference(each, expected) < 1e-12 for each in results] == [True] * 4


class Routed(Masked):
    """Each of two replicas runs another of two equal blocks."""

    def forward(self, model, batch):
        return model[-1](model[1 + oarlock.comm.rank() // 2](model[0](batch[0])))


@pytest.mark.slow
def test_replicas_that_run_different_blocks_are_stopped_before_their_sums_are_used():
    with (
        policy(native_fsdp_collectives=True),
        pytest.raises(oarlock.TrainingFailed, match="ran different blocks"),
    ):
        on_ranks(4, lambda: run_engine(Routed(), layout="zero=3,shard=2", **RECIPE))

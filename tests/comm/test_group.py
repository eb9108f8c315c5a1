"""Each transport against a local computation."""

import os
import random
import time

import pytest
import torch
from harness import difference, on_ranks, run_engine
from toys import Masked

import oarlock
from oarlock.comm import host, world
from oarlock.comm.shm import group as shared_memory


def values(rank, length, dtype):
    return torch.randint(-9, 9, (length,), generator=torch.Generator().manual_seed(rank + length)).to(dtype)


def check_collectives(group):
    choices, ranks = random.Random(0), range(group.size)
    for length in [0, 1, 2, 1023, 1024, 1025, *(choices.randrange(9000) for _ in range(12))]:
        dtype = choices.choice([torch.float32, torch.float64, torch.bfloat16, torch.int64])
        total = sum(values(rank, length, dtype) for rank in ranks)
        group.all_reduce(summed := values(group.rank, length, dtype))
        assert torch.equal(summed, total)

        in_place = group.empty(length + 3, dtype, torch.device("cpu"))
        group.start_all_reduce(in_place[3:].copy_(values(group.rank, length, dtype)))()
        assert torch.equal(in_place[3:], total) and not in_place[:3].any()

        cuts = sorted(choices.randint(0, length) for _ in ranks[1:])
        parts = values(group.rank, length, dtype).tensor_split(cuts)
        group.reduce_scatter_into(share := torch.empty_like(parts[group.rank]), parts)
        assert torch.equal(share, total.tensor_split(cuts)[group.rank])
        group.reduce_scatter(parts)
        assert torch.equal(parts[group.rank], share)
        group.all_gather(parts)
        assert torch.equal(torch.cat(parts), total)

        group.broadcast(sent := values(group.rank, length, dtype), source := choices.choice(ranks))
        assert torch.equal(sent, values(source, length, dtype))
    assert group.all_gather_json({"rank": "é" * group.rank}) == [{"rank": "é" * rank} for rank in ranks]
    group.all_reduce(noise := torch.randn(5000, generator=torch.Generator().manual_seed(group.rank)))
    return noise


@pytest.mark.parametrize("ranks", [2, 3])
def test_collectives_match_a_local_computation_with_the_same_bits_on_every_rank(ranks, monkeypatch):
    monkeypatch.setattr(shared_memory, "SLOT_BYTES", 4096)
    monkeypatch.setattr(shared_memory, "BLOCK_BYTES", 1024)

    def work():
        worlds = [world.join("cpu", shared, 60) for shared in (True, False)]
        assert [each.transport for each in worlds] == ["shared memory", "gloo"]
        return [check_collectives(each.everyone) for each in worlds]

    first, *others = on_ranks(ranks, work)
    assert all(
        torch.equal(ours, theirs) for other in others for ours, theirs in zip(first, other, strict=True)
    )


def test_a_size_mismatch_in_shared_memory_is_an_error():
    def work():
        everyone = world.join("cpu", True, 60).everyone
        everyone.all_reduce(torch.ones(1 + everyone.rank))

    with pytest.raises(oarlock.TrainingFailed, match="the same collectives"):
        on_ranks(2, work)


@pytest.mark.slow
def test_the_timeout_names_the_rank_that_is_waited_for():
    def work():
        everyone = world.join("cpu", True, 2).everyone
        time.sleep(60 * everyone.rank)
        everyone.barrier()

    with pytest.raises(
        oarlock.TrainingFailed, match=r"wait for rank 1\n  rank 1: at .*test_group.py, line \d+, in work"
    ):
        on_ranks(2, work)


@pytest.mark.parametrize(
    ("room", "remark"), [(0, "ranks communicate by gloo"), (1 << 20, "gradients are sent by gloo")]
)
def test_too_little_shared_memory_on_one_rank_falls_back_to_gloo(room, remark, monkeypatch, capfd):
    def allocate(descriptor, offset, size):
        is_staging = size == 2 * shared_memory.SLOT_BYTES
        if os.environ["RANK"] == "1" and not (room and is_staging):
            raise OSError(28, "No space left on device")
        os.ftruncate(descriptor, size)

    monkeypatch.setattr(os, "posix_fallocate", allocate)
    settings = {"precision": "fp64", "micro_batch_size": 4}
    weights, _ = on_ranks(2, lambda: run_engine(Masked(), **settings))[0]
    assert difference(weights, run_engine(Masked(), **settings)[0]) < 1e-12
    assert capfd.readouterr().err.count(remark) == 1


def test_ranks_on_different_hosts_use_gloo_and_may_name_their_device_differently(monkeypatch):
    monkeypatch.setattr(host, "identity", lambda: os.environ["RANK"])
    transports = on_ranks(2, lambda: world.join(["cpu", "auto"][int(os.environ["RANK"])], True, 60).transport)
    assert transports == ["gloo on lo, 2 hosts"] * 2


def test_ranks_share_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(host, "processors", lambda: [0, 1, 2, 3])
    monkeypatch.setattr(host, "_quota", lambda: 4)
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 4)

    def work():
        torch.set_num_threads(4)
        counts = []
        for settings in ({}, {"threads": 3}):
            with oarlock.Engine(Masked(), **settings):
                counts.append(torch.get_num_threads())
        return [*counts, torch.get_num_threads()]

    assert on_ranks(2, work)[0] == [2, 3, 4]

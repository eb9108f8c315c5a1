"""The public collectives against a local computation, in a program that starts torch.distributed itself."""

import gc
import os
import time
import weakref
from collections import Counter, namedtuple
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from collectives import check_against_plain_pytorch
from harness import on_ranks

import oarlock
from oarlock import comm, torch_private
from oarlock.comm import host
from oarlock.comm.api import external_groups, objects, scope
from oarlock.comm.shm import group as shared_memory

Pair = namedtuple("Pair", "first second")


def check_pytrees(rank):
    used, unused = torch.ones(2, requires_grad=True), torch.ones(rank, requires_grad=rank > 0)
    tree = {"a": Pair(used, [torch.tensor(rank)]), "b": unused, 3: ()}
    gathered = comm.all_gather(dict(reversed(tree.items())) if rank == 1 else tree)
    assert gathered["a"].second[0].tolist() == [0, 1, 2] and len(gathered["b"]) == 3 and gathered[3] == ()
    (gathered["b"] if rank == 0 else gathered["a"].first).mul_(2).sum().backward()
    assert used.grad.tolist() == [4, 4] and (rank == 0 or unused.grad.tolist() == [2] * rank)

    sent = {"z": [torch.tensor(True), (torch.ones(2, 0),)], 1: torch.arange(3.0)}
    received = comm.broadcast(sent if rank == 2 else None, source=2)
    torch.testing.assert_close(received, sent)
    assert list(received) == ["z", 1] and received[1] is not sent[1]
    assert comm.all_gather(torch.ones(rank, 4) if rank else torch.empty(0)).shape == (3, 4)
    assert comm.all_reduce(torch.tensor([torch.nan if rank == 1 else 1.0]), "max").isnan().all()
    assert comm.all_reduce(torch.tensor([rank == 1, False]), "max").tolist() == [True, False]
    assert comm.all_reduce(torch.tensor(60000.0).half(), "mean") == 60000


def check_compression(rank):
    terms = torch.randn(3, 3000, generator=torch.Generator().manual_seed(0))
    for compress, bound in {"fp16": 0.002, "bf16": 0.02, "int8": 0.03}.items():
        term = terms[rank].clone().requires_grad_()
        mean = comm.all_reduce(term, "mean", compress=compress)
        mean.backward(terms[rank])
        for rounded in (mean.detach(), term.grad):
            assert 1e-6 < (rounded - terms.mean(0)).abs().max() < bound
            assert (comm.all_gather(rounded[None]) == rounded).all()


def check_objects(rank):
    def value(place):
        return {
            "text": Counter("é" * place),
            "tensor": torch.arange(place),
            "array": np.ones(place * 900),
        }, None

    def same(got, place):
        return repr(got) == repr(value(place))

    assert all(map(same, comm.all_gather_object(value(rank)), range(3)))
    gathered = comm.gather_object(value(rank), destination=1)
    assert [*map(same, gathered, range(3))] == [True] * 3 if rank == 1 else gathered is None
    assert same(comm.broadcast_object(value(2) if rank == 2 else None, source=2), 2)
    assert same(comm.scatter_object([*map(value, range(3))] if rank == 1 else None, source=1), rank)


class Custom:
    pass


def check_mistakes(rank):
    x, odd = torch.ones(3), rank == 1
    learning = torch.ones(3, requires_grad=True)
    mistakes = {
        r"torch\.float64 \(cpu\) on rank 1": lambda: comm.all_reduce(x.double() if odd else x),
        r"\[2\] on rank 1; the shapes must": lambda: comm.reduce_scatter(x[:2] if odd else x),
        "only dimension 0 may differ": lambda: comm.gather(x[None] if odd else x),
        r"rank 1: the input\['a'\] is of type int": lambda: comm.all_gather({"a": 1 if odd else x}),
        r"only one has a tensor at the input\[1\]": lambda: comm.all_gather([x] * (1 + odd)),
        "did you mean mean": lambda: comm.all_reduce(x, "means" if odd else "sum"),
        r"rank 1 entered all_reduce\(op='max'": lambda: comm.all_reduce(x, "max" if odd else "sum"),
        "rank 1 entered barrier": lambda: comm.barrier() if odd else comm.all_gather_object(1),
        "use an int from 0 to 2": lambda: comm.broadcast(x, 3 if odd else 0),
        "NoneType, not a tensor": lambda: comm.broadcast(None),
        "each of the 3 ranks, and got 2": lambda: comm.all_to_all([x] * (3 - odd)),
        "in entry 2": lambda: comm.scatter([x, x, x.int()] if odd else None, 1),
        "cannot take torch.bool": lambda: comm.all_reduce(x.bool()),
        "plain dense tensor": lambda: comm.all_reduce(x.to_sparse() if odd else x),
        "is on meta": lambda: comm.all_reduce(x.to("meta") if odd else x),
        "the ring only adds": lambda: comm.all_reduce(x, "max", compress="int8"),
        "the ring cannot take torch.int64": lambda: comm.all_reduce(x.long(), algorithm="ring"),
        "make them add up": lambda: comm.reduce_scatter(x, rows=2),
        "detach it, or use all_gather": lambda: comm.gather(learning if odd else x),
        "rank 1's value .*Custom": lambda: comm.gather_object(Custom() if odd else 1),
        "rank 0's value .*Custom": lambda: comm.scatter_object([1, 2, Custom()]),
        "rank 1's value .*lambda": lambda: comm.broadcast_object(lambda: 0, 1),
        "the limit is 100,000": lambda: comm.all_gather_object(torch.ones(30000 * odd)),
        "entered the backward pass of all_reduce": lambda: [
            comm.all_reduce(learning),
            comm.all_reduce(learning),
        ][odd].backward(x),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(oarlock.BadInput, match=message):
            mistake()
        assert comm.all_reduce(x).tolist() == [3, 3, 3]


def check_dummy_micro_batches(rank):
    """Rank 1 has a dummy micro-batch, with NaN for its data and its gradients."""
    is_dummy, calls = rank == 1, []
    x = torch.full((4,), torch.nan if is_dummy else rank + 1.0, requires_grad=True)
    expected = [
        (lambda: comm.all_reduce(x, "mean"), [2] * 4, 1),
        (lambda: comm.all_reduce(x, "mean", algorithm="ring", group=dist.group.WORLD), [2] * 4, 1),
        (lambda: comm.all_reduce(x, "min"), [1] * 4, 2 * (rank == 0)),
        (lambda: comm.all_reduce(comm.all_gather(x)), [2] * 4 + [6] * 4, 4),
        (lambda: comm.reduce_scatter(x, "mean"), [2] * 2, 0.5),
        (lambda: comm.reduce_scatter(comm.all_gather(x), rows=4), [2 * rank + 2] * 4, 2),
        (lambda: comm.broadcast(x, 2), [3] * 4, 2 * (rank == 2)),
        (lambda: comm.scatter([x, 5 * x, x]), [1] * 4, 2 * (rank == 0)),
        (lambda: torch.cat(comm.all_to_all([x, 5 * x, x])), [1] * 4 + [3] * 4, 2),
    ]
    group = external_groups.fastest(dist.group.WORLD)
    with scope.entered(scope.Scope(group, is_dummy, lambda: calls.append(None))):
        for call, values, gradient in expected:
            x.grad, result = None, call()
            result.backward(torch.full_like(result, torch.nan if is_dummy else 1))
            assert len(result) if is_dummy else result.tolist() == values
            assert x.grad.tolist() == [0 if is_dummy else gradient] * 4
        calls.clear()
        reduced, gathered = comm.reduce(x.detach(), 2), comm.gather(x.detach(), 2)
        assert rank != 2 or (reduced.tolist(), gathered.tolist()) == ([4] * 4, [1] * 4 + [3] * 4)
        assert comm.gather_object(rank) == ([0, 2] if rank == 0 else None)
        assert comm.all_gather_object(rank) == ([0, 1, 2] if is_dummy else [0, 2])
        for from_dummy in (comm.broadcast, comm.scatter, comm.broadcast_object, comm.scatter_object):
            with pytest.raises(oarlock.BadInput, match="rank 1, has no samples"):
                from_dummy([x] * 3, 1)
        comm.barrier()
    assert len(calls) == 9
    with scope.entered(scope.Scope(group, dummy=rank > 0)):
        assert comm.all_gather(torch.tensor(rank)).tolist() == [[0], [0, 1, 1], [0, 2, 2]][rank]
        assert comm.all_gather_object(rank) == [[0], [0, 1, 1], [0, 2, 2]][rank]


@pytest.mark.parametrize("transport", ["shared memory", "gloo"])
@pytest.mark.oldest
def test_collectives_and_gradients_match_plain_pytorch_and_mistakes_raise_on_every_rank(
    transport, monkeypatch
):
    monkeypatch.setattr(shared_memory, "SLOT_BYTES", 4096)
    monkeypatch.setattr(shared_memory, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(objects, "MOST_BYTES", 100_000)
    if transport == "gloo":
        monkeypatch.setattr(host, "identity", lambda: os.environ["RANK"])

    def work():
        dist.init_process_group("gloo", timeout=timedelta(seconds=60))
        rank, without_first = comm.rank(), dist.new_group([1, 2])
        check_against_plain_pytorch(None, range(24 if transport == "shared memory" else 8))
        if rank:
            check_against_plain_pytorch(without_first, range(24, 30))
        else:
            with pytest.raises(oarlock.BadInput, match="that this rank belongs to"):
                comm.barrier(group=without_first)
        for check in (
            check_pytrees,
            check_compression,
            check_objects,
            check_mistakes,
            check_dummy_micro_batches,
        ):
            check(rank)
        dist.all_reduce(users_own := torch.ones(1))
        return isinstance(
            external_groups.fastest(dist.group.WORLD), shared_memory.SharedMemoryGroup
        ), users_own.item()

    assert on_ranks(3, work) == [(transport == "shared memory", 3)] * 3


@pytest.mark.unit
def test_collectives_are_harmless_in_one_process():
    check_against_plain_pytorch(None, range(12))
    assert comm.gather_object("x") == ["x"] and comm.scatter_object([comm.broadcast_object(1)]) == 1
    assert comm.barrier() is None and comm.all_gather(tensor=torch.tensor(2)).tolist() == [2]
    with pytest.raises(oarlock.BadInput, match="Custom"):
        comm.broadcast_object(Custom())


def test_shared_memory_keeps_to_the_users_timeout_and_lets_a_destroyed_group_go():
    def work():
        dist.init_process_group("gloo")
        group = dist.new_group()
        dist.barrier()
        timeout, torch_private.gloo_timeout = torch_private.gloo_timeout(group), lambda _: 0.3
        comm.barrier(group=group)
        if comm.rank() == 0:
            started = time.monotonic()
            with pytest.raises(oarlock.TrainingFailed, match=r"waited 0\.3 s for rank 1"):
                comm.barrier(group=group)
            assert time.monotonic() - started < 10
        dist.barrier()
        remains = [weakref.ref(group), weakref.ref(external_groups.fastest(group))]
        dist.destroy_process_group(group)
        del group
        gc.collect()
        return timeout, [each() is None for each in remains]

    assert on_ranks(2, work) == [(dist.default_pg_timeout.total_seconds(), [True, True])] * 2

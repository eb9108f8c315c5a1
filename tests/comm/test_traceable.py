"""The collectives for use inside layers, against a computation of all ranks' results in one process."""

import pytest
import torch
import torch.distributed as dist
from harness import on_ranks
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from oarlock.comm import stats, traceable, world
from oarlock.comm.group import Group

# Row i has what rank i sends to each rank. Rank 2 receives nothing.
COUNTS = [[1, 5, 0], [0, 6, 0], [4, 2, 0]]


def received_by(rank):
    return [row[rank] for row in COUNTS]


CASES = {
    "all_reduce": (traceable.all_reduce, lambda every, rank: sum(every)),
    **{
        f"all_gather {dim}": (
            lambda mine, group, dim=dim: traceable.all_gather(mine, group, dim),
            lambda every, rank, dim=dim: torch.cat(every, dim),
        )
        for dim in (0, -1)
    },
    **{
        f"reduce_scatter {dim}": (
            lambda mine, group, dim=dim: traceable.reduce_scatter(mine, group, dim),
            lambda every, rank, dim=dim: sum(every).chunk(3, dim)[rank],
        )
        for dim in (0, 1)
    },
    "all_to_all": (
        lambda mine, group: traceable.all_to_all(mine, group, COUNTS[group.rank], received_by(group.rank)),
        lambda every, rank: torch.cat(
            [each.split(row)[rank] for each, row in zip(every, COUNTS, strict=True)]
        ),
    ),
}


def inputs(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(2, 3, 6, dtype=dtype, generator=generator).transpose(0, 2).requires_grad_()
        for _ in range(3)
    ]


def check(collective, reference, group, order=2, dtype=torch.float64):
    every, mine = inputs(dtype), inputs(dtype)[group.rank]
    ours, theirs = [collective(mine, group)], [reference(every, rank) for rank in range(3)]
    torch.testing.assert_close(ours[0], theirs[group.rank], rtol=1e-12, atol=1e-12)
    for left in reversed(range(order)):
        ours = torch.autograd.grad((group.rank + 1) * ours[0].sin().sum().real, mine, create_graph=left > 0)
        loss = sum((rank + 1) * each.sin().sum().real for rank, each in enumerate(theirs))
        theirs = torch.autograd.grad(loss, every, create_graph=True)
        torch.testing.assert_close(ours[0], theirs[group.rank], rtol=1e-9, atol=1e-9)


def check_unequal_parts(group):
    for length in (2, 5):
        every = [each[..., 0].T[:, :length] for each in inputs()]
        mine = traceable.reduce_scatter(every[group.rank], group, 1)
        torch.testing.assert_close(mine, sum(every).tensor_split(3, 1)[group.rank])
        torch.testing.assert_close(whole := traceable.all_gather(mine, group, 1, length), sum(every))
        gradient = torch.autograd.grad(whole.square().sum(), every[group.rank])[0]
        torch.testing.assert_close(gradient, 2 * 3 * sum(every))


def both_transports():
    return [world.join("cpu", shared, 60).everyone for shared in (True, False)]


@pytest.mark.oldest
def test_values_and_two_derivatives_are_those_of_one_process():
    def work():
        for group in both_transports():
            check_unequal_parts(group)
            for case in CASES.values():
                before = stats.current().collectives
                check(*case, group)
                assert stats.current().collectives == before + 4
                check(*case, group, order=1, dtype=torch.complex128)

    on_ranks(3, work)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_each_compiles_without_a_break(backend):
    def work():
        for group in both_transports():
            for collective, reference in CASES.values():
                check(collective, reference, group, order=0)
                check(torch.compile(collective, backend=backend, fullgraph=True), reference, group, order=1)

    on_ranks(3, work)


def test_a_group_of_one_returns_the_input():
    mine = torch.ones(6, 3)
    assert all(collective(mine, Group()) is mine for collective, _ in CASES.values())


def test_fake_tensors_on_the_fake_process_group_get_the_right_shapes():
    dist.init_process_group("fake", rank=1, world_size=3, store=FakeStore())
    try:
        with FakeTensorMode():
            for collective, reference in CASES.values():
                mine = torch.empty(6, 3, 2, requires_grad=True)
                result = collective(mine, Group(dist.group.WORLD))
                result.sum().backward()
                assert (result.shape, mine.grad.shape) == (reference([mine] * 3, 1).shape, mine.shape)
    finally:
        dist.destroy_process_group()

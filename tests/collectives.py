"""Random calls of the public collectives, checked against a local computation."""

import random

import torch

from oarlock import comm

REDUCE = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
SUMMABLE = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.int64]
SHAPES = [(), (0,), (1,), (5,), (2, 0), (7, 3), (2, 3, 2), (700,)]


def tensor(choices, shape, dtype):
    """Small whole numbers, whose sums are exact, and often not contiguous."""
    generator = torch.Generator().manual_seed(choices.randrange(2**31))
    values = torch.randint(-4, 5, (*shape, 2), generator=generator)
    if dtype.is_complex:
        return torch.view_as_complex(values.float()).conj()
    return values.to(dtype)[..., 0] if choices.random() < 0.5 else values[..., 0].to(dtype).contiguous()


def cases(choices, size):
    """Each rank's input, the call, and each rank's result in plain PyTorch."""
    ranks, root, shape = range(size), choices.randrange(size), choices.choice(SHAPES)
    op, dtype = choices.choice(list(REDUCE)), choices.choice([torch.float64, choices.choice(SUMMABLE)])
    if (op == "mean" and dtype == torch.int64) or (op in ("max", "min") and dtype.is_complex):
        dtype = torch.float32
    moved = choices.choice([dtype, dtype, torch.bool, torch.int16])
    equal = [tensor(choices, shape, dtype) for _ in ranks]
    ragged = [tensor(choices, (choices.choice([0, 1, 300]), *shape[1:]), moved) for _ in ranks]
    table = [[tensor(choices, choices.choice(SHAPES), moved) for _ in ranks] for _ in ranks]
    cuts = sorted(choices.randint(0, shape[0] if shape else 1) for _ in ranks[1:])
    rows = [len(part) for part in torch.atleast_1d(equal[0]).tensor_split(cuts)]

    def total(inputs):
        return REDUCE[op](torch.stack(inputs), 0)

    def only_root(value):
        return [value if rank == root else None for rank in ranks]

    def given(value, group):
        return value if comm.rank(group) == root else None

    yield "all_reduce", equal, lambda x, g: comm.all_reduce(x, op, group=g), lambda xs: [total(xs)] * size
    if dtype.is_floating_point and op in ("sum", "mean"):
        ring = lambda x, g: comm.all_reduce(x, op, algorithm="ring", group=g)  # noqa: E731
        yield "ring", equal, ring, lambda xs: [total(xs)] * size
    yield "reduce", equal, lambda x, g: comm.reduce(x, root, op, group=g), lambda xs: only_root(total(xs))
    yield (
        "reduce_scatter",
        equal,
        lambda x, g: comm.reduce_scatter(x, op, group=g),
        lambda xs: torch.atleast_1d(total(xs)).tensor_split(size),
    )
    yield (
        "reduce_scatter by rows",
        equal,
        lambda x, g: comm.reduce_scatter(x, op, rows=rows[comm.rank(g)], group=g),
        lambda xs: torch.atleast_1d(total(xs)).split(rows),
    )
    yield "all_gather", ragged, lambda x, g: comm.all_gather(x, group=g), lambda xs: [torch.cat(xs)] * size
    yield "gather", ragged, lambda x, g: comm.gather(x, root, group=g), lambda xs: only_root(torch.cat(xs))
    yield "broadcast", ragged, lambda x, g: comm.broadcast(x, root, group=g), lambda xs: [xs[root]] * size
    yield "scatter", table, lambda x, g: comm.scatter(given(x, g), root, group=g), lambda xs: xs[root]
    yield (
        "all_to_all",
        table,
        lambda x, g: comm.all_to_all(x, group=g),
        lambda xs: [[row[rank] for row in xs] for rank in ranks],
    )


def leaves(value):
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


def loss_of(result, rank):
    """Different on each rank, and for each element."""
    weighted = (
        each * ((torch.arange(each.numel()) + index) % 3 + rank).view(each.shape)
        for index, each in enumerate(leaves(result))
    )
    return sum(each.sum().real for each in weighted)


def check_against_plain_pytorch(group, seeds):
    rank, size = comm.rank(group), comm.size(group)
    for seed in seeds:
        choices = random.Random(seed)
        for name, inputs, call, reference in cases(choices, size):
            sample = leaves(inputs)[0]
            learns = name not in ("reduce", "gather") and (sample.is_floating_point() or sample.is_complex())
            for each in leaves(inputs):
                each.grad = None
                each.requires_grad_(learns and choices.random() < 0.7)
            before = [each.detach().clone() for each in leaves(inputs)]
            result, expected = call(inputs[rank], group), reference(inputs)
            close = {"msg": lambda text, case=(name, seed): f"{case}: {text}"}
            torch.testing.assert_close(result, expected[rank], **close)
            assert all(map(torch.equal, before, leaves(inputs)))
            whole = sum(loss_of(each, place) for place, each in enumerate(expected)) if learns else None
            if not (learns and whole.requires_grad):
                continue
            loss_of(result, rank).backward()
            for own in (each for each in leaves(inputs[rank]) if each.requires_grad):
                (wanted,) = torch.autograd.grad(whole, own, retain_graph=True, materialize_grads=True)
                tolerance = {"rtol": 0.02, "atol": 0.02} if own.itemsize == 2 else {}
                got = torch.zeros_like(own) if own.grad is None else own.grad
                torch.testing.assert_close(got, wanted, **close, **tolerance)

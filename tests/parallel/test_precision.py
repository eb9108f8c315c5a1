"""Half precision: exact counts of bytes and of the dtypes of matrix products, on models of 12 blocks."""

import gc

import counting
import pytest
import torch
from harness import difference, on_ranks, run_engine
from language_models import VOCABULARY, CheckpointsItself, Deep
from torch import nn
from torch.nn import functional as F
from toys import Masked

import oarlock
from oarlock.parallel.precision import gathered_in_half

BLOCKS, WIDTH = 12, 16
RECIPE = {"lr": 0.1, "batch_size": 4, "micro_batch_size": 2, "shuffle": False, "precision": "bf16"}
BLOCK_MATRICES, BLOCK_VECTORS = 12 * WIDTH**2, 13 * WIDTH
ROOT = (VOCABULARY + 16 + 2) * WIDTH
PADDING = WIDTH
"""Two ranks need an even number of rows in the embedding."""


def in_a_later_step(task, counter, **settings):
    """What `counter` counts in the third step, which has no checks and compiles nothing."""
    with oarlock.Engine(task, epochs=2, **RECIPE | settings) as engine:
        batches = engine.batches()
        engine.step(next(batches))
        engine.step(next(batches))
        with counter() as counted:
            engine.step(next(batches))
        return counted


@pytest.mark.oldest
@pytest.mark.slow
def test_fsdp_gathers_half_the_bytes_and_reduces_in_float32():
    cases = [("zero=3", "fp32"), ("zero=3", "bf16"), ("zero=2", "bf16")]

    def work():
        return [
            dict(in_a_later_step(Deep(), counting.fsdp_bytes, layout=layout, precision=precision))
            for layout, precision in cases
        ]

    full, half, stage_two = on_ranks(2, work)[0]
    root, blocks = ROOT + PADDING, BLOCKS * BLOCK_MATRICES
    in_float32 = {("gathered", "float32"): 4 * root, ("reduced", "float32"): 4 * (root + blocks)}
    assert half == {("gathered", "bfloat16"): 2 * 2 * blocks, **in_float32}
    assert stage_two == {("gathered", "bfloat16"): 2 * blocks, **in_float32}
    blocks += BLOCKS * BLOCK_VECTORS
    assert full == {
        ("gathered", "float32"): 4 * (root + 2 * blocks),
        ("reduced", "float32"): 4 * (root + blocks),
    }


class Weighed(Deep):
    """Notes the bytes that autograd holds when the forward pass is over."""

    storages = ()

    def metrics(self, output, batch):
        self.bytes = sum(storage.nbytes() for storage in self.storages)
        return {}


def bytes_saved(width, family, **settings):
    sizes = {"width": width} if family == "gpt" else {"intermediate_size": width, "experts": "grouped_mm"}
    task = Weighed(family, lengths=[3] * 8, **sizes)
    with counting.graphs(), oarlock.Engine(task, epochs=2, **RECIPE | settings) as engine:
        batches = engine.batches()
        engine.step(next(batches))
        engine.step(next(batches))
        with counting.saved_for_backward() as task.storages:
            engine.step(next(batches))
    return task.bytes


@pytest.mark.parametrize(
    ("family", "compile"),
    [
        ("gpt", False),
        pytest.param("gpt", True, marks=pytest.mark.long),
        pytest.param("mixtral", False, marks=pytest.mark.slow),
    ],
)
def test_no_copy_of_a_blocks_weights_outlives_the_block(family, compile):
    widths = (16, 32, 48)
    saved = on_ranks(
        2, lambda: [bytes_saved(each, family, layout="zero=3", compile=compile) for each in widths]
    )
    small, middle, large = saved[0]
    if family == "gpt":
        # Activations grow with the width, and a block's weights with its square.
        assert large - middle == middle - small > 0
    else:
        # The activations of 4 tokens grow by less than the weights of one of the 8 experts.
        assert 0 < middle - small < BLOCKS * 3 * 16 * 16 * 2


def test_the_count_sees_the_copies_that_autocast_keeps_of_unsharded_weights():
    small, middle, large = (bytes_saved(width, "gpt", batch_size=2) for width in (16, 32, 48))
    assert (large - middle) - (middle - small) == 2 * BLOCKS * BLOCK_MATRICES * 2


def products(task, **settings):
    with counting.graphs():
        return dict(in_a_later_step(task, counting.Products, **settings).counts)


@pytest.mark.parametrize(
    "settings",
    [
        {"layout": "dp=2"},
        {"layout": "zero=3"},
        {"layout": "tp=2", "batch_size": 2},
    ],
    ids=str,
)
def test_every_matrix_product_is_in_half_precision(settings):
    counts = on_ranks(2, lambda: products(Deep(), **settings))[0]
    # Four layers a block, and the head; each has one product forward and two backward.
    assert {dtype for _, dtype in counts} == {"bfloat16"}
    assert sum(counts.values()) == 3 * (4 * BLOCKS + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [("mixtral", {"layout": "dp=2"}), ("qwen3_moe", {"layout": "zero=3", "compile": True})],
    ids=str,
)
def test_hugging_face_experts_compute_in_half_precision(family, settings):
    sizes = (
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8} if "qwen" in family else {}
    )
    task = Deep(family, experts="grouped_mm", **sizes)
    counts = on_ranks(2, lambda: products(task, **settings))[0]
    assert {key: count for key, count in counts.items() if key[0] == "_grouped_mm"} == {
        ("_grouped_mm", "bfloat16"): 3 * 2 * BLOCKS
    }


@pytest.mark.slow
def test_a_hugging_face_layer_still_recomputes_itself_when_its_weights_are_gathered_in_half_precision():
    def work():
        return [sum(products(task("llama"), layout="zero=3").values()) for task in (Deep, CheckpointsItself)]

    kept, recomputed = on_ranks(2, work)[0]
    # Recomputation stops before the last of a block's seven linear layers.
    assert recomputed - kept == 6 * BLOCKS


class Mixture(nn.Module):
    """Its router switches autocast off, as many do."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 2, bias=False), nn.Parameter(0.3 * torch.randn(2, 8, 8))

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            shares = F.linear(x.float(), F.normalize(self.router.weight)).softmax(1)
        ends = torch.tensor([len(x), 2 * len(x)], dtype=torch.int32)
        outputs = torch._grouped_mm(x.float().repeat(2, 1), self.experts.transpose(1, 2), ends)
        return x + (outputs.view(2, -1, 8) * shares.T[..., None]).sum(0)


class Mixed(Masked):
    def model(self):
        return nn.Sequential(nn.Linear(6, 8), *(Mixture() for _ in range(BLOCKS)), nn.Linear(8, 12))


@pytest.mark.parametrize(
    "settings",
    [
        {"layout": "dp=2"},
        {"layout": "zero=3"},
        {"layout": "zero=3", "activation_checkpointing": True},
        {"layout": "zero=3", "compile": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_own_experts_compute_in_half_precision_and_their_router_in_float32(settings):
    counts = on_ranks(2, lambda: products(Mixed(16), **settings))[0]
    passes = 4 if "activation_checkpointing" in settings else 3
    assert counts["_grouped_mm", "bfloat16"] == counts["mm", "float32"] == passes * BLOCKS
    assert ("_grouped_mm", "float32") not in counts


class Anchored(Deep):
    """Its penalty starts at exactly zero, so that rounding the weight would be most of it."""

    def model(self):
        model = super().model()
        self.anchor = model.head.weight.detach().clone()
        return model

    def forward(self, model, batch):
        return model(batch["ids"]), 5000 * (model.head.weight - self.anchor).square().sum()

    def loss(self, output, batch):
        return super().loss(output[0], batch).total + output[1]

    def metrics(self, output, batch):
        return {}


def test_the_loss_reads_unrounded_weights_outside_the_blocks():
    def work():
        return [
            run_engine(Anchored(), layout=each, **RECIPE | {"lr": 1e-5})[0] for each in ("dp=2", "zero=3")
        ]

    assert difference(*on_ranks(2, work)[0]) < 1e-7


@pytest.mark.unit
def test_routers_and_embeddings_are_not_rounded_but_many_small_experts_are():
    def in_half(**layers):
        model = nn.ModuleDict(layers)
        return list(gathered_in_half(model, dict(model.named_parameters())))

    experts = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(100))
    assert len(in_half(experts=experts)) == 99
    assert in_half(router=nn.Linear(64, 2), table=nn.Embedding(4, 4), wide=nn.Linear(64, 256)) == [
        "wide.weight"
    ]
    assert in_half(table=nn.Embedding(64, 64), wide=nn.Linear(64, 256)) == []


def test_autocast_is_torchs_own_again_after_close():
    def dtype():
        with torch.autocast("cpu"):
            return torch._grouped_mm(torch.ones(2, 8), torch.ones(1, 8, 8), torch.tensor([2]).int()).dtype

    gc.collect()
    before = dtype()
    with oarlock.Engine(Mixed(), **RECIPE) as engine:
        assert dtype() == torch.bfloat16
    assert dtype() == before and engine

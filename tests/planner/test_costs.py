import pytest
import torch
from torch import nn

from oarlock.config.layout import Layout
from oarlock.planner.costs import Variant, estimate
from oarlock.planner.hardware import from_table
from oarlock.planner.tracing import Tracer
from oarlock.planner.workload import Workload, transformer

pytestmark = pytest.mark.unit

# Four blocks of width 512.
PARAMETERS = 4 * 12 * 512**2


def on_four_gpus(work, zero):
    """Each rank runs two micro-batches of one sample."""
    return estimate(work, from_table("h100", 4, 8), Variant(Layout(4, 1, 1, zero), 1, False), 8)


@pytest.mark.parametrize(
    ("precision", "zero", "sent"),
    [
        ("fp32", 0, 4 + 4),
        ("bf16", 0, 4 + 4),
        ("bf16", 1, 4 + 4),
        ("fp32", 2, 4 + 4),
        ("bf16", 2, 2 + 4),
        ("fp32", 3, 2 * (4 + 4 + 4)),
        ("bf16", 3, 2 * (2 + 2 + 4)),
        ("fp16", 3, 2 * (2 + 2 + 4)),
    ],
)
def test_fsdp_gathers_in_half_precision_and_reduces_in_float32(precision, zero, sent):
    assert (
        on_four_gpus(transformer(PARAMETERS, 16, precision, 2, 8), zero).traffic == sent * PARAMETERS * 3 / 4
    )


@pytest.mark.parametrize(
    ("precision", "zero", "weights", "buffers"),
    [
        ("fp32", 2, 1 + 4, 4 + 2 * 4 + 16),
        ("bf16", 2, 1 + 2, 4 + 2 * 2 + 16),
        ("fp32", 3, 1, 4 + 4 * 4),
        ("bf16", 3, 1, 4 + 4 * 2),
    ],
)
def test_only_the_gathered_copies_shrink_in_half_precision(precision, zero, weights, buffers):
    work = transformer(PARAMETERS, 16, precision, 2, 8)
    memory = on_four_gpus(work, zero).memory
    assert memory.weights == weights * PARAMETERS
    assert (memory.gradients, memory.optimizer) == (PARAMETERS, 2 * PARAMETERS)
    assert memory.working == buffers * PARAMETERS / 4 + 2 * work.modules[0].largest_output


def test_zero2_reduces_after_each_micro_batch_where_unsharded_gradients_would_crowd_the_gpu():
    work = transformer(7e9, 16, "bf16", 2, 8)
    assert on_four_gpus(work, 2).traffic == pytest.approx((2 + 2 * 4) * work.parameters * 3 / 4)


def test_biases_recurrent_layers_and_frozen_bf16_weights_are_gathered_as_they_are_stored():
    model = nn.ModuleDict(
        {
            "trained": nn.Linear(8, 8),
            "frozen": nn.Linear(8, 8, bias=False).requires_grad_(False),
            "frozen_bf16": nn.Linear(8, 8, bias=False, dtype=torch.bfloat16).requires_grad_(False),
            "recurrent": nn.RNN(8, 8, bias=False),
        }
    )
    modules = Tracer(model, dict.fromkeys(model, False), {}, 1).run(
        lambda: model.trained(torch.ones(1, 8)).sum()
    )
    work = Workload("", modules, "bf16", 2, 8, lambda _: False, lambda _: None)
    gathered, reduced = (64 * 2 + 8 * 4) + 64 * 2 + 64 * 2 + 128 * 4, (72 + 128) * 4
    assert on_four_gpus(work, 2).traffic == (gathered + reduced) * 3 / 4

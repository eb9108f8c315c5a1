from dataclasses import replace

import pytest
import torch
from torch import nn

from oarlock.config.layout import Layout
from oarlock.planner.costs import estimate
from oarlock.planner.hardware import from_table, on_network
from oarlock.planner.parameters import with_weights
from oarlock.planner.stage import Stages, Variant
from oarlock.planner.workload import ModuleCost, Workload, transformer

pytestmark = pytest.mark.unit

# Four blocks of width 512.
PARAMETERS = 4 * 12 * 512**2


def on_four_gpus(work, zero):
    """Each rank runs two micro-batches of one sample."""
    return estimate(Stages(work, from_table("h100", 4, 8)), Variant(Layout(4, 1, 1, zero), 1, False), 8)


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
    ("precision", "zero", "weights"), [("fp32", 2, 1 + 4), ("bf16", 2, 1 + 2), ("fp32", 3, 1), ("bf16", 3, 1)]
)
def test_only_the_gathered_copies_shrink_in_half_precision(precision, zero, weights):
    memory = on_four_gpus(transformer(PARAMETERS, 16, precision, 2, 8), zero).memory
    assert memory.weights == weights * PARAMETERS
    assert (memory.gradients, memory.optimizer) == (PARAMETERS, 2 * PARAMETERS)


def test_zero2_reduces_after_each_micro_batch_where_unsharded_gradients_would_crowd_the_gpu():
    work = transformer(7e9, 16, "bf16", 2, 8)
    assert on_four_gpus(work, 2).traffic == pytest.approx((2 + 2 * 4) * work.parameters * 3 / 4)


def test_a_recurrent_unit_is_gathered_as_it_is_stored_and_small_parameters_are_not_gathered():
    model = nn.ModuleDict(
        {
            "trained": nn.Linear(8, 8),
            "frozen": nn.Linear(8, 8, bias=False).requires_grad_(False),
            "frozen_bf16": nn.Linear(8, 8, bias=False, dtype=torch.bfloat16).requires_grad_(False),
            "recurrent": nn.RNN(8, 8, bias=False),
        }
    )
    modules = with_weights(list(map(ModuleCost, model)), model, (), (), {}, (), False)
    work = Workload("", modules, "bf16", 8, lambda *_: None, lambda _: [0])
    gathered, reduced, bias = 3 * 64 * 2 + 128 * 4, (64 + 128) * 4, 2 * 8 * 4
    assert on_four_gpus(work, 2).traffic == (gathered + reduced + bias) * 3 / 4


def of(layout, hardware=None, context=16, **variant):
    """One sample for each data-parallel rank, in fp32."""
    layout, work = Layout.parse(layout), transformer(PARAMETERS, context, "fp32", 2, 8)
    stages = Stages(work, hardware or from_table("h100", layout.least_ranks, 8))
    return estimate(stages, Variant(layout, 1, False, **variant), layout.dp)


def test_hybrid_sharding_holds_a_groups_share_and_sums_it_between_the_groups():
    hybrid = of("dp=8,shard=2,zero=3")
    assert hybrid.memory.model_state == 16 * PARAMETERS / 2
    assert hybrid.traffic == 12 * PARAMETERS / 2 + 2 * (4 * PARAMETERS / 2) * 3 / 4


def test_cp_divides_the_activations_and_joins_the_ranks_that_zero_shards_over():
    whole, split = (of(layout, context=4096).memory for layout in ("dp=2,zero=3", "dp=2,cp=2,zero=3"))
    assert (split.activations, split.model_state) == (whole.activations / 2, whole.model_state / 2)


def test_sequence_parallelism_saves_memory_for_the_same_traffic():
    plain, split = (of("dp=1,tp=4", context=4096, sequence_parallel=on) for on in (False, True))
    assert split.traffic == plain.traffic
    assert split.memory.activations / plain.memory.activations == pytest.approx(
        (2 + 3 / 4 + 3) / (5 + 3), rel=0.01
    )


@pytest.mark.parametrize(("offload", "on_device", "on_host"), [("optimizer", 8, 16), ("parameters", 0, 16)])
def test_offloading_moves_state_to_the_host_and_takes_time(offload, on_device, on_host):
    plain, offloaded = of("dp=4,zero=3"), of("dp=4,zero=3", offload=offload)
    memory = offloaded.memory
    assert (memory.model_state, memory.on_host) == (on_device * PARAMETERS / 4, on_host * PARAMETERS / 4)
    assert offloaded.seconds > plain.seconds and plain.memory.on_host == 0
    small_host = replace(from_table("h100", 4, 8), host_memory=8 * PARAMETERS)
    assert offloaded.fits and not of("dp=4,zero=3", small_host, offload=offload).fits


def test_tp_across_hosts_is_priced_by_the_network():
    one_host, two_hosts = (on_network(from_table("h100", 8, per_host), "10gbe") for per_host in (8, 4))
    within, across = (of("dp=1,tp=8", each, context=4096) for each in (one_host, two_hosts))
    rates = two_hosts.speeds.between_hosts, two_hosts.speeds.within_host
    assert across.seconds - within.seconds == pytest.approx(across.traffic * (1 / rates[0] - 1 / rates[1]))

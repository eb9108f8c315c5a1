"""Half precision, compiled code and compressed gradients stay as near to float64 as their rounding allows."""

import pytest
from gpu.reference import TOLERANCES, check
from gpu.tasks import InBlocks
from toys import Masked

# The default loss scale begins so high that the first steps are skipped.
HALF = [{"precision": "bf16"}, {"precision": "fp16", "loss_scale": 1024}]
FLOAT32_ERROR = 5e-4
"""A smaller error would mean that the run did not compute in half precision."""


@pytest.mark.parametrize("layout", ["", "dp=2", "dp=2,zero=1", "dp=2,zero=2", "dp=2,zero=3", "tp=2", "pp=2"])
@pytest.mark.parametrize("half", HALF, ids=lambda half: half["precision"])
def test_half_precision_follows_a_plain_loop(device, half, layout):
    assert check(InBlocks(), device, layout=layout, clip_norm=1.0, **half) > FLOAT32_ERROR


def test_amp_chooses_a_half_precision_that_follows_a_plain_loop(device):
    assert check(InBlocks(), device, TOLERANCES["bf16"], precision=None, amp=True) > FLOAT32_ERROR


@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        ("", "fp32"),
        ("", "bf16"),
        ("dp=2", "fp32"),
        ("dp=2,zero=3", "bf16"),
        ("tp=2", "fp32"),
        ("pp=2", "fp32"),
    ],
)
def test_compiled_training_follows_a_plain_loop(device, layout, precision):
    check(InBlocks(), device, compile=True, layout=layout, precision=precision, micro_batch_size=4)


@pytest.mark.parametrize(("method", "tolerance"), [("fp16", 2e-3), ("bf16", 2e-2), ("int8", 0.1)])
def test_rounded_gradients_follow_a_plain_loop(device, method, tolerance):
    assert check(Masked(), device, tolerance, nproc=2, compress=method) > 1e-6


def test_powersgd_loses_nothing_of_a_gradient_of_its_rank(device):
    """Two samples give each matrix a gradient of rank 2."""
    factors = {"compress": "powersgd", "powersgd_rank": 2, "powersgd_start": 0}
    check(Masked(samples=12), device, 1e-6, nproc=2, batch_size=2, micro_batch_size=1, **factors)

import math

import pytest
import torch
from harness import on_ranks
from hypothesis import given
from hypothesis import strategies as st

from oarlock.comm import world
from oarlock.comm.compression import codecs, ring

# The most that a value is off, as a share of the largest.
ERRORS = {"fp16": 2**-11, "bf16": 2**-8, "int8": 0.5 / 127}


def values(length, seed):
    return torch.randn(length, generator=torch.Generator().manual_seed(seed))


@pytest.mark.unit
@given(st.sampled_from(list(ERRORS)), st.integers(1, 700), st.integers(-30, 30), st.booleans())
def test_a_codec_keeps_values_of_any_size_within_its_bound(name, length, exponent, double):
    codec, plain = codecs.BY_NAME[name], values(length, length).to(torch.float64 if double else torch.float32)
    payload = codec.encode(plain := plain * 10.0**exponent)
    assert payload.dtype == torch.uint8 and len(payload) == codec.size(plain)
    assert (codec.decode(payload, plain) - plain).abs().max() <= 1.001 * ERRORS[name] * plain.abs().max()


@pytest.mark.unit
@pytest.mark.parametrize("codec", codecs.BY_NAME.values())
def test_a_codec_keeps_zeros_and_hides_no_nan_or_infinity(codec):
    zeros = torch.zeros(300)
    assert torch.equal(codec.decode(codec.encode(zeros), zeros), zeros)
    for bad in (math.nan, math.inf):
        zeros[290] = bad
        assert not codec.decode(codec.encode(zeros), zeros)[290].isfinite()


@pytest.mark.parametrize("ranks", [2, 5])
def test_the_ring_sums_any_length_to_the_same_bits_and_keeps_what_it_rounded_off(ranks, monkeypatch):
    monkeypatch.setattr(ring, "SEGMENT", 20)
    cases = [(name, length) for name in (None, *ERRORS) for length in (0, 1, 4, 101, 1013)]

    def work():
        group, results = world.join("cpu", False, 60).everyone, []
        for name, length in cases:
            flat, residual = values(length, group.rank), torch.full((length,), 0.01)
            sent = ring.all_reduce(group, flat, codecs.BY_NAME.get(name, codecs.EXACT), residual)
            results.append((flat, residual, sent))
        return results

    for (name, length), found in zip(cases, zip(*on_ranks(ranks, work), strict=True), strict=True):
        sums, residuals, sent = zip(*found, strict=True)
        exact = sum(values(length, rank).double() + 0.01 for rank in range(ranks)).float()
        assert all(torch.equal(each, sums[0]) for each in sums)
        torch.testing.assert_close(sums[0], exact, rtol=0, atol=1e-5 + 8 * ranks * ERRORS.get(name, 0))
        torch.testing.assert_close(sums[0] + sum(residuals), exact, rtol=0, atol=1e-5)
        if name in (None, "bf16"):
            assert sum(sent) == 2 * (ranks - 1) * length * (2 if name else 4)

"""The weighted mean of the silos' updates, for each kind of tensor."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from oarlock.federation.coordinator import aggregation
from oarlock.federation.flat_files import BLOCK, FlatFile
from oarlock.federation.protocol import ModelSchema
from oarlock.federation.strategies import built_in, scaffold

pytestmark = pytest.mark.unit


def aggregated(model, sent, roles, order=1):
    for folder in ("before", "after"):
        Path(folder).mkdir(exist_ok=True)
    save_file(model, "before/model.safetensors"), save_file({}, "before/state.safetensors")
    updates = []
    for place, (weight, tensors) in enumerate(sent):
        save_file(tensors, path := Path(f"{place}.safetensors"))
        updates.append(aggregation.Update(f"silo-{place}", weight, 1, FlatFile(path)))
    schema = ModelSchema(forms=updates[0].file.specs, roles=dict.fromkeys(model, "buffer") | roles)
    aggregation.Aggregation(
        Path("before"),
        Path("after"),
        updates[::order],
        schema,
        built_in.choose("fedavg", {}, None),
        aggregation.Guards(),
    ).run(None)
    return {key: value.clone() for key, value in load_file("after/model.safetensors").items()}


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64]
)
def test_sums_are_in_higher_precision_and_do_not_depend_on_the_order_of_arrival(dtype):
    generator = torch.Generator().manual_seed(0)
    first, *values = torch.randn(8, BLOCK + 3, generator=generator, dtype=dtype)
    sent = [(place + 1, {"w": each.clone()}) for place, each in enumerate(values)]
    forwards, backwards = (
        aggregated({"w": first.clone()}, sent, {"w": "parameter"}, order)["w"] for order in (1, -1)
    )
    wide = torch.promote_types(dtype, torch.float64)
    exact = sum(weight * each["w"].to(wide) for weight, each in sent) / 28
    assert forwards.dtype == dtype and torch.equal(forwards, backwards)
    assert (
        (forwards.to(wide) - exact).abs()
        <= exact.abs() * torch.finfo(dtype).eps * 0.51 + 1e-7 * (dtype == torch.float16) + 1e-14
    ).all()


def test_integer_buffers_round_their_change_away_from_zero_and_booleans_take_the_majority():
    def tensors(counts, flags):
        return {
            "counts": 2**60 + torch.tensor(counts),
            "flags": torch.tensor(flags).bool(),
            "empty": torch.zeros(0),
        }

    sent = [
        (1, tensors([3, 1, -1, 0], [1, 0, 0])),
        (1, tensors([3, 0, 0, 0], [1, 1, 0])),
        (1, tensors([3, 0, 0, 0], [0, 0, 1])),
    ]
    result = aggregated(tensors([0, 0, 0, 0], [0, 0, 1]), sent, {})
    assert (result["counts"] - 2**60).tolist() == [3, 1, -1, 0]
    assert result["flags"].tolist() == [True, False, False]


@given(st.lists(st.sets(st.sampled_from("abcd"), min_size=1), min_size=1, max_size=6), st.booleans())
def test_scaffolds_global_variate_stays_the_mean_of_all_silos_under_sampling(samples, uniform):
    sizes = dict.fromkeys("abcd", 1.0) if uniform else dict(zip("abcd", (1.0, 2.0, 5.0, 9.0), strict=True))
    variate, own, seen = 0.0, dict.fromkeys("abcd", 0.0), {}
    for number, sample in enumerate([*samples, *([] if uniform else [set("abcd")])]):
        control = scaffold.control_shares(
            seen, after := seen | {silo: sizes[silo] for silo in sample}, (4, 4)
        )
        changes = {silo: ord(silo) % 5 - number for silo in sample}
        variate, seen = (
            control.kept * variate + sum(control.shares[silo] * changes[silo] for silo in sample),
            after,
        )
        own = {silo: value + changes.get(silo, 0) for silo, value in own.items()}
    assert variate == pytest.approx(
        sum(sizes[silo] * own[silo] for silo in own) / sum(sizes.values()), abs=1e-9
    )


def test_a_buffer_that_starts_at_infinity_takes_the_silos_mean():
    sent = [(1, {"least": torch.tensor([2.0, torch.inf])}), (1, {"least": torch.tensor([4.0, torch.inf])})]
    assert aggregated({"least": torch.full([2], torch.inf)}, sent, {})["least"].tolist() == [3, torch.inf]

"""Properties of the pieces: rounds, chunks, sums and partitions."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from oarlock.federation import partitions, rounds
from oarlock.federation.coordinator import aggregation
from oarlock.federation.flat_files import BLOCK, FlatFile
from oarlock.federation.protocol import ModelSchema, Refused
from oarlock.federation.silo import machine
from oarlock.federation.strategies import server
from oarlock.federation.transport.chunks import IncomingFile, manifest_of

SILOS = st.sets(st.sampled_from("abcde"))


@given(SILOS, SILOS, SILOS, st.none() | st.integers(1, 5), st.booleans())
def test_a_round_closes_only_on_its_quorum_and_is_never_stuck_in_silence(
    accepted, refused, alive, quorum, overdue
):
    state = rounds.RoundTracker(
        1, list("abcde"), 0, quorum, 10, accepted, dict.fromkeys(refused - accepted, "why")
    )
    now = 10 if overdue else 9
    working = set(state.missing) & alive
    if state.can_close(now, alive):
        assert len(accepted) >= (quorum or max(1, 5 - len(state.refused))) and (overdue or not working)
        assert state.hindrance(now, alive) is None
    elif not working or overdue:
        assert all(f"{silo} (" in state.hindrance(now, alive) for silo in state.missing)


def test_a_sample_of_silos_depends_on_the_seed_and_the_round_and_is_fair():
    drawn = [rounds.select("abcde", 2, 0, number) for number in range(500)]
    assert drawn == [rounds.select("edcba", 2, 0, number) for number in range(500)]
    assert drawn != [rounds.select("abcde", 2, 1, number) for number in range(500)]
    assert all(160 < sum(silo in each for each in drawn) < 240 for silo in "abcde")


@given(st.binary(min_size=1, max_size=50), st.binary(max_size=60), st.integers(0, 50))
def test_chunks_repair_whatever_lies_there_and_a_damaged_one_is_refused(content, junk, intact):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for module in ("protocol", "transport.chunks"):
            patch.setattr(f"oarlock.federation.{module}.CHUNK_BYTES", 8)
        (source := Path(folder, "source")).write_bytes(content)
        (target := Path(folder, "target")).write_bytes(content[:intact] + junk)
        incoming = IncomingFile(target, manifest_of(source))
        assert incoming.next_chunk >= min(intact, len(content)) // 8
        while not incoming.is_complete:
            right = content[8 * incoming.next_chunk :][:8]
            for wrong in (right[:-1], right + b"!", bytes([right[0] ^ 1]) + right[1:]):
                with pytest.raises(Refused):
                    (writer := incoming.begin(incoming.next_chunk)).write(wrong)
                    writer.finish()
            stale, writer = incoming.begin(incoming.next_chunk), incoming.begin(incoming.next_chunk)
            writer.write(right), writer.finish()
            with pytest.raises(Refused):
                stale.write(b"x")
        assert target.read_bytes() == content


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
        server.choose("fedavg", {}, None),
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
        control = aggregation.control_shares(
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


@given(
    st.sampled_from(["iid", "dirichlet:0.1", "dirichlet:5", "classes:2"]),
    st.integers(5, 12),
    st.integers(0, 99),
)
def test_a_partition_gives_each_sample_to_one_silo(rule, parts, seed):
    labels = np.zeros(600, int) if rule == "iid" else np.random.RandomState(seed).randint(10, size=600)
    divided = partitions.divide(labels, partitions.shares_of(labels, rule, parts, seed), parts, seed)
    assert sorted(np.concatenate(divided)) == list(range(600)) and all(map(len, divided))
    classes = [len(set(labels[each])) for each in divided]
    if rule == "iid":
        assert np.ptp([len(each) for each in divided]) <= 1
    else:
        assert {
            "classes:2": set(classes) == {2},
            "dirichlet:0.1": np.mean(classes) < 7,
            "dirichlet:5": np.mean(classes) > 7,
        }[rule]


def test_gpu_use_is_read_from_nvidia_smi(monkeypatch, tmp_path):
    Path("nvidia-smi").write_text("#!/bin/sh\necho '20, 1024'\necho '60, 1024'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (machine.usage(True).gpu, machine.usage(True).gpu_memory, machine.usage(False).gpu) == (
        40,
        2**31,
        None,
    )


def test_a_round_that_is_short_of_silos_takes_in_others_and_keeps_those_that_it_has():
    state = rounds.RoundTracker(1, ["a", "b"], 0, quorum=2, accepted={"a", "b"})
    assert not state.reselect("abc", None, 0)
    assert state.reselect("ac", None, 0) and (state.selected, state.accepted) == (["a", "c"], {"a"})
    assert state.reselect("acde", 3, 0) and len(state.selected) == 3 and {"a", "c"} < set(state.selected)


def test_a_buffer_that_starts_at_infinity_takes_the_silos_mean():
    sent = [(1, {"least": torch.tensor([2.0, torch.inf])}), (1, {"least": torch.tensor([4.0, torch.inf])})]
    assert aggregated({"least": torch.full([2], torch.inf)}, sent, {})["least"].tolist() == [3, torch.inf]


def test_a_join_that_a_broker_held_back_does_not_bring_a_replaced_session_back():
    replays = pytest.importorskip("oarlock.federation.transport.mqtt.server").ReplayFilter()
    asked = [("old", "plan"), ("new", "plan"), ("new", "join"), ("old", "join"), ("new", "join")]
    assert [replays.is_superseded("a", *each) for each in asked] == [False, False, False, True, False]

"""Small tensors are read, checked, summed and written in buckets, with the results that they would have one by one."""

import math
import os
from pathlib import Path

import pytest
import torch
from federations import flat_file
from safetensors.torch import load_file, save_file

from oarlock import fed
from oarlock.checkpoint.tensor_files import DTYPES, serialised, widest_first
from oarlock.errors import TrainingFailed
from oarlock.federation import array_silo, flat_files, update_checks
from oarlock.federation.coordinator import aggregation
from oarlock.federation.flat_files import BLOCK, FlatFile
from oarlock.federation.protocol import ModelSchema
from oarlock.federation.strategies import base, built_in
from oarlock.federation.transport import chunks


def many(seed, dtypes=(torch.float32,), count=60):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(), (0,), (3, 5), (7,), (BLOCK // 2 + 1,)]
    return {
        f"t{place}": torch.randn(
            shapes[place % 5 if place < 20 else place % 4],
            generator=generator,
            dtype=dtypes[place % len(dtypes)],
        )
        for place in range(count)
    }


def aggregated(aggregator, models, rounds=1):
    """The first of `models` is the global one. Every third tensor is a buffer."""
    first, *files = (flat_file(f"{place}/model.safetensors", **each) for place, each in enumerate(models))
    roles = {name: "parameter" if place % 3 else "buffer" for place, name in enumerate(models[0])}
    schema, folder = ModelSchema(forms=first.specs, roles=roles), first.path.parent
    FlatFile.create(folder / "state.safetensors", aggregation.state_specs(schema, aggregator))
    updates = [aggregation.Update(f"silo-{place}", place + 2, 1, each) for place, each in enumerate(files)]
    for number in range(rounds):
        (after := Path(f"round-{number}")).mkdir(exist_ok=True)
        aggregation.Aggregation(folder, after, updates, schema, aggregator, aggregation.Guards()).run(None)
        folder = after
    return [(folder / f"{name}.safetensors").read_bytes() for name in ("model", "state")]


@pytest.mark.parametrize("algorithm", ["fedavg", "diloco", "fedyogi"])
@pytest.mark.unit
def test_buckets_give_the_bits_of_one_tensor_at_a_time(algorithm, monkeypatch):
    models = [
        many(
            seed,
            (
                torch.float32,
                torch.float64,
                torch.bfloat16,
                torch.complex64,
                torch.float32,
                torch.float16,
                torch.float64,
            ),
        )
        for seed in range(4)
    ]
    aggregator = built_in.choose(algorithm, {}, None)
    together = aggregated(aggregator, models, rounds=2)
    monkeypatch.setattr(
        flat_files,
        "buckets",
        lambda specs, kind: (
            {name: block} for name, spec in specs.items() for block in flat_files.blocks(spec)
        ),
    )
    assert aggregated(aggregator, models, rounds=2) == together


@pytest.mark.unit
def test_a_users_element_wise_rule_gets_each_parameter_under_its_own_name():
    seen = {}

    class Own(base.Aggregator):
        element_wise = True

        def step(self, name, change, state):
            seen[name] = len(change)
            return change

    aggregated(Own(), models := [many(0), many(1)])
    assert seen == {
        name: each.numel()
        for place, (name, each) in enumerate(models[0].items())
        if place % 3 and each.numel()
    }


@pytest.mark.unit
def test_an_overflow_in_a_bucket_names_its_tensor():
    models = [{name: torch.zeros(2) for name in "abcde"} for _ in range(2)]
    models[1]["c"] += 1e38
    with pytest.raises(TrainingFailed, match=r"^c is not finite"):
        aggregated(built_in.choose("fedavg", {"server_lr": 10}, None), models)


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("t22", math.nan, "t22 holds a NaN"),
        ("t22", 1e9, "t22 holds a value of magnitude 1e+09, beyond --max-value, 100"),
        ("t23", math.inf, "t23 holds an infinity"),
        ("t23", 1e9, None),
    ],
)
@pytest.mark.unit
def test_one_bad_value_among_many_tensors_is_named_and_buffers_may_be_large(name, value, complaint):
    model, sent = flat_file("model", **many(0)), many(1)
    sent[name].view(-1)[-1] = value
    buffers = {"t23": model.specs["t23"]}
    assert update_checks.check_values(flat_file("update", **sent), model, buffers, 100) == complaint


@pytest.mark.unit
def test_2000_small_tensors_are_checked_in_one_read(monkeypatch):
    update, reads, read = (
        flat_file("update", **{f"t{place}": torch.ones(8) for place in range(2000)}),
        [],
        os.preadv,
    )
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(arguments) or read(*arguments))
    assert update_checks.check_values(update, update, {}, 2) is None and len(reads) == 1


@pytest.mark.parametrize("spare_bytes", [None, 5, 1 << 22])
@pytest.mark.unit
def test_a_whole_file_has_an_exports_bytes_whatever_spare_it_is_written_over(spare_bytes):
    tensors = many(0) | {code: torch.ones(3, 2).to(dtype).T for code, dtype in DTYPES.items()}
    tensors["large"] = torch.rand(2, BLOCK).T
    if spare_bytes:
        Path("update.spare").write_bytes(b"\xff" * spare_bytes)
    array_silo.write_tensors(tensors, path := Path("update.safetensors"))
    layouts = widest_first(array_silo.layouts_of(tensors))
    assert path.read_bytes() == b"".join(serialised(layouts, map(tensors.get, layouts), {}))
    assert not Path("update.spare").exists() and torch.equal(load_file(path)["large"], tensors["large"])


@pytest.mark.unit
def test_a_file_that_is_cut_short_is_refused_although_its_header_is_known():
    file = flat_file("model", w=torch.ones(100))
    os.truncate(file.path, file.path.stat().st_size - 4)
    with pytest.raises(ValueError, match="header"):
        FlatFile(file.path)
    with pytest.raises(OSError, match="cut short"):
        file.read_full("w")


@pytest.mark.unit
def test_a_transfer_takes_over_a_spare_file_and_trusts_none_of_it():
    save_file({"w": torch.ones(9)}, source := Path("source"))
    (spare := Path("target.spare")).write_bytes(source.read_bytes() + b"more")
    inode, incoming = spare.stat().st_ino, chunks.IncomingFile(Path("target"), chunks.manifest_of(source))
    assert incoming.next_chunk == 0 and incoming.path.stat().st_ino == inode and not spare.exists()
    (writer := incoming.begin(0)).write(source.read_bytes())
    writer.finish()
    assert incoming.path.read_bytes() == source.read_bytes()


def test_later_updates_are_written_over_spares_and_a_run_leaves_none(monkeypatch):
    had_spare, begin = [], chunks.IncomingFile.__init__

    def noting(self, path, manifest):
        had_spare.append(path.with_suffix(chunks.SPARE).exists())
        begin(self, path, manifest)

    monkeypatch.setattr(chunks.IncomingFile, "__init__", noting)
    fed.simulate("digits", silos=2, rounds=3, local_steps=1, nproc=1, device="cpu", output_dir="run")
    assert had_spare == [False] * 2 + [True] * 4
    assert not list(Path("run").rglob("*.spare"))

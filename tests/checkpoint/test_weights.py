"""The files themselves, --init-from and export."""

import pickle
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import difference, final_weights, weights_of
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, load_file, save_file
from torch import nn
from toys import Masked

import oarlock
from oarlock import cli
from oarlock.checkpoint import folder, hugging_face, save, tensor_files, values
from oarlock.comm.group import Group
from oarlock.shards import ModelState, Part, Region

shapes = st.lists(st.integers(0, 5), max_size=3)


@pytest.mark.unit
@given(
    st.dictionaries(
        st.text("abé/. ", min_size=1), st.tuples(st.sampled_from(list(tensor_files.DTYPES.values())), shapes)
    )
)
def test_the_streaming_writer_makes_files_that_safetensors_reads(specs):
    specs = tensor_files.widest_first(specs)
    tensors = {
        key: (torch.rand(shape[::-1]) * 9).to(dtype).permute(*range(len(shape))[::-1] or [()])
        for key, (dtype, shape) in specs.items()
    }
    content = b"".join(tensor_files.serialised(specs, tensors.values(), {}))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        loaded = load_file(file.name)
        assert loaded.keys() == tensors.keys()
        for key, tensor in tensors.items():
            assert (loaded[key].dtype, loaded[key].tolist()) == (tensor.dtype, tensor.tolist())


@st.composite
def regions(draw, shape):
    region = Region.whole(shape)
    for dim in draw(st.lists(st.sampled_from(range(len(shape))), max_size=3)):
        cuts = sorted(draw(st.lists(st.integers(0, region.local_shape[dim]), min_size=4, max_size=4)))
        region = region.take(dim, [cuts[:2], cuts[2:]])
    return region


@given(st.permutations([(0, 2), (2, 3), (3, 7)]), st.permutations([(0, 1), (1, 5)]), regions((7, 5)))
def test_any_region_can_be_read_from_any_shards(rows, columns, wanted):
    full = torch.arange(35.0).view(7, 5)
    written = Region((7, 5), (tuple(rows), tuple(columns)))
    state = ModelState({"w": (7, 5)}, {}, {"w": Part(written.cut(full), written, owned=True)})
    with tempfile.TemporaryDirectory() as scratch:
        save.save(Path(scratch, "saved"), save.Snapshot(state, {}, {}, {}), Group())
        stored = folder.Checkpoint.open(Path(scratch, "saved")).tensors("model")
        stored.read_into("w", wanted, local := torch.empty(wanted.local_shape))
    picked = [[index for start, stop in spans for index in range(start, stop)] for spans in wanted.spans]
    assert torch.equal(local, full[picked[0]][:, picked[1]])


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@pytest.mark.unit
@given(
    st.recursive(leaves, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(leaves, inner))
)
def test_small_values_keep_their_types(value):
    assert repr(values.decode(values.encode(value, "it"))) == repr(value)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_reader_opens_a_checkpoint():
    run = oarlock.train(Masked(), nproc=2).output_dir
    state = Masked().model().state_dict()
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(run / "checkpoints/step-1/model")))
    assert difference(state, final_weights(run)) == 0


def started_from(path, task=None, **settings):
    with oarlock.Engine(task or Masked(), init_from=path, **settings) as engine:
        assert engine.steps_done == 0
        return weights_of(engine)


@pytest.mark.unit
@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": state, "epoch": 3},
        lambda state: {"model_state_dict": {f"module.{key}": value for key, value in state.items()}},
        lambda state: {
            "model": {f"_orig_mod.module.{key}": value.half().float() for key, value in state.items()}
        },
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_init_from_unwraps_pt_files(wrap, zipped):
    state = {key: value.half().float() for key, value in Masked().model().state_dict().items()}
    torch.save(wrap(state), "old.pt", _use_new_zipfile_serialization=zipped)
    assert difference(started_from("old.pt"), state) == 0


@pytest.mark.unit
def test_init_from_takes_safetensors_checkpoints_and_runs():
    run = oarlock.train(Masked(), lr=1).output_dir
    for path in (run, run / "model.safetensors", run / "checkpoints/step-1"):
        assert difference(started_from(path), final_weights(run)) == 0


class Harmless:
    loads = 0

    def __init__(self):
        self.state = 1

    def __setstate__(self, state):
        Harmless.loads += 1


@pytest.mark.unit
@pytest.mark.parametrize(
    ("name", "write", "complaint"),
    [
        ("object.pt", lambda path: torch.save({"state_dict": {}, "args": Harmless()}, path), "never loaded"),
        ("plain.pkl", lambda path: Path(path).write_bytes(pickle.dumps(Harmless())), "never loaded"),
        ("numbers.pt", lambda path: torch.save({"epoch": 1}, path), "holds no state dict"),
        ("empty.pt", lambda path: Path(path).touch(), "neither safetensors nor"),
        ("cut.safetensors", lambda path: Path(path).write_bytes(b"\x10" + bytes(7) + b"{"), "not a complete"),
        (
            "other.safetensors",
            lambda path: save_file({"w": torch.ones(1)}, path),
            "lacks 0.weight.*has no w$",
        ),
        ("absent.pt", lambda path: None, "does not exist"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(name, write, complaint):
    write(name)
    with pytest.raises(oarlock.BadInput, match=f"{name}.*{complaint}"):
        started_from(name)
    assert Harmless.loads == 0


@pytest.mark.unit
def test_a_new_head_needs_init_partial(capfd):
    state = Masked().model().state_dict() | {"4.bias": torch.ones(5)}
    save_file(state, "old.safetensors")
    with pytest.raises(
        oarlock.BadInput, match=r"4\.bias is \[5\] there and \[12\] in the model; --init-partial"
    ):
        started_from("old.safetensors")
    assert torch.equal(started_from("old.safetensors", init_partial=True)["0.weight"], state["0.weight"])
    assert "4.bias did not come from" in capfd.readouterr().err


def test_tied_weights_export_under_both_keys_and_load_from_either():
    class Tied(Masked):
        def model(self):
            model = nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 12), nn.Linear(12, 12))
            model[2].weight = model[1].weight
            return model

    run = oarlock.train(Tied(), nproc=2).output_dir
    assert cli.run(["export", str(run), "--output", "out/plain.safetensors"]) == 0
    exported = load(Path("out/plain.safetensors").read_bytes())
    Tied().model().load_state_dict(exported, strict=True)
    assert difference(exported, final_weights(run)) == 0
    save_file({key: value for key, value in exported.items() if key != "1.weight"}, "one.safetensors")
    assert difference(started_from("one.safetensors", Tied()), exported) == 0


@pytest.mark.unit
def test_a_single_weights_file_wins_over_an_old_index():
    for name in ("config.json", "model.safetensors"):
        Path(name).touch()
    Path("model.safetensors.index.json").write_text('{"weight_map": {"a": "stale.safetensors"}}')
    assert hugging_face.weight_files(Path()) == [Path("model.safetensors")]

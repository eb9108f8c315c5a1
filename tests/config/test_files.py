"""Settings files: however they are saved, and their limits."""

from pathlib import Path

import pytest

import oarlock
from oarlock.config import files, resolve

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbftask: digits\r\nlr: 1e-3\r\nsteps: 1e2 # c\r\nno-shuffle: yes\r\nnnodes: 2:4\r\nseed: 010\r\n",
        "task: 'digits'\rlr: '0.001'\rsteps: \"100\"\rno_shuffle: 'True'\rnnodes: '2:4'\rseed: 10\r".encode(
            "utf-16"
        ),
        b"---\n{task: digits, lr: 1.0E-3, steps: 100.0, shuffle: No, nnodes: '2:4', seed: '10'}\n",
    ],
)
def test_our_own_files_read_the_same_however_they_are_saved(text):
    Path("own.yaml").write_bytes(text)
    expected = resolve.checked({"lr": 0.001, "steps": 100, "shuffle": False, "nnodes": "2:4", "seed": 10})
    assert files.read(Path("own.yaml")) == ("digits", expected)


def test_names_stay_as_they_are_written_and_numbers_may_have_any_exponent():
    Path("own.yaml").write_text(
        "task: digits\noutput_dir: 1.10\ndata_dir: 1_000\nwandb: no\nresume: yes\nsteps: 1e10\nlr: 1e-4"
    )
    flags = {"output_dir": "1.10", "data_dir": "1_000", "wandb": "no", "resume": "true"}
    expected = resolve.checked(flags | {"steps": "1e10", "lr": "1e-4"})
    assert files.read(Path("own.yaml"))[1] == expected and expected["steps"] == 10**10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task: digits\nset: {a: " + "[" * 30 + "]" * 30 + "}", "nests more than 20 deep"),
        ("task: digits\nset: &a {b: *a}", "nests more than 20 deep"),
        (
            "k0: &k0 [1, 1]\n"
            + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}, *k{n}, *k{n}]\n" for n in range(15)),
            "values",
        ),
        ("task: digits\nset:\n\ta: 1", "line 3.*use spaces"),
        ("task: digits\nlr: !!bool x", "leave the tag out"),
    ],
    ids=range(5),
)
def test_a_file_beyond_the_limits_is_refused(text, message):
    Path("own.yaml").write_text(text)
    with pytest.raises(oarlock.BadInput, match=message):
        files.read(Path("own.yaml"))

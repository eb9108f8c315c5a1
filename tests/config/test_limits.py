"""Sizes that no machine could bear are refused at once, with the limit; and unknown names get fitting advice."""

import json
import time
from pathlib import Path

import pytest

import oarlock
from oarlock import cli
from oarlock.config.federation import FederationSettings
from oarlock.config.resolve import checked
from oarlock.launch import ssh

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("name", "largest", "too_large", "limit"),
    [
        ("nproc", 1024, 1025, "1024"),
        ("workers", 1024, "1e9", "1024"),
        ("threads", 2048, 2049, "2048"),
        ("nnodes", "1:65536", "1:" + "9" * 5000, "65,536"),
        ("layout", "dp=16384,tp=8,pp=8", "dp=16385,tp=8,pp=8", "1,048,576"),
        ("silos", 10_000, 10_001, "10000"),
        ("partitions", 10_000, 10_001, "10000"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_size_has_a_limit(name, largest, too_large, limit):
    assert checked({name: largest}, kind=FederationSettings) == {name: largest}
    with pytest.raises(oarlock.BadInput, match=f"at most {limit}"):
        checked({name: too_large}, kind=FederationSettings)


def test_a_layout_cannot_start_more_ranks_than_nproc_could():
    with pytest.raises(oarlock.BadInput, match="may run at most 1,024"):
        oarlock.train("toys:Masked", layout="dp=1025")


def test_a_count_of_ranks_from_elsewhere_meets_the_same_limit(capsys):
    with pytest.raises(oarlock.BadInput, match="--nproc should be at most 1024"):
        ssh.flags_for({"nproc": 2048})
    assert cli.run(["plan", "--params=7b", "--devices=4096", "--devices-per-host=2048"]) == 2
    Path("ds.json").write_text('{"train_micro_batch_size_per_gpu": 2}')
    assert cli.run(["convert", "ds.json", "--nproc=2048"]) == 0
    assert "\nbatch_size: 4096\n" in capsys.readouterr().out


def test_an_invite_and_a_roster_have_limits():
    Path("invite.json").write_text(" " * (2**20 + 1))
    with pytest.raises(oarlock.BadInput, match="at most 1 MiB"):
        oarlock.fed.join("invite.json", "digits")
    with pytest.raises(oarlock.BadInput, match="at most 10,000 silos"):
        oarlock.fed.init("study", [f"s{number}" for number in range(10_001)])


def test_a_deepspeed_file_of_many_sections_converts_in_linear_time():
    Path("ds.json").write_text(json.dumps({f"s{number}": {"enabled": False} for number in range(10_000)}))
    started = time.process_time()
    assert cli.run(["convert", "ds.json"]) == 0
    assert time.process_time() - started < 3


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("train --max-steps 1", "; here that is set by --steps"),
        (
            "train --warmup_iters=10",
            "; here that is set by --warmup-steps or --warmup-epochs or --warmup-ratio",
        ),
        ("train --output x", "; did you mean --output-dir?"),
        ("train --test-steps 1", ""),
        ("fed serve x --host a", "; here that is set by --listen"),
        ("fed serve x --max-steps 1", "; here that is set by --local-steps"),
        ("fed serve x --nprocs 1", ""),
    ],
)
def test_an_unknown_flag_gets_advice_only_where_that_is_right(words, advice, capsys):
    assert cli.run(words.split()) == 2
    typed = next(word for word in words.split() if word.startswith("--")).partition("=")[0]
    assert capsys.readouterr().err == f"oarlock: error: unknown flag {typed}{advice} (see --help)\n"


def test_an_unknown_key_gets_the_same_advice():
    with pytest.raises(oarlock.BadInput, match="warmup_iters; here that is set by warmup_steps or"):
        checked({"warmup_iters": 10})

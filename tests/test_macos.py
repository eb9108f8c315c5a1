"""Commands reach nothing that only Linux has. macos/sitecustomize.py simulates the other system."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import difference, final_weights, lines
from toys import Noisy

import oarlock

TESTS = Path(__file__).parent
RECIPE = {"precision": "fp64", "batch_size": 8, "micro_batch_size": 4}


def on_macos(*commands):
    """Run the commands in one fresh interpreter, and return what they printed."""
    script = (
        "import sys; from oarlock import cli; sys.exit(any(cli.run(line.split()) for line in sys.argv[1:]))"
    )
    path = [str(TESTS / "macos"), str(TESTS), str(Path(oarlock.__file__).parent.parent)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", script, *commands],
        capture_output=True,
        text=True,
        env=environment,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def train(flags):
    recipe = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in RECIPE.items())
    return f"train toys:Noisy {recipe} --output-dir run {flags}"


def on_linux():
    return final_weights(oarlock.train(Noisy, **RECIPE).output_dir)


@pytest.mark.slow
@pytest.mark.long
def test_the_commands_of_one_process_work():
    Path("ds.json").write_text(json.dumps({"train_batch_size": 8}))
    printed = on_macos(
        "--help",
        "convert ds.json",
        train(""),
        "eval toys:Noisy run",
        "predict toys:Noisy run",
        "export run --output weights.safetensors",
        "plan --params 7e9",
        "plan toys:Noisy",
    )
    assert "batch_size: 8" in printed and "measured on CPU" in printed
    assert Path("predictions.jsonl").exists() and Path("weights.safetensors").exists()
    assert difference(final_weights("run"), on_linux()) < 1e-9


@pytest.mark.long
@pytest.mark.parametrize("flags", ["--workers 1", "--layout zero=3"])
def test_several_ranks_use_gloo_and_give_the_same_weights(flags):
    assert "2 cpu ranks (gloo)" in on_macos(train(f"--nproc 2 {flags}"))
    assert difference(final_weights("run"), on_linux()) < 1e-9


@pytest.mark.long
def test_a_federation_can_be_simulated():
    on_macos("fed simulate toys:Masked --silos 2 --nproc 1 --rounds 1 --output-dir run")
    assert lines("run", "val")[-1]["round"] == 1


@pytest.mark.long
def test_doctor_does_not_miss_shared_memory():
    assert "No problem found" in on_macos("doctor")

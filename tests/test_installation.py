"""What a user installs, run from outside the checkout."""

import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
from harness import lines

import oarlock

ROOT = Path(__file__).parent.parent
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def run(*command, **options):
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def repository():
    """The working tree as a repository of its own, so that uncommitted work is tested too."""
    shutil.copytree(ROOT / "src", "source/src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, "source")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*identity, "commit", "--message=test"]):
        run("git", *words, cwd="source")
    return Path("source").resolve()


def wheel():
    run(sys.executable, "-m", "build", "--wheel", "--outdir=dist", repository())
    return next(Path("dist").glob("*.whl"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [wheel, pytest.param(lambda: f"git+{repository().as_uri()}", marks=pytest.mark.long)],
    ids=["wheel", "git"],
)
def test_an_installed_copy_runs_the_demo(source):
    run(sys.executable, "-m", "venv", "fresh")
    run("fresh/bin/pip", "install", "--no-deps", source())
    # torch is too large to install again. A path in a .pth file does not bring our editable install along.
    packages = next(Path("fresh/lib").glob("*/site-packages"))
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    shutil.rmtree("source")
    assert str(packages) in run("fresh/bin/python", "-c", "import oarlock; print(oarlock.__file__)")
    assert (packages / "oarlock/py.typed").exists() and (packages / "oarlock/tasks/digits.LICENSE").exists()
    assert "runs/digits/model.safetensors" in run(
        "fresh/bin/oarlock", "train", "digits", "--nproc=2", "--device=cpu"
    )
    assert lines("runs/digits")[-1]["accuracy"] > 0.96


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_reaches_91_percent_in_2_epochs_on_2_ranks():
    result = oarlock.train("images", data_dir=FASHION_MNIST, nproc=2, epochs=2)
    assert (result.validation.samples, result.validation.epoch) == (10_000, 2)
    assert result.validation.metrics["accuracy"] >= 0.91


@pytest.mark.long
def test_the_benchmark_runs():
    script = ROOT / "benchmarks/data_parallel.py"
    printed = run(sys.executable, script, "--workloads=resnet", "--rounds=2", "--steps=1", "--no-peers")
    assert all(f"| {name} |" in printed for name in ("Stock DDP", "Tuned DDP", "Ceiling", "Oarlock"))

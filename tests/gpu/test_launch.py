"""Ranks start in a new interpreter whatever it has done before, and can share a GPU."""

import os
import subprocess
import sys

import pytest
import torch
from gpu import shared_gpus
from gpu.reference import assert_run_agrees, plain_loop, settings_for
from toys import Masked

BACKWARD = "torch.ones((), requires_grad=True).backward()"


def check_after(earlier, device):
    settings = settings_for(device, nproc=2, print_freq=1, output_dir="run")
    script = [
        "import pytest, torch, oarlock",
        "from gpu import shared_gpus",
        "shared_gpus.install(pytest.MonkeyPatch())",
        earlier,
        f"oarlock.train('toys:Masked', **{settings!r})",
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(script)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert_run_agrees("run", plain_loop(Masked(), settings), 1e-9)


def test_ranks_start_after_a_backward_pass_on_the_cpu(device):
    check_after(BACKWARD, device)


@pytest.mark.gpu
@pytest.mark.parametrize("earlier", ["pass", "torch.cuda.is_available()", BACKWARD])
def test_cpu_ranks_start_whatever_has_woken_the_driver(earlier):
    check_after(earlier, "cpu")


@pytest.mark.parametrize(("gpus", "indices"), [(1, [0, 0, 0]), (2, [0, 1, 0]), (3, [0, 1, 2])])
def test_ranks_share_gpus_only_if_there_are_too_few(gpus, indices, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert shared_gpus.too_few(3) == (gpus < 3)
    assert [shared_gpus.choose_device("cuda", rank, 3)[0].index for rank in range(3)] == indices
    assert len({shared_gpus.nccl_variables(rank)["NCCL_HOSTID"] for rank in range(3)}) == 3

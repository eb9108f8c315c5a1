"""The tests' tree mirrors src/oarlock, and tests/gpu/ has those of the CUDA path.

Mark a test `unit` if it starts no process and takes well under a second; `slow` if it takes many seconds, or needs
root or a server. `make unit` runs the former, and `make test` all but the latter.
"""

import multiprocessing.process
import os
import subprocess

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)

_STARTS_A_PROCESS = "this test starts a process, so it must not be marked unit"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def on_cpu_unless_marked(request, monkeypatch):
    """The references are computed on the CPU, so `--device auto` must not find a GPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    elif not torch.cuda.device_count():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def shard_tiny_blocks_too(monkeypatch):
    monkeypatch.setattr("oarlock.parallel.fsdp._LEAST_BLOCK", 0)


@pytest.fixture(autouse=True)
def no_process_in_a_unit_test(request, monkeypatch):
    attempts = []

    def refuse(*_, **__):
        attempts.append(None)
        pytest.fail(_STARTS_A_PROCESS)

    if request.node.get_closest_marker("unit"):
        for name in ("fork", "forkpty", "posix_spawn", "system"):
            monkeypatch.setattr(os, name, refuse)
        monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
        monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", refuse)
    yield
    # The code under test may have caught the failure, or met it in another thread.
    assert not attempts, _STARTS_A_PROCESS

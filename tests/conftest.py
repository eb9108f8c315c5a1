import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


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

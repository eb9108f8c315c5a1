"""The CUDA and NCCL path, against a plain PyTorch loop.

A test that takes the `device` fixture exists twice: on CUDA, marked `gpu` (`make gpu`), and on CPU ranks, marked
`rehearsal` (`make gpu DEVICE=cpu`). A test that means nothing without CUDA is marked `gpu` and takes no `device`.
"""

import pytest
from gpu import shared_gpus


@pytest.fixture(
    params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.rehearsal)]
)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def ranks_can_start(monkeypatch, pytestconfig):
    # Once CUDA has started, ranks are new processes, which import the test's file and see no monkeypatch.
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    shared_gpus.install(monkeypatch)

"""Starting ranks, and what the user sees when one fails."""

import os
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch
from harness import difference, final_weights, on_ranks
from toys import Masked, Noisy, Regression, plain_loop, sgd

import oarlock
from oarlock import cli
from oarlock.comm import host
from oarlock.launch import forking

TESTS = Path(__file__).parent.parent


class Failing(Masked):
    def __init__(self, how: str = "forward"):
        super().__init__()
        self.how = how

    def out_of_memory(self, *_):
        raise torch.OutOfMemoryError("simulated: out of memory")

    def loss(self, output, batch):
        if oarlock.comm.rank() == 1:
            if self.how == "backward":
                output.register_hook(self.out_of_memory)
            elif self.how == "exit":
                os._exit(3)
            else:
                self.out_of_memory()
        return super().loss(output, batch)


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("how", ["forward", "backward"])
def test_one_ranks_error_comes_first_once_and_promptly(how, shared_memory):
    started = time.monotonic()
    with pytest.raises(oarlock.TrainingFailed) as raised:
        oarlock.train(Failing(how), nproc=3, batch_size=6, shared_memory=shared_memory)
    message = str(raised.value)
    assert message.startswith("rank 1 failed:\nTraceback") and message.count("Traceback") == 1
    assert "in out_of_memory" in message and "lower --micro-batch-size" in message
    assert time.monotonic() - started < 25


def test_a_rank_that_exits_without_a_word_is_named():
    with pytest.raises(oarlock.TrainingFailed, match="rank 1 exited with code 3"):
        oarlock.train(Failing("exit"), nproc=2, batch_size=6)


def test_the_caller_keeps_its_signal_handlers_and_environment():
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), dict(os.environ)
    oarlock.train(Masked(), nproc=2)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), dict(os.environ)) == before


def test_ranks_can_use_threads_after_their_parent_has():
    def multiply():
        torch.set_num_threads(2)
        return (torch.ones(500, 500).exp() @ torch.ones(500, 500)).sum().item()

    try:
        expected = multiply()
        assert on_ranks(2, multiply) == [expected, expected]
    finally:
        torch.set_num_threads(1)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("asked", "gpus", "expected"),
    [
        ("auto", 2, "cuda:1"),
        ("cuda:2", 4, "cuda:3"),
        ("cpu", 2, "cpu"),
        ("auto", 0, "cpu"),
        ("auto", 1, None),
        ("cuda", 0, None),
    ],
)
def test_the_device_of_the_second_of_two_ranks(asked, gpus, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    if expected:
        assert str(host.choose_device(asked, 1, 2)[0]) == expected
    else:
        with pytest.raises(oarlock.BadInput, match="--device cpu"):
            host.choose_device(asked, 1, 2)


@pytest.mark.parametrize(
    ("child_starts_cuda", "expected"), [(lambda: None, "fork"), (lambda: 1 / 0, "spawn")]
)
def test_ranks_are_forked_only_if_a_child_can_start_cuda(child_starts_cuda, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", child_starts_cuda)
    with forking.start_method(None) as method:
        assert method == expected


def test_what_cannot_reach_spawned_ranks_is_named(monkeypatch):
    monkeypatch.setattr(forking, "_cuda_has_started", lambda: True)
    with pytest.raises(oarlock.BadInput, match=r"has used CUDA.*lambda.*top level of a file"):
        oarlock.train(Masked(), nproc=2, callbacks=[lambda *_: None])
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    notebook.Mine = type("Mine", (Masked,), {"__module__": "__main__"})
    with pytest.raises(oarlock.BadInput, match="Mine is defined in no file"):
        oarlock.train(notebook.Mine(), nproc=2)


def test_ranks_that_are_handed_one_model_in_shared_memory_each_train_their_own():
    # That is how the tensors of a task reach spawned ranks.
    model = Regression().model().share_memory()
    task = type("Ready", (Regression,), {"model": lambda _: model})()
    trained = final_weights(oarlock.train(task, nproc=2, batch_size=10, lr=0.1, shuffle=False).output_dir)
    assert difference(trained, plain_loop(Regression(), 10, 1, sgd())[0]) < 1e-6


@pytest.mark.slow
@pytest.mark.long
def test_ranks_are_spawned_where_a_fork_is_not_safe(monkeypatch):
    monkeypatch.setattr(forking, "_cuda_has_started", lambda: True)
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    settings = {"precision": "fp64", "micro_batch_size": 4, "device": "cpu"}
    spawned, here = (oarlock.train("toys:Noisy", nproc=nproc, **settings).output_dir for nproc in (2, 1))
    assert difference(final_weights(spawned), final_weights(here)) < 1e-9


def torchrun(*words):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "oarlock", *words, "--device=cpu"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


@pytest.mark.slow
def test_the_same_task_runs_under_torchrun():
    flags = ["--precision=fp64", "--micro-batch-size=4", "--batch-size=10", "--epochs=2"]
    done = torchrun("train", f"{TESTS / 'toys.py'}:Noisy", "--output-dir=run", *flags)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("2 cpu ranks (shared memory)") == 1
    expected = oarlock.train(
        Noisy(), precision="fp64", micro_batch_size=4, batch_size=10, epochs=2
    ).output_dir
    assert difference(final_weights("run"), final_weights(expected)) < 1e-9
    refused = torchrun("train", f"{TESTS / 'toys.py'}:Noisy", "--output-dir=run")
    assert refused.stderr.count("already holds a run") == 1
    assert cli.run(["eval", f"{TESTS / 'toys.py'}:Noisy", "run"]) == 0

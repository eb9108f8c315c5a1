"""The tests' tree mirrors src/oarlock, and tests/gpu/ has those of the CUDA path.

Mark a test `unit` if it starts no process and takes under a second, with what it imports (transformers takes several).
Mark it `slow` if it takes many seconds, or needs root or a server. `make test` runs all that are not slow.
"""

import gc
import multiprocessing.util
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import configuration, settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
# Its tables take seconds to build, and would otherwise be lost with a test's scratch folder.
configuration.set_hypothesis_home_dir(Path(__file__).parents[1] / ".hypothesis")
# A shell's background job ignores Ctrl-C, and the runs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_STARTS_A_PROCESS = "this test starts a process, so it must not be marked unit"
_PROCESS_EVENTS = {"os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"}
_attempts = None
"""During a unit test, a list of its attempts to start a process."""


def pytest_ignore_collect(collection_path, config):
    """For `-m unit`, files without such a test are not even imported."""
    if config.option.markexpr == "unit" and collection_path.match("test_*.py"):
        return "mark.unit" not in collection_path.read_text() or None
    return None


def pytest_collection(session):
    if session.config.option.markexpr not in ("unit", "tools"):
        from oarlock import extras

        extras.import_bitsandbytes()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """Imports make a million objects that stay, which the garbage collector would search again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def one_thread_and_warm_caches(request):
    # Imported here, so that xdist's controller, which runs no test, starts the workers at once.
    import torch

    torch.set_num_threads(1)
    # On a machine with a GPU, a backward pass would forbid forking.
    if request.config.option.markexpr != "unit" and not torch.cuda.device_count():
        from warm_up import warm_up

        warm_up()


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def with_own_cache(tmp_path_factory, monkeypatch):
    """For token stores. Hugging Face's cache stays where it is."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache / "huggingface")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def on_cpu_unless_marked(request, monkeypatch):
    """The references are computed on the CPU, so `--device auto` must not find a GPU."""
    import torch

    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    elif not torch.cuda.device_count():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def shard_tiny_blocks_too(monkeypatch):
    monkeypatch.setattr("oarlock.parallel.fsdp._LEAST_BLOCK", 0)


def _audit(event, _arguments):
    if event in _PROCESS_EVENTS and _attempts is not None:
        _attempts.append(event)
        pytest.fail(_STARTS_A_PROCESS)


sys.addaudithook(_audit)


@pytest.fixture(autouse=True)
def no_process_in_a_unit_test(request, monkeypatch):
    global _attempts
    if request.node.get_closest_marker("unit"):
        _attempts = []
        # multiprocessing's spawn raises no audit event of its own.
        monkeypatch.setattr(multiprocessing.util, "spawnv_passfds", lambda *_: _audit("os.posix_spawn", ()))
    yield
    attempts, _attempts = _attempts, None
    # The code under test may have caught the failure, or met it in another thread.
    assert not attempts, _STARTS_A_PROCESS

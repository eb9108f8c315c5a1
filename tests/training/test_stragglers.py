"""Which rank is called slow, with the clocks simulated. launch/test_watchdog.py has a rank that really is."""

from types import SimpleNamespace

import pytest
import torch

from oarlock.config.layout import Layout
from oarlock.training.logging import profiler, stragglers

pytestmark = pytest.mark.unit


def rank_zero(device, hosts, layout=""):
    """Its profiler, and what it says. Each other rank works 10 ms a step."""
    said = []
    everyone = SimpleNamespace(announce=lambda mine: lambda: [mine] + [10_000 << 32] * (len(hosts) - 1))
    world = SimpleNamespace(
        rank=0, device=torch.device(device), hosts=hosts, everyone=everyone, say=said.append
    )
    return profiler.Profiler(SimpleNamespace(world=world, layout=Layout.parse(layout).over(len(hosts)))), said


@pytest.mark.parametrize(
    ("hosts", "queued", "is_named"), [("aa", 0.03, False), ("aa", 0, True), ("ab", 0.03, True)]
)
def test_waiting_for_a_core_counts_only_between_hosts(hosts, queued, is_named, monkeypatch):
    steps = 0
    monkeypatch.setattr(stragglers, "_seconds_queued", lambda: steps * queued)
    timer, said = rank_zero("cpu", hosts)
    while (steps := steps + 1) <= 20:
        timer._stragglers.stepped(0.04)
    assert ["it works 40 ms a step, and the others 10 ms" in each for each in said] == [True] * is_named


@pytest.mark.parametrize(
    ("layout", "computes", "is_named"), [("", 40, True), ("", 10, False), ("pp=2", 40, False)]
)
def test_on_a_gpu_the_stream_is_timed_up_to_the_wait_for_gradients(layout, computes, is_named, monkeypatch):
    stream = SimpleNamespace(milliseconds=0)

    class Event:
        def __init__(self, enable_timing):
            pass

        def record(self, on):
            self.at = on.milliseconds

        def query(self):
            return self.at < stream.milliseconds - 100

        def elapsed_time(self, end):
            assert end.query()
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    timer, said = rank_zero("cuda", "aaaa", layout)
    for _ in timer.batches(range(1, 21)):
        stream.milliseconds += computes
        with timer.phase("communication"):
            stream.milliseconds += 50
        timer.stepped()
    assert ["rank 0 is steadily slower: it works 40 ms" in each for each in said] == [True] * is_named

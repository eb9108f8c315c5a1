"""Which rank is called slow, with the clocks simulated. launch/test_watchdog.py has a rank that really is."""

from types import SimpleNamespace

import pytest
import torch
from streams import simulated_stream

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
        timer.stragglers.stepped(0.04)
    assert ["it works 40 ms a step, and the others 10 ms" in each for each in said] == [True] * is_named


@pytest.mark.parametrize(
    ("layout", "computes", "is_named"), [("", 40, True), ("", 10, False), ("pp=2", 40, False)]
)
def test_on_a_gpu_the_stream_is_timed_up_to_the_wait_for_gradients(layout, computes, is_named, monkeypatch):
    stream = simulated_stream(monkeypatch)
    timer, said = rank_zero("cuda", "aaaa", layout)
    for _ in timer.batches(range(1, 21)):
        stream.milliseconds += computes
        with timer.phase("communication"):
            stream.milliseconds += 50
        stream.done = stream.milliseconds - 101
        timer.stepped()
    assert ["rank 0 is steadily slower: it works 40 ms" in each for each in said] == [True] * is_named


@pytest.mark.parametrize(
    ("layout", "shares", "seconds", "advice"),
    [
        ("", None, 0.03, "with --rank-shares auto"),
        ("zero=3", None, 0.03, "with --rank-shares auto, under dp or zero=1 alone"),
        ("", "2,1", 0.03, "give it less than in --rank-shares 2,1, or give --rank-shares auto"),
        ("", "1,3", 0.011, None),
        ("", "1,0", 0.03, None),
        ("", "auto", 0.03, None),
    ],
)
def test_the_warning_names_the_shares_and_is_quiet_where_they_even_the_work_out(
    layout, shares, seconds, advice
):
    timer, said = rank_zero("cpu", "ab", layout)
    timer.stragglers.rank_shares = shares
    for _ in range(20):
        timer.stragglers.stepped(seconds)
    assert [each.endswith(advice) for each in said] == [True] * bool(advice)

"""The dealing of micro-batches, and auto's decisions on simulated speeds."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from streams import simulated_stream

from oarlock.comm import stats
from oarlock.data import auto_shares
from oarlock.data.balancing import Balancer
from oarlock.data.shares import Shares

pytestmark = pytest.mark.unit
WEIGHTS = st.lists(st.integers(0, 9) | st.floats(0.01, 100), min_size=1, max_size=4).filter(any).map(tuple)
WHOLE_WEIGHTS = st.lists(st.integers(1, 9), min_size=1, max_size=8).map(tuple)


@given(WEIGHTS, st.integers(0, 60), st.booleans())
def test_each_micro_batch_goes_to_one_rank_and_a_short_batch_is_dealt_as_the_start_of_a_long_one(
    weights, count, one_each
):
    shares = Shares(weights, one_each)
    dealt = [shares.of_rank(rank, count) for rank in range(len(weights))]
    assert sorted(itertools.chain(*dealt)) == list(range(count))
    assert shares.counts(count) == tuple(map(len, dealt))
    assert shares.owners(count) == shares.owners(count + 7)[:count]
    if one_each:
        assert sum(map(bool, dealt)) == min(count, len(weights))
    else:
        assert not any(mine for mine, weight in zip(dealt, weights, strict=True) if not weight)


@given(WEIGHTS, st.integers(1, 7))
def test_no_other_dealing_ends_sooner(weights, count):
    def end(counts):
        return max(each / (weight or 1e-99) for each, weight in zip(counts, weights, strict=True))

    others = (each for each in itertools.product(range(count + 1), repeat=len(weights)) if sum(each) == count)
    assert end(Shares(weights).counts(count)) == min(map(end, others))


@given(WHOLE_WEIGHTS, st.integers(1, 5), st.booleans())
def test_shares_that_divide_the_count_are_met_exactly(weights, times, one_each):
    shares = Shares(weights, one_each)
    assert shares.counts(times * sum(weights)) == tuple(times * each for each in weights)
    assert shares.efficiency(times * sum(weights)) == pytest.approx(1)


@given(st.integers(1, 9), st.integers(0, 60), st.floats(0.01, 100), st.booleans())
def test_equal_shares_take_turns(ranks, count, weight, one_each):
    assert Shares((weight,) * ranks, one_each).owners(count) == tuple(each % ranks for each in range(count))


def simulated(costs_at, steps, micro_batches, noise=0.0, seed=0):
    """The steps after which the shares changed, with the new counts."""
    random, balancer, changes = np.random.default_rng(seed), Balancer(len(costs_at(0))), []
    for step in range(1, steps + 1):
        costs = np.array(costs_at(step), dtype=float)
        balancer.add(costs * random.lognormal(0, noise, len(costs)) * random.uniform(0.5, 2))
        if step % 4 == 0 and balancer.rebalance([4] * micro_batches):
            changes.append((step, balancer.shares.counts(micro_batches)))
    return changes


def test_a_rank_that_turns_slow_is_relieved_within_eight_steps_and_gets_its_work_back():
    changes = simulated(lambda step: [1, 3 if 101 < step <= 401 else 1], 600, 8, noise=0.05)
    assert changes == [(108, (6, 2)), (412, (4, 4))]


@pytest.mark.parametrize(("ranks", "micro_batches", "noise"), [(2, 8, 0.25), (2, 64, 0.2), (8, 64, 0.2)])
def test_noise_changes_nothing(ranks, micro_batches, noise):
    assert simulated(lambda _: [1] * ranks, 1000, micro_batches, noise) == []


def test_a_pause_of_a_few_steps_changes_nothing():
    assert simulated(lambda step: [1, 50 if step % 20 < 3 else 1], 200, 16, noise=0.05) == []


@pytest.mark.parametrize("slower", [1.25, 1.5, 2, 2.3, 3, 7])
def test_shares_settle_near_the_best_even_between_two_dealings(slower):
    changes = simulated(lambda _: [1, 1, slower], 400, 24, noise=0.1, seed=1)
    best = Shares((1, 1, 1 / slower)).counts(24)
    assert 1 <= len(changes) <= 3
    assert max(np.multiply(changes[-1][1], [1, 1, slower])) <= 1.12 * max(np.multiply(best, [1, 1, slower]))


def test_a_rank_that_keeps_changing_is_followed_ever_more_slowly():
    assert len(simulated(lambda step: [1, 3 if (step - 1) // 8 % 2 else 1], 400, 16)) <= 4


def test_work_is_given_back_even_for_a_small_gain():
    changes = simulated(lambda step: [3 if step <= 20 else 1] + [1] * 31, 100, 1024)
    assert [counts[0] for _, counts in changes] == [11, 32] and set(changes[-1][1]) == {32}


def test_the_slowest_rank_keeps_one_micro_batch_to_be_timed_by():
    assert simulated(lambda step: [1, 100 if step <= 20 else 1], 40, 8) == [(4, (7, 1)), (24, (4, 4))]


def rank_zero(device, first_pass_waits=False):
    """Its assigner, the costs that it has sent, and what it has said. The other rank takes 3 ms a sample."""
    sent, said = [], []

    def all_gather_json(mine):
        if not isinstance(mine, list):
            return [mine, None]
        sent.extend(mine)
        return [mine, [0.003] * 4]

    group = SimpleNamespace(rank=0, size=2, all_gather_json=all_gather_json)
    return auto_shares.AutoAssigner(group, torch.device(device), first_pass_waits, said.append), sent, said


def test_on_a_cpu_loading_counts_and_waiting_for_other_ranks_does_not(monkeypatch):
    host, counters = SimpleNamespace(now=0.0), stats.CommStats()
    monkeypatch.setattr(auto_shares, "time", SimpleNamespace(perf_counter=lambda: host.now))
    monkeypatch.setattr(stats, "current", lambda: counters)
    assigner, sent, said = rank_zero("cpu")
    for step in range(1, 5):
        with assigner.timing(None):
            host.now += 0.002
        for _ in range(4):
            with assigner.timing(2):
                host.now, counters.waited = host.now + 0.0015 + 5, counters.waited + 5
        host.now += 7
        assigner.finished((2,) * 8, step)
    assert sent == pytest.approx([0.001] * 4) and assigner.measured == (6, 2)
    assert said == [
        "after step 4, --rank-shares auto divides the micro-batches 6,2: rank 1 takes 3.0 times as long as rank 0"
    ]


def test_on_a_gpu_events_are_read_only_once_they_have_passed_and_the_wait_for_weights_is_left_out(
    monkeypatch,
):
    stream = simulated_stream(monkeypatch)
    assigner, sent, _ = rank_zero("cuda", first_pass_waits=True)
    measured = []
    for step in range(1, 9):
        stream.done = stream.milliseconds
        for wait in (40, 0, 0, 0):
            with assigner.timing(2):
                stream.milliseconds += wait + 2
        stream.milliseconds += 50
        assigner.finished((2,) * 8, step)
        measured.append(assigner.measured)
    assert sent == pytest.approx([0.001] * 7) and measured == [None] * 3 + [(4, 4)] * 4 + [(6, 2)]


def test_it_is_said_once_if_there_are_too_few_micro_batches_to_even_the_ranks_out(monkeypatch):
    monkeypatch.setattr(auto_shares, "host_seconds", itertools.count(0.0, 0.001).__next__)
    assigner, _, said = rank_zero("cpu")
    for step in range(1, 61):
        with assigner.timing(1):
            pass
        assigner.finished((1, 1), step)
    assert len(said) == 1 and "idle 50% of the time; lower --micro-batch-size" in said[0]

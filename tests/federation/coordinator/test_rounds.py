"""Which silos a round selects, and when it closes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oarlock.federation import rounds

pytestmark = pytest.mark.unit

SILOS = st.sets(st.sampled_from("abcde"))


@given(SILOS, SILOS, SILOS, st.none() | st.integers(1, 5), st.booleans())
def test_a_round_closes_only_on_its_quorum_and_is_never_stuck_in_silence(
    accepted, refused, alive, quorum, overdue
):
    state = rounds.RoundTracker(
        1, list("abcde"), 0, quorum, 10, accepted, dict.fromkeys(refused - accepted, "why")
    )
    now = 10 if overdue else 9
    working = set(state.missing) & alive
    if state.can_close(now, alive):
        assert len(accepted) >= (quorum or max(1, 5 - len(state.refused))) and (overdue or not working)
        assert state.hindrance(now, alive) is None
    elif not working or overdue:
        assert all(f"{silo} (" in state.hindrance(now, alive) for silo in state.missing)


def test_a_sample_of_silos_depends_on_the_seed_and_the_round_and_is_fair():
    drawn = [rounds.select("abcde", 2, 0, number) for number in range(500)]
    assert drawn == [rounds.select("edcba", 2, 0, number) for number in range(500)]
    assert drawn != [rounds.select("abcde", 2, 1, number) for number in range(500)]
    assert all(160 < sum(silo in each for each in drawn) < 240 for silo in "abcde")


def test_a_round_that_is_short_of_silos_takes_in_others_and_keeps_those_that_it_has():
    state = rounds.RoundTracker(1, ["a", "b"], 0, quorum=2, accepted={"a", "b"})
    assert not state.reselect("abc", None, 0)
    assert state.reselect("ac", None, 0) and (state.selected, state.accepted) == (["a", "c"], {"a"})
    assert state.reselect("acde", 3, 0) and len(state.selected) == 3 and {"a", "c"} < set(state.selected)

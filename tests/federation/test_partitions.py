"""Dividing one data set among simulated silos."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oarlock.federation import partitions

pytestmark = pytest.mark.unit


@given(
    st.sampled_from(["iid", "dirichlet:0.1", "dirichlet:5", "classes:2"]),
    st.integers(5, 12),
    st.integers(0, 99),
)
def test_a_partition_gives_each_sample_to_one_silo(rule, parts, seed):
    labels = np.zeros(600, int) if rule == "iid" else np.random.RandomState(seed).randint(10, size=600)
    divided = partitions.divide(labels, partitions.shares_of(labels, rule, parts, seed), parts, seed)
    assert sorted(np.concatenate(divided)) == list(range(600)) and all(map(len, divided))
    classes = [len(set(labels[each])) for each in divided]
    if rule == "iid":
        assert np.ptp([len(each) for each in divided]) <= 1
    else:
        assert {
            "classes:2": set(classes) == {2},
            "dirichlet:0.1": np.mean(classes) < 7,
            "dirichlet:5": np.mean(classes) > 7,
        }[rule]

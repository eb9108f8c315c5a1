"""Checking settings, wherever they come from."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import oarlock
from oarlock.config import resolve
from oarlock.config.training import Settings

pytestmark = pytest.mark.unit


@given(
    st.dictionaries(
        st.sampled_from([*Settings.model_fields, "x"]),
        st.text() | st.floats() | st.booleans() | st.lists(st.integers()),
        max_size=2,
    )
)
def test_any_settings_are_accepted_or_refused_in_one_line(raw):
    try:
        assert resolve.checked(raw).keys() == raw.keys()
    except oarlock.BadInput as error:
        assert any(key.replace("_", "-") in str(error).replace("_", "-") for key in raw)

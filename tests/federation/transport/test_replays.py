"""Requests that an MQTT broker delivers late."""

import pytest

from oarlock.federation.transport.mqtt.replays import ReplayFilter

pytestmark = pytest.mark.unit


def test_a_join_that_a_broker_held_back_does_not_bring_a_replaced_session_back():
    replays = ReplayFilter()
    asked = [("old", "plan"), ("new", "plan"), ("new", "join"), ("old", "join"), ("new", "join")]
    assert [replays.is_superseded("a", *each) for each in asked] == [False, False, False, True, False]

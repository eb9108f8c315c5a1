"""Unequal shares on several nodes, and in a job that grows."""

from pathlib import Path

import pytest
from federations import free_port, passes
from harness import difference, final_weights, wait_until
from machines import RECIPE, flags, wait_for

pytestmark = pytest.mark.long
TRAIN = ["train", "machines:Troubled", "--output-dir=run", *flags(**RECIPE)]


def test_a_list_has_a_share_for_each_rank_of_all_nodes(launchers, unbroken):
    words = [*TRAIN, *flags(rdzv_endpoint=f"127.0.0.1:{free_port()}", nnodes=2, rank_shares="1,0,2")]
    first = launchers.start("first", *words, "--node-rank=0", "--nproc=2")
    second = launchers.start("second", *words, "--node-rank=1")
    assert "micro-batches a step: 1,0,2" in launchers.ends(first, 0) and not launchers.ends(second, 0)
    assert difference(final_weights("run"), unbroken) < 1e-9


def test_auto_rests_on_one_node_and_begins_when_another_has_come(launchers, unbroken, monkeypatch):
    monkeypatch.setattr("oarlock.launch.elastic.rendezvous.LAST_CALL_SECONDS", 0.1)
    job = {"rdzv_endpoint": f"127.0.0.1:{free_port()}", "nnodes": "1:2", "set": "trouble=gated"}
    words = [*TRAIN, *flags(**job, rank_shares="auto")]
    Path("gate.hold-4").touch()
    first = launchers.start("first", *words)
    wait_until(lambda: passes("gate") == 4)
    second = launchers.start("second", *words)
    wait_for("first", "a node has come"), first.join(0.3), Path("gate.hold-4").unlink()
    printed = launchers.ends(first, 0)
    launchers.ends(second, 0)
    assert "--rank-shares has no effect" in printed and "micro-batches a step at first: 2,1" in printed
    assert difference(final_weights("run"), unbroken) < 1e-9

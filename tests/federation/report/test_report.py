"""`fed report` on real folders."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from harness import lines
from studies import Page

from oarlock import BadInput, cli, fed
from oarlock.cli.fed_printing import status_text
from oarlock.federation.report import live, report

RELEASED = Path(__file__).parents[2] / "stored/2cb59b6/federation"


@pytest.mark.unit
def test_a_released_folder_has_all_three_views():
    shutil.copytree(RELEASED, "f")
    assert report("f").resolve() == Path("f/report.html").resolve()
    shown, found = Page(Path("f/report.html").read_text()), fed.status("f")
    assert "cannot tell" in shown.text["worth"] and "--baselines" in shown.text["worth"]
    sent = lines("f", "train")[0]["silos"]["a"]["bytes_up"]
    assert shown.rows["traffic"][1][::3] == ["a", f"{sent / 1000:.1f} kB"]
    assert "loss by round" in Page(live.html(found, "f")).text["curves"]
    assert "Training, round 1: loss" in status_text(found)


@pytest.mark.unit
def test_a_report_replaces_only_an_earlier_report():
    shutil.copytree(RELEASED, "f")
    assert report("f", output="new/a.html") == report("f", output="new/a.html") == Path("new/a.html")
    Path("f/report.html").write_text("mine")
    os.mkfifo("pipe")
    for output, message in ((None, "would be lost"), ("pipe", "would be lost"), ("new", "cannot write new")):
        with pytest.raises(BadInput, match=message):
            report("f", output=output)
    assert Path("f/report.html").read_text() == "mine"


@pytest.mark.unit
def test_a_run_without_a_round_has_a_status_and_no_report():
    fed.init("f", "a")
    assert status_text(fed.status("f")).startswith("Not started\n\nsilo  state\na     invited")
    with pytest.raises(BadInput, match="has closed no round"):
        report("f")
    assert not Path("f/report.html").exists()


@pytest.mark.unit
def test_the_latest_run_is_reported_beside_the_others_and_a_named_one_alone():
    shutil.copytree(RELEASED, "f")
    shutil.copytree(RELEASED, "f/runs/second", ignore=shutil.ignore_patterns("federation.json"))
    later = json.loads(Path("f/status.json").read_text()) | {"algorithm": "fedprox", "time": time.time()}
    Path("f/runs/second/status.json").write_text(json.dumps(later))
    assert cli.run(["fed", "report", "f"]) == 0
    shown = Page(Path("f/runs/second/report.html").read_text())
    assert "Federated study: f, run second" in shown.text["header"]
    assert [row[0] for row in shown.rows["runs"][1:]] == ["(unnamed)", "second | this run"]
    assert shown.rows["runs"][2][1] == "fedprox"
    assert (first := report("f", run="")) == Path("f/report.html") and "runs" not in Page(
        first.read_text()
    ).rows

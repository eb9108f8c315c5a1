"""docs/guides/study.md, with the commands that the page has: examples/hospitals.py, then `fed init` to `fed report`."""

import csv
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from federations import Federation, _logged, free_port
from harness import difference, final_weights, in_background, lines, wait_until
from manual import ROOT, blocks
from safetensors.torch import load_file

from oarlock import fed

HOSPITALS = ("north", "east", "south")


class Terminals(Federation):
    """Runs whole command lines, each in a forked process with a log."""

    def __init__(self):
        self.folder, self.processes = Path("study"), []

    def start(self, name, line):
        program, *words = shlex.split(line)
        assert program == "oarlock"
        self.processes.append(process := in_background(_logged, f"{self.folder}-{name}.log", words))
        process.name = name
        return process

    def run(self, name, line):
        """The output of a command that succeeds."""
        assert self.exit_code(self.start(name, line)) == 0, self.log(name)
        return self.log(name)


@pytest.fixture
def terminals(in_scratch_folder, monkeypatch):
    monkeypatch.setattr("oarlock.federation.silo.loop._LONGEST_PAUSE", 0.1)
    yield (made := Terminals())
    made.close()


def run_script(line, monkeypatch):
    program, *words = shlex.split(line)
    assert program == "python"
    monkeypatch.setattr(sys, "argv", words)
    runpy.run_path(str(ROOT / words[0]), run_name="__main__")


def head_and_body(run):
    weights = final_weights(run)
    head = {name: weights.pop(name) for name in ("head.weight", "head.bias")}
    return head, weights


@pytest.mark.slow
def test_the_walk_through_takes_three_hospitals_from_their_invites_to_a_report(terminals, monkeypatch):
    (
        _simulation,
        [write_data],
        [init],
        joins,
        [check],
        [mend, check_again],
        [shared],
        [personal],
        [simulate],
        [predict],
        [report, audit],
    ) = (block.text.splitlines() for block in blocks("guides/study.md", "sh"))
    run_script(write_data, monkeypatch)
    terminals.run("init", f"{init} --port {free_port()}")
    joins = dict(zip(HOSPITALS, joins, strict=True))
    silos = {name: terminals.start(name, line) for name, line in joins.items()}

    flagged = terminals.run("check", check).splitlines()
    [printed] = blocks("guides/study.md", "text")
    assert set(printed.text.splitlines()) - {"..."} <= set(flagged)
    [fault] = [line for line in flagged if line.startswith("FAULT")]
    assert "south: 'glucose' is about 18 times smaller" in fault
    run_script(mend, monkeypatch)
    mended = terminals.run("check-again", check_again)
    assert "FAULT" not in mended and all(f"{name}: ready" in mended for name in HOSPITALS)

    terminals.run("shared", shared)
    first = final_weights("study/runs/shared")
    scores = lines("study/runs/shared", "val")
    best = max(scores, key=lambda line: line["auc"])
    status = fed.status("study", "shared")
    assert status["best"]["round"] == best["round"] and best["auc"] > 0.8
    assert sorted(best["silos"]) == sorted(status["baselines"]["alone"]) == sorted(HOSPITALS)

    # A round needs every silo, so once south is dead the run cannot end before the coordinator is killed too.
    coordinator = terminals.start("personal", personal)
    terminals.wait_for("round 2/8", "personal")
    terminals.kill(silos["south"])
    terminals.kill(coordinator)
    assert not Path("study/runs/personal/model.safetensors").exists()
    terminals.start("south", joins["south"])
    assert "round 1/8" not in terminals.run("personal-again", personal)
    wait_until(lambda: all(Path(name, "runs/personal/best.safetensors").exists() for name in HOSPITALS))
    terminals.run("simulate", simulate)
    assert difference(final_weights("study/runs/personal"), final_weights("trial")) == 0

    head, body = head_and_body("study/runs/personal")
    assert difference(body, head_and_body("study/runs/shared")[1]) > 1e-3
    assert difference(final_weights("study/runs/shared"), first) == 0
    heads = [head]
    for name in HOSPITALS:
        for file in ("runs/shared/model.safetensors", "runs/shared/best.safetensors"):
            assert difference(load_file(f"{name}/{file}"), load_file(f"study/{file}")) == 0
        own_head, own_body = head_and_body(f"{name}/runs/personal")
        assert difference(own_body, body) == 0 and all(difference(own_head, each) > 0 for each in heads)
        heads.append(own_head)

    terminals.run("predict", predict)
    with Path("south.csv").open() as predicted, Path("data/south/val.csv").open() as held_out:
        pairs = zip(csv.DictReader(predicted), csv.DictReader(held_out), strict=True)
        right = [ours["class"] == theirs["worse"] for ours, theirs in pairs]
    best_round = fed.status("study", "personal")["best"]["round"]
    at_south = lines("study/runs/personal", "val")[best_round - 1]["silos"]["south"]
    assert sum(right) / len(right) == pytest.approx(at_south["accuracy"])

    terminals.run("report", report)
    shown = " ".join(re.sub("<[^>]*>", " ", Path("report.html").read_text()).split())
    for name in HOSPITALS:
        alone, federated = status["baselines"]["alone"][name], best["silos"][name]
        own = f"{alone['best']['auc']:.4g} round {alone['best_round']}"
        assert f"{name} {federated['samples']} samples {own} {federated['auc']:.4g}" in shown
    audited = terminals.run("audit", audit)
    assert audited.count("chain intact") == 4
    assert all(f"{name}: {6 + 8} counted updates are in its own log" in audited for name in HOSPITALS)

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from harness import lines
from toys import Masked

import oarlock
from oarlock import cli

pytestmark = pytest.mark.unit
STORED = Path(__file__).parents[1] / "stored"


def section(text, title):
    """Its rows by name."""
    body = re.search(rf"^{title} *\n((  .*\n)+)", text, re.MULTILINE)[1]
    return {name: rest for name, *rest in (re.split(" {2,}", row.strip()) for row in body.splitlines())}


def tags(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(Path(page).read_text())
    return found


def test_the_table_has_what_differs_and_the_best_and_last_figures(capsys):
    common = {"epochs": 4, "batch_size": 6, "print_freq": 2}
    oarlock.train(Masked, output_dir="runs/a", lr=0.01, **common)
    oarlock.train(
        Masked, output_dir="runs/b", lr=0.1, set={"blocks": 1}, best_metric="accuracy:max", **common
    )
    capsys.readouterr()
    assert cli.run(["compare", "runs/a", "runs/b"]) == 0
    text, (a, b) = capsys.readouterr().out, (lines(f"runs/{name}", "val") for name in "ab")
    assert section(text, "Settings that differ") == {
        "lr": ["0.01", "0.1"],
        "best_metric": ["loss:min", "accuracy:max"],
        "set blocks": ["-", "1"],
    }
    best = min(a, key=lambda line: line["loss"]), max(b, key=lambda line: line["accuracy"])
    for title, wanted in (("Best validation", best), ("Last validation", (a[-1], b[-1]))):
        rows = section(text, title)
        assert rows["at"] == [f"step {line['step']}" for line in wanted]
        assert rows["accuracy"] == [f"{line['accuracy']:.4g}" for line in wanted]
    assert set(section(text, "Speed and memory")) == {"samples/s, median", "peak memory of a rank"}
    curves = [each["d"] for tag, each in tags("compare.html") if tag == "path" and "," in each["d"]]
    assert [curve.count(",") for curve in curves[:2]] == [4, 4]


def test_a_strangers_names_stay_text_and_a_damaged_log_is_read_as_far_as_it_goes(capsys):
    name = "<script>[red]\x1b[2J"
    run = Path(shutil.copytree(STORED / "45995b5/run", name))
    steps = [{"split": "train", "step": step, "loss": 1.0, name: None} for step in range(1, 9001)]
    steps[4321]["loss"], steps[-1][name] = 50.0, 2
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in steps) + '{"split": "tr')
    assert cli.run(["compare", name, str(STORED / "2cb59b6/federation"), "--output", "new/page.html"]) == 0
    text, page = capsys.readouterr().out, tags("new/page.html")
    assert "\x1b" not in text and section(text, "Last training line")[r"<script>[red]\x1b[2J"] == ["2", "-"]
    assert section(text, "Last training line")["at"] == ["step 9,000", "round 1"]
    assert not any(tag == "script" or {"src", "href"} & set(each) for tag, each in page)
    loss = max((each["d"] for tag, each in page if tag == "path"), key=len)
    assert loss.count(",") <= 1000 and ",0.0" in loss  # the spike is at the top


def test_bad_folders_and_outputs_are_named_and_nothing_is_lost(capsys):
    shutil.copytree(STORED / "45995b5/run", "runs/a")
    Path("notes.html").write_text("mine")
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "llama"}')
    for words, message in (
        ("runs", "such as runs/a"),
        ("nowhere", "nowhere is not the folder of a run"),
        ("notes.html", "is not the folder of a run"),
        ("model", "is not what Oarlock writes"),
        ("runs/a --output notes.html", "would be lost"),
        ("runs/a --output runs", "cannot write runs"),
    ):
        assert cli.run(["compare", *words.split()]) == 2
        assert message in capsys.readouterr().err
    assert Path("notes.html").read_text() == "mine"
    assert cli.run(["compare", "runs/a"]) == cli.run(["compare", "runs/a"]) == 0

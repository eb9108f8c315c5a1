"""`oarlock train TASK --help`."""

import sys
from pathlib import Path

import pytest

from oarlock import cli

pytestmark = pytest.mark.unit
TASK = '''
from oarlock.tasks.digits import Digits

class Helped(Digits):
    """Learn [something].

    Args:
        width: Of the hidden
            layer.
    """

    def __init__(self, name: str, width: int | None = 7, rate=0.5):
        raise SystemExit("help makes no task")
'''


@pytest.mark.parametrize(
    "words", [["helped.py", "--help"], ["-h", "--epochs", "2", "helped.py"], ["run.yaml", "-h"]]
)
def test_a_tasks_arguments_are_shown_with_types_defaults_and_descriptions(words, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("helped.py").write_text(TASK)
    Path("run.yaml").write_text("task: helped.py:Helped")
    assert cli.run(["train", *words]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "Learn [something]." in shown and "--set name=VALUE (str, required)" in shown
    assert "--set width=VALUE (int | None, default: 7) Of the hidden layer." in shown
    assert "--set rate=VALUE (float, default: 0.5)" in shown


def test_a_built_in_task_is_described_and_an_unknown_one_is_refused(capsys):
    assert cli.run(["train", "chat", "--help"]) == 0
    assert "The rank of LoRA adapters" in capsys.readouterr().out
    assert cli.run(["train", "chta", "--help"]) == 2
    assert "did you mean chat" in capsys.readouterr().err

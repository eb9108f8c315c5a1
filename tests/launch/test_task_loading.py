"""A task's arguments, from --set and from settings files."""

import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import oarlock
from oarlock.cli.flags import explicit
from oarlock.config import files as settings_file
from oarlock.launch import api, ssh
from oarlock.launch.task_loading import TaskSource

pytestmark = pytest.mark.unit


class Typed(oarlock.Task):
    model = dataset = loss = None

    def __init__(
        self,
        text: str = "",
        flag: bool = True,
        sizes: tuple[int, ...] = (),
        rate: float | None = 1,
        path: Path = Path(),
        guess=3,
        free=None,
    ):
        pass


def test_set_values_are_converted_by_annotation():
    words = {
        "text": "none",
        "flag": "no",
        "sizes": "1, 2",
        "rate": "none",
        "path": "a=b",
        "guess": "4",
        "free": "0.5",
    }
    converted = {
        "text": "none",
        "flag": False,
        "sizes": (1, 2),
        "rate": None,
        "path": Path("a=b"),
        "guess": 4,
        "free": 0.5,
    }
    assert TaskSource(Typed).arguments({"set": words}) == converted


ARGUMENTS = """
import oarlock

class Arguments(oarlock.Task):
    model = dataset = loss = None

    def __init__(
        self, a: str, b: str, c: str, kw: dict, names: list[str], maybe: str | None, mixed: bool | str,
        several: str | list[str], rate: float | str, count: int, free, off,
    ):
        pass
"""
FILE = """
task: arguments.py
set:
  {a: 1.10, b: no, c: 1e3, kw: {lr: 1e-4, text: '1e-4', on_gpu: no}, names: [1.10, no, 1e3], maybe: null, mixed: no,
   several: [x, y], rate: auto, count: 1e3, free: 1e-4, 'off': no}
"""


def test_a_files_arguments_are_what_their_types_want_also_on_other_hosts(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("arguments.py").write_text(ARGUMENTS)
    Path("job.yaml").write_text(FILE)
    expected = {"a": "1.10", "b": "no", "c": "1e3", "kw": {"lr": 1e-4, "text": "1e-4", "on_gpu": False}}
    expected |= {"names": ["1.10", "no", "1e3"], "maybe": None, "mixed": False, "several": ["x", "y"]}
    expected |= {"rate": "auto", "count": 1000, "free": 1e-4, "off": False}
    source, values = api.resolve("job.yaml")
    assert source.arguments(values) == expected
    sent = [word.removeprefix("--set=") for word in ssh.flags_for(values)]
    assert source.arguments(explicit({"set": sent})) == expected


@given(st.text())
def test_text_stays_text(text):
    assert TaskSource(Typed).arguments({"set": {"text": text}}) == {"text": text}


def test_the_imagenet_recipe_is_a_valid_settings_file():
    task, values = settings_file.read(Path(__file__).parents[2] / "examples/imagenet-resnet50.yaml")
    assert (task, values["epochs"], TaskSource(task).arguments(values)["model"]) == ("images", 90, "resnet50")

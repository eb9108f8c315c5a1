"""A task's arguments, from --set and from settings files."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import oarlock
from oarlock.config import files as settings_file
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


@given(st.text())
def test_text_stays_text(text):
    assert TaskSource(Typed).arguments({"set": {"text": text}}) == {"text": text}


def test_the_imagenet_recipe_is_a_valid_settings_file():
    task, values = settings_file.read(Path(__file__).parents[2] / "examples/imagenet-resnet50.yaml")
    assert (task, values["epochs"], TaskSource(task).arguments(values)["model"]) == ("images", 90, "resnet50")

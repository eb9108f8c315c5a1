"""`--help` and `--help-all`."""

import re

import pytest

from oarlock import cli
from oarlock.cli.commands import app
from oarlock.cli.flags import TITLES
from oarlock.cli.short_help import PAGES
from oarlock.config.resolve import flag

pytestmark = pytest.mark.unit


def shown(capsys, *words):
    assert cli.run(words) == 0
    text = capsys.readouterr().out
    return text, set(re.findall(r"^│ [* ]{0,3}(--[\w-]+)", text, re.M))


@pytest.mark.parametrize("name", PAGES)
def test_help_lists_the_common_settings_and_names_the_way_to_all(name, capsys):
    command = app.parse_commands(words := name.split())[1][-1]
    taken = [each for each in command.assemble_argument_collection() if each.show]
    settings = {each.name for each in taken if each.parameter.group[0].name in TITLES.values()}

    text, flags = shown(capsys, *words, "--help")
    assert flags & settings == set(map(flag, PAGES[name].settings.split()))
    assert text.startswith("Usage:") and f"oarlock {name} --help-all" in text and len(flags) <= 30
    assert shown(capsys, *words, "--help-all")[1] >= flags | settings


def test_help_all_after_a_task_shows_the_settings(capsys):
    assert "--loss-scale" in shown(capsys, "train", "digits", "--help-all")[1]

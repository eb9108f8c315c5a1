"""The advice for a missing optional dependency."""

import shlex
import tomllib
from pathlib import Path

import pytest

from oarlock import extras


@pytest.mark.unit
def test_a_missing_extra_can_be_installed_without_the_checkout():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for extra in extras.REQUIREMENTS.keys() | extras._MODULES.keys():
        packages = str(extras.not_installed("it", extra, "this")).rpartition("pip install")[2]
        assert shlex.split(packages) == project["optional-dependencies"][extra]

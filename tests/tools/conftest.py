"""These tests import packages that only the environment of `make tools` has."""

import os
import sys
import tempfile
from pathlib import Path


def pytest_configure(config):
    if config.option.markexpr == "tools":
        # The libraries read these when they are imported.
        home = tempfile.TemporaryDirectory()
        config.add_cleanup(home.cleanup)
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=home.name, KERAS_HOME=home.name, KERAS_BACKEND="torch")
        # Keras and TensorBoard would spend many seconds on importing it. Its test starts other interpreters.
        sys.modules["tensorflow"] = None
        sys.path.append(str(Path(__file__).parents[2] / "examples"))


def pytest_ignore_collect(config):
    return config.option.markexpr != "tools" or None

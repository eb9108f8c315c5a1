import os
import sys

# `python -m` puts the current directory first on the path, and a run's folder may be a stranger's.
if sys.path[0] == os.getcwd() and any(  # noqa: PTH109 (no import before this)
    map(os.path.exists, ("checkpoints", "checkpoint.json", "model.safetensors", "best.safetensors"))
):
    del sys.path[0]

from oarlock.cli import main

main()

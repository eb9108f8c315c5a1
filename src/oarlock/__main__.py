import os
import sys


def _is_in_a_run() -> bool:
    """Whether the current directory is a run's folder, and the command names no code of the user's."""
    marks = ("config.json", "metrics.jsonl", "checkpoint.json", "run.json", "silo.json")
    files = set(filter(os.path.exists, marks))
    is_run = files - {"config.json"} or (files and os.path.exists("checkpoints"))  # noqa: PTH110 (import nothing yet)
    return bool(is_run) and not any(
        ".py:" in word or word.endswith((".py", ".yaml", ".yml")) for word in sys.argv[2:]
    )


# `python -m` puts the current directory first on the path, and a run's folder may be a stranger's.
if os.path.realpath(sys.path[0]) == os.path.realpath(os.curdir) and _is_in_a_run():
    del sys.path[0]

from oarlock.cli import main  # noqa: E402

main()

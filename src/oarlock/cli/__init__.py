"""The `oarlock` command. It parses flags, calls the Python API, and prints the result or the error.

torch is imported only when a command runs, so that `--help` is quick.
"""

import os
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError, UnknownOptionError

from oarlock import console
from oarlock.cli import short_help, task_help
from oarlock.cli.commands import app
from oarlock.cli.flags import prepared, unknown_flag
from oarlock.errors import BadInput, Interrupted, OarlockError, explained, trace_of


def main(arguments: Sequence[str] | None = None) -> None:
    sys.excepthook = lambda _kind, error, _trace: sys.stderr.write(trace_of(error))
    sys.exit(run(sys.argv[1:] if arguments is None else arguments))


@console.unbreakable()
def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code. An `OarlockError` is printed without a traceback."""
    try:
        try:
            if task := task_help.task_in(words := prepared(arguments)):
                print(task_help.text_for(task))
            else:
                app(short_help.choose(app, words))
        except CycloptsError as error:
            complaint = unknown_flag(error) if isinstance(error, UnknownOptionError) else error
            raise BadInput(f"{complaint} (see --help)") from None
        except (RuntimeError, MemoryError, OSError) as error:
            if known := explained(error):
                raise known from None
            raise
    except OarlockError as error:
        if not error.was_told and _first_to_tell(error):
            label = "" if isinstance(error, Interrupted) else "error: "
            print(f"oarlock: {label}{error}", file=sys.stderr, flush=True)
        return error.exit_code
    except KeyboardInterrupt:
        print("oarlock: stopped at once; what was saved earlier is intact", file=sys.stderr)
        return 130
    return 0


def _first_to_tell(error: OarlockError) -> bool:
    """Whether this process should print the error. Of ranks that another launcher started, only one does."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        return True
    from oarlock.launch.exit_status import first_to_tell

    return first_to_tell(error)

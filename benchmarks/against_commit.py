"""The speed of the working tree's src over that of a commit's. Above 1, the working tree is faster.

Each tree has an interpreter of its own, which runs commit_side.py. For each case both keep their ranks alive, and
take turns of a few steps.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import print_table, ratio, spread
from turns import Pipes

ROOT = Path(__file__).resolve().parents[1]
LAYOUTS = ["one", "dp", "zero=1", "zero=2", "zero=3", "tp", "pp"]
WORKLOADS = ["resnet", "gpt", "tiny", "federation", "collectives"]
SILOS = 4


def cases_of(options):
    """Each is what commit_side.py needs to run it, with a title."""
    for workload in options.workloads:
        case = {
            "workload": workload,
            "ranks": options.nproc,
            "steps": options.steps,
            "rounds": options.rounds,
        }
        if workload == "federation":
            title = f"A round of {SILOS} silos, {options.megabytes} MB"
            yield case | {"title": title, "ranks": SILOS, "steps": 1, "megabytes": options.megabytes}
        elif workload == "collectives":
            for name in ("all_reduce", "reduce_scatter", "all_gather"):
                for size in options.mebibytes:
                    steps = options.steps * max(1, 32 // size)
                    yield case | {
                        "title": f"`{name}`, {size} MiB",
                        "name": name,
                        "mebibytes": size,
                        "steps": steps,
                    }
        else:
            for layout in options.layouts:
                # Only the GPTs have a plan for tensor parallelism, and docs/benchmarks.md pipelines only them.
                if workload != "resnet" or layout not in ("tp", "pp"):
                    ranks = 1 if layout == "one" else options.nproc
                    yield case | {"title": f"{workload}, `{layout}`", "layout": layout, "ranks": ranks}


@contextlib.contextmanager
def side(name, src, ranks, device):
    """Gives the pipes to the ranks of one tree, and a function that starts a case there."""
    pipes = Pipes(name, ranks)
    go, times = pipes.theirs
    process = subprocess.Popen(
        [
            sys.executable,
            Path(__file__).with_name("commit_side.py"),
            json.dumps([str(src), device, go, times]),
        ],
        env=os.environ | {"PYTHONPATH": str(src)},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=(*go, times),
        text=True,
        start_new_session=True,
    )
    pipes.close_theirs()
    try:
        yield pipes, lambda case: print(json.dumps(case), file=process.stdin, flush=True)
        process.stdin.close()
        if process.wait():
            raise SystemExit(f"{name} failed")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def row(case, sides):
    ranks, seconds = case["ranks"], {pipes: [] for pipes, _ in sides}
    for _, start in sides:
        start(case)
    for pipes in seconds:
        pipes.wait(ranks)
    for number in range(case["rounds"]):
        # Neither always goes first.
        for pipes in list(seconds)[:: -1 if number % 2 else 1]:
            pipes.wake(ranks)
            seconds[pipes].append(1e3 * pipes.wait(ranks) / case["steps"])
    for pipes in seconds:
        pipes.wake(ranks)
    ours, theirs = seconds.values()
    return case["title"], spread(ours), spread(theirs), ratio(theirs, ours)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS[:2])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of the training workloads")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--steps", type=int, help="timed steps in each turn: 2, or on GPUs 20")
    parser.add_argument("--megabytes", type=int, default=100, help="of the federation's model")
    parser.add_argument(
        "--mebibytes", type=int, nargs="+", default=[1, 64], help="of a collective's full tensor"
    )
    options = parser.parse_args()
    options.steps = options.steps or (20 if options.device == "cuda" else 2)
    if options.rounds < 2:
        parser.error("quartiles need at least 2 rounds")
    archive = subprocess.run(["git", "archive", options.commit, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        parser.error(archive.stderr.decode().strip())
    ranks = max(options.nproc, SILOS)
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["tar", "-xC", scratch], input=archive.stdout, check=True)
        with (
            side("the working tree", ROOT / "src", ranks, options.device) as ours,
            side(options.commit, Path(scratch, "src"), ranks, options.device) as theirs,
        ):
            print_table(
                ["Case", "Working tree, ms a step", f"{options.commit}, ms a step", "Ratio of speeds"],
                (row(case, (ours, theirs)) for case in cases_of(options)),
            )


if __name__ == "__main__":
    main()

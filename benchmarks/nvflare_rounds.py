"""NVIDIA FLARE's seconds a round with a trainer that does nothing. Linux only.

Provisions a project (mutual TLS on loopback), starts a server and the sites as separate processes, and
submits the PyTorch FedAvg recipe with its defaults. federation_rounds.py runs it in NVFlare's environment.

The last line printed is JSON. A round lasts from its start on the server to the next one's start, so it
includes the checkpoint that the recipe saves. The first round also waits for the sites' job processes.
By default a site asks for its next task every 2 s, which puts a floor under a round.
"""

import argparse
import contextlib
import ctypes
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import nvflare
import psutil
import yaml
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.fuel.flare_api.flare_api import new_secure_session

ADMIN = "admin@example.com"
PR_SET_CHILD_SUBREAPER = 36
STOPS = (signal.SIGALRM, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
MODEL = """import torch
class Weights(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.tensors = tensors  # NVFlare reads the constructor's arguments back from attributes
        self.values = torch.nn.ParameterList(torch.randn(250_000) for _ in range(tensors))
"""
TRAINER = """import nvflare.client as flare
flare.init()
while flare.is_running():
    flare.send(flare.FLModel(params=flare.receive().params, meta={"NUM_STEPS_CURRENT_ROUND": 1}))
"""
# At login NVFlare finds its own address by connecting a UDP socket to an outside one. Refused, it uses 127.0.0.1.
LOOPBACK_ONLY = """import socket
def connect(self, address, connect=socket.socket.connect):
    if self.family != socket.AF_UNIX and address[0] not in ("localhost", "127.0.0.1", "::1"):
        raise OSError(f"{address} is not on loopback")
    connect(self, address)
socket.socket.connect = connect
"""


def provision(root: Path, sites: list[str], log) -> Path:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    members = [{"name": "localhost", "type": "server", "fed_learn_port": port}]
    members += [{"name": ADMIN, "type": "admin", "role": "project_admin"}]
    members += [{"name": site, "type": "client"} for site in sites]
    project = yaml.safe_load((Path(nvflare.__file__).parent / "lighter/dummy_project.yml").read_text())
    project |= {"name": "bench", "participants": [member | {"org": "bench"} for member in members]}
    (root / "project.yml").write_text(yaml.safe_dump(project))
    subprocess.run(["nvflare", "provision", "-p", "project.yml"], stdout=log, stderr=log, check=True)
    kits = root / "workspace/bench/prod_00"
    # By default the job store outlives the run and is shared with every other NVFlare server on the machine.
    resources = kits / "localhost/local/resources.json.default"
    resources.write_text(resources.read_text().replace('"/tmp/nvflare/', f'"{root}/'))
    return kits


def job_peak_mib(server: psutil.Popen) -> float:
    for child in server.children():
        with contextlib.suppress(psutil.Error, OSError):
            status = Path(f"/proc/{child.pid}/status").read_text()
            if "runner_process" in " ".join(child.cmdline()) and (
                peak := re.search(r"VmHWM:\s+(\d+)", status)
            ):
                return int(peak[1]) / 1024
    return 0.0


def measure(root: Path, args: argparse.Namespace, log) -> dict:
    for name, source in {"weights": MODEL, "trainer": TRAINER, "sitecustomize": LOOPBACK_ONLY}.items():
        (root / f"{name}.py").write_text(source)
    exec(LOOPBACK_ONLY, {})
    sys.path.insert(0, str(root))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # the start-up scripts call `python3`
    os.environ.update(PATH=path, PYTHONPATH=str(root), HOME=str(root), TMPDIR=str(root), TZ="UTC")
    sites = [f"site-{index}" for index in range(args.sites)]
    kits = provision(root, sites, log)
    model = {"class_path": "weights.Weights", "args": {"tensors": args.tensors}}
    recipe = FedAvgRecipe(
        model=model, min_clients=args.sites, num_rounds=args.rounds, train_script="trainer.py"
    )
    recipe.export(str(root / "jobs"))

    # --once is what start.sh runs, less the loop that would restart a process that ended.
    commands = [[kits / name / "startup/sub_start.sh", "--once"] for name in ["localhost", *sites]]
    members = [psutil.Popen(command, stdout=log, stderr=log) for command in commands]
    session = new_secure_session(ADMIN, str(kits / ADMIN), timeout=args.timeout)
    while len(session.get_system_info().client_info) < args.sites:
        time.sleep(0.5)
    job = session.submit_job(str(root / "jobs/fedavg"))
    peak = 0.0
    while not (status := session.get_job_status(job)).startswith("FINISHED"):
        if any(member.poll() is not None for member in members):
            raise RuntimeError("the server or a site ended early")
        peak = max(peak, job_peak_mib(members[0]))
        time.sleep(1)
    session.close()

    text = (root / "log").read_text()
    stamps = re.findall(r"(\d{4}-\S+ \S+) - FedAvg - .*\n[-=]+\n +(?:Round \d+ started|Finished)", text)
    full = text.count(f"Aggregated {args.sites}/{args.sites} results")
    if status != "FINISHED:COMPLETED" or not peak or not args.rounds == full == len(stamps) - 1:
        raise RuntimeError(f"job {status}: {full} full rounds, {len(stamps)} time stamps, peak {peak} MiB")
    seconds = [(end - start).total_seconds() for start, end in pairwise(map(datetime.fromisoformat, stamps))]
    return {"version": nvflare.__version__, "seconds": seconds, "server_peak_mib": round(peak, 1)}


def finish(root: Path, result: dict | None = None, error: str = "") -> None:
    """End every descendant and exit. Not by exception: NVFlare's admin client has bare `except` clauses."""
    for number in STOPS:  # a second signal must not cut the clean-up short
        signal.signal(number, signal.SIG_IGN)
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=1)
    tail = (root / "log").read_text()[-4000:]
    shutil.rmtree(root, ignore_errors=True)
    print(f"{tail}\n{error}" if error else json.dumps(result), file=sys.stderr if error else None, flush=True)
    os._exit(1 if error else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--tensors", type=int, default=100, help="float32 tensors of 1 MB each")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--timeout", type=int, default=600, help="seconds for the whole run")
    args = parser.parse_args()
    if min(vars(args).values()) < 1:
        parser.error("every option must be at least 1")
    # Job processes start sessions of their own, so killing a group misses them. Adopt them if orphaned.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    root = Path(tempfile.mkdtemp(prefix="nvflare-"))
    os.chdir(root)
    with (root / "log").open("a") as log:
        for number in STOPS:  # SIGALRM is the time-out
            signal.signal(number, lambda number, _: finish(root, error=signal.strsignal(number)))
        signal.alarm(args.timeout)
        try:
            finish(root, measure(root, args, log))
        except BaseException:
            finish(root, error=traceback.format_exc())


if __name__ == "__main__":
    main()

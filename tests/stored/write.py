"""Write what a user of a released commit would have on disk, with that commit's own code, for test_stored.py.

    python tests/stored/write.py COMMIT

It fills tests/stored/COMMIT/. Run it once for each release, and never again for that one. Each run or federation is
stopped early, and NAME.safetensors beside it holds the weights at which the same commit ends without a stop.

All keys and tokens in these folders are throw-away test keys. They protect nothing.
"""

import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import yaml

HERE = Path(__file__).resolve().parent
TASK = "stored_task:Waves"
CENTURY = timedelta(days=36500)
INVITE_HOURS = f"--invite-hours {CENTURY.days * 24}"

# A step schedule does not depend on the length of the run, so a short run is the beginning of a long one.
RECIPE = {"task": TASK, "precision": "fp64", "batch_size": 4, "micro_batch_size": 2, "seed": 3}
RECIPE |= {"optimizer": "adamw", "lr": 0.02, "schedule": "step", "decay_steps": 4, "decay_factor": 0.5}
RUN = RECIPE | {"steps": 11, "nproc": 2}
FEDERATION = RECIPE | {"rounds": 3, "local_steps": 3, "algorithm": "diloco"}


def start(command):
    """Fork, so that the command sees the long certificate lives."""
    from oarlock.cli import main

    sys.argv = ["oarlock", *command.split()]
    process = multiprocessing.get_context("fork").Process(target=main, name=command)
    process.start()
    return process


def run(*commands):
    processes = [start(command) for command in commands]
    try:
        for process in processes:
            process.join(120)
            if process.exitcode != 0:
                sys.exit(f"oarlock {process.name} failed")
    finally:
        for process in processes:
            process.kill()


def write_run(name, settings):
    Path(f"{name}.yaml").write_text(yaml.safe_dump(settings))
    run(f"train {name}.yaml --output-dir ../{name}")
    shutil.copy(f"../{name}/model.safetensors", f"{name}.safetensors")
    run(f"train {name}.yaml --output-dir {name} --steps 5")  # in the middle of the second epoch


def write_federation(name, settings):
    Path(f"{name}.yaml").write_text(yaml.safe_dump(settings))
    for folder, rounds in ((f"../{name}", settings["rounds"]), (name, 1)):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        run(f"fed init {folder} --silos a,b --host 127.0.0.1 --port {port} {INVITE_HOURS}")
        run(
            f"fed serve {folder} {name}.yaml --rounds {rounds} --listen 127.0.0.1:{port}",
            f"fed join {folder}/invites/a.json {TASK} --output-dir {folder}-a",
            f"fed join {folder}/invites/b.json {TASK} --output-dir {folder}-b --set site=1",
        )
    shutil.copy(f"../{name}/model.safetensors", f"{name}.safetensors")
    run(f"fed invite {name} late {INVITE_HOURS}")


def write_check():
    """Of three tables: b has its doses in another unit, and c shares only names and refuses so many rounds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        run(f"fed init ../check --silos a,b,c --host 127.0.0.1 --port {listener.getsockname()[1]}")
    joins = []
    for silo, unit, policy in (
        ("a", 1, ""),
        ("b", 1000, ""),
        ("c", 1, "--share-statistics names --most-rounds 3"),
    ):
        rows = "".join(f"{(20 + n) * unit},{'east' if n % 2 else 'west'},{int(n < 3)}\n" for n in range(20))
        (folder := Path(f"../table-{silo}")).mkdir()
        for split in ("train", "val"):
            (folder / f"{split}.csv").write_text("dose,ward,sick\n" + rows)
        where = f"--data-dir {folder} --output-dir ../check-{silo}"
        joins.append(f"fed join ../check/invites/{silo}.json table --set target=sick {where} {policy}")
    run("fed check ../check table --set target=sick", *joins)
    shutil.copy("../check/check.json", ".")


def write_mqtt():
    """`fed init` dials nothing, and any certificate will do for the broker's authority."""
    Path("../ca.pem").write_text(json.loads(Path("federation/federation.json").read_text())["authority"])
    run(
        "fed init mqtt --silos a,b --broker mqtts://broker.invalid:8884 --region eu-west-1 "
        f"--bucket https://s3.invalid:9000/models/trial --ca-file ../ca.pem {INVITE_HOURS}"
    )
    run("fed revoke mqtt b")


def write_all(source):
    """Runs under the released code, and writes whatever that has the features for."""
    # Certificates last a year, and the authority ten. With a century, the tests can use the stored ones as they are.
    module = next(source.rglob("certificates.py")).relative_to(source).with_suffix("")
    certificates = import_module(".".join(module.parts))
    assert Path(certificates.__file__).is_relative_to(source) and certificates.LIFE
    certificates.LIFE = certificates.AUTHORITY_LIFE = CENTURY

    code = "".join(path.read_text() for path in source.rglob("*.py"))
    write_run("run", RUN | {"layout": "zero=3"})
    write_federation("federation", FEDERATION)
    if "powersgd_start" in code:
        write_run("run-powersgd", RUN | {"compress": "powersgd", "powersgd_rank": 1, "powersgd_start": 2})
    if "compress_updates" in code:
        write_federation("federation-topk", FEDERATION | {"compress_updates": "topk", "topk_share": 0.25})
    if "keep_local" in code:
        write_federation("federation-local", FEDERATION | {"keep_local": "0.bias", "baselines": True})
    if "dry_step" in code:
        write_check()
    if "mqtts://" in code:
        write_mqtt()


def main(commit):
    if (target := HERE / commit).exists():
        sys.exit(f"{target} exists, and what a release stored must stay as it is")
    with tempfile.TemporaryDirectory() as scratch:
        source, written = Path(scratch, "src").resolve(), Path(scratch, "written")
        archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=HERE.parents[1])
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        written.mkdir()
        env = os.environ | {"PYTHONPATH": str(source), "CUDA_VISIBLE_DEVICES": "", "no_proxy": "127.0.0.1"}
        command = [sys.executable, HERE / "write.py", "--under", source]
        subprocess.run(command, cwd=written, env=env, check=True)
        # Logs name the host, and nothing reads them back.
        shutil.copytree(written, target, ignore=shutil.ignore_patterns("logs"))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--under", source]:
            write_all(Path(source))
        case [commit] if not commit.startswith("-"):
            main(commit)
        case _:
            sys.exit(__doc__)

"""The commands as a user meets them."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from federations import free_port
from harness import lines

from oarlock import cli, fed

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("init f --silos c", "already holds a federation"),
        ("init g --silos a,../b", "cannot name a silo"),
        ("init g --silos a,A", "named A already"),
        ("init g --silos a --host https://example.invalid", "without a scheme or port"),
        ("init g --silos a --host 0.0.0.0", "that silos dial"),
        ("init g --silos a --port 70000", "from 1 to 65535"),
        ("init g --silos a --invite-hours 2000000", "below a million"),
        ("invite f a", "already; choose another name, or renew"),
        ("revoke f bb", "did you mean b"),
        ("status nowhere", "holds no federation"),
        ("serve nowhere digits", "oarlock fed init"),
        ("serve f digits --algorithm FedAvg", "did you mean fedavg"),
        ("serve f digits --algorithm scaffold", "scaffold needs SGD, and the optimizer is adamw"),
        ("serve f digits --algorithm scaffold --keep-optimizer", "leave out --keep-optimizer"),
        ("serve f digits --prox-mu 0.1", "applies to fedprox, not to fedavg"),
        ("serve f digits --quorum 3", "more than the 2 silos"),
        ("serve f digits --silos-per-round 3", "there are 2"),
        ("serve f digits --local-epochs 1 --local-steps 1", "exclude each other"),
        ("serve f digits --rounds 0", "--rounds should be greater than 0"),
        ("serve f digits --epochs 3", "--rounds and --local-epochs"),
        ("serve f digits --nproc 2", "each silo decides it"),
        ("serve f digits --decay-steps 3", "applies to the step schedule"),
        ("serve f digits --lr-scaling linear", "silos differ in their ranks"),
        ("serve f epochs.yaml", "--rounds and --local-epochs"),
        ("serve f federations:Adder --algorithm fedprox", "use a Task"),
        ("join f/invites/a.json digits --lr 1", "the coordinator decides it"),
        ("join f/invites/c.json digits", "No such file"),
        ("join f/federation.json digits", "is not an invite"),
        ("join newer.json digits", "upgrade Oarlock"),
        ("join f/invites/a.json digits --output-dir f", "holds other work"),
        ("join f/invites/a.json federations:Adder --nproc 2", "applies to a Task"),
        ("simulate digits --partition shards", "iid, dirichlet:ALPHA or classes:N"),
        ("simulate digits --partition classes:1 --silos 2", "cannot cover 10 classes"),
        ("simulate digits --silos 4 --partitions 2", "no fewer"),
        ("simulate digits --output-dir f", "other files"),
        ("simulate toys:Masked --partition dirichlet:1 --silos 1", "one whole-number class"),
        ("simulate toys:Uneven --silos 1", "a stream has no indices"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing_in_the_way(command, complaint, capfd):
    fed.init("f", "a,b", port=free_port())
    Path("epochs.yaml").write_text("task: digits\nepochs: 3\n")
    Path("newer.json").write_text('{"format": 3}')
    assert cli.run(["fed", *command.split()]) == 2
    (error,) = [line for line in capfd.readouterr().err.splitlines() if "no GPU" not in line]
    assert complaint in error
    assert not Path("g").exists() and not Path("f/run.json").exists()


def test_a_busy_port_is_named(capfd):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        fed.init("f", "a", port=busy.getsockname()[1])
        assert cli.run(["fed", "serve", "f", "federations:Adder"]) == 2
    assert "Address already in use; stop what is using it, or give --listen" in capfd.readouterr().err


def test_other_settings_replace_a_run_that_has_closed_no_round(federation):
    made = federation("a")
    first = made.serve("Site", algorithm="fedprox", prox_mu=0.1)
    made.wait_for("Status page")
    made.kill(first)
    made.serve("Adder", rounds=1), made.join("a", "Adder")
    assert made.finish()["w"][0, 0] == 1 and "this one replaces it" in made.log()


@pytest.mark.slow
def test_a_simulation_from_a_settings_file_learns_goes_on_and_keeps_its_recipe(capfd):
    Path("run.yaml").write_text(
        "task: digits\nsilos: 12\npartition: dirichlet:0.5\nlocal_epochs: 2\nschedule: constant\noutput_dir: run\n"
    )
    assert cli.run(["fed", "simulate", "run.yaml", "--rounds", "2"]) == 0
    assert cli.run(["fed", "simulate", "digits", "--output-dir", "run", "--rounds", "6"]) == 0
    assert [(line["round"], line["samples"]) for line in lines("run", "val")] == [
        (n, 360) for n in range(1, 7)
    ]
    assert cli.run(["eval", "digits", "run/model.safetensors"]) == 0
    accuracy = json.loads(capfd.readouterr().out.splitlines()[-1])["accuracy"]
    assert accuracy == pytest.approx(lines("run", "val")[-1]["accuracy"]) and accuracy > 0.85
    assert cli.run(["fed", "status", "run"]) == 0
    assert re.search(
        r"Finished: fedavg, 6 of 6 rounds.*silo-12 +finished +round 6", capfd.readouterr().out, re.S
    )
    assert cli.run(["fed", "simulate", "run.yaml", "--algorithm", "fedadam"]) == 2
    assert cli.run(["fed", "simulate", "run.yaml", "--batch-size", "32"]) == 2
    assert re.search(
        "cannot resume with fedadam.*--batch-size 64, and cannot resume", capfd.readouterr().err, re.S
    )


@pytest.mark.slow
@pytest.mark.long
def test_the_demo_runs():
    printed = subprocess.run(
        [sys.executable, ROOT / "examples/fed_demo.py"], capture_output=True, text=True, check=True
    ).stdout
    assert "high has joined: 2 ranks" in printed
    assert lines("runs/fed-demo-1/coordinator", "val")[-1]["accuracy"] > 0.8

"""Deaths, restarts, absences and bad updates."""

import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from federations import Adder, Site, next_instruction, passes
from harness import difference, wait_until
from safetensors.numpy import save_file

import oarlock
from oarlock import fed
from oarlock.federation.coordinator import sessions
from oarlock.federation.plan import RunConfig
from oarlock.federation.protocol import FileManifest, Refused
from oarlock.federation.transport.chunks import manifest_of

RECIPE = {
    "rounds": 5,
    "local_steps": 3,
    "batch_size": 4,
    "micro_batch_size": 2,
    "precision": "fp64",
    "lr": 0.05,
    "momentum": 0.5,
}
DEAD_AFTER = sessions.DEAD_AFTER


@pytest.mark.parametrize("algorithm", ["diloco", pytest.param("scaffold", marks=pytest.mark.slow)])
def test_killing_the_coordinator_and_then_a_silo_ends_at_the_unbroken_weights(federation, algorithm):
    def join(made, silo, **flags):
        arguments = {"site": "ab".index(silo), "noisy": True, "watched": f"{made.folder}{silo}"}
        return made.join(silo, "Site", set=arguments, **flags)

    unbroken = federation("a,b", folder="unbroken")
    unbroken.serve("Site", set={"noisy": True}, algorithm=algorithm, **RECIPE)
    join(unbroken, "a"), join(unbroken, "b")
    expected = unbroken.finish()

    # A round is 6 passes. b stands still in round 3, and later in round 4.
    Path("fb.hold-15").touch(), Path("fb.hold-21").touch()
    made = federation("a,b")
    server = made.serve("Site", set={"noisy": True}, algorithm=algorithm, **RECIPE)
    a, b = join(made, "a"), join(made, "b")
    wait_until(lambda: passes("fb") == 15 and Path("f/inbox/3/a.accepted").exists())
    made.kill(server)
    # b finishes its work with nobody to give it to, and dies too.
    Path("fb.hold-15").unlink()
    wait_until(lambda: any(Path("f-b").glob("run-*/rounds/3/offer.json")))
    made.kill(b)
    made.serve("Site")
    b = join(made, "b")
    wait_until(lambda: passes("fb") == 21)
    made.kill(b)
    join(made, "b", nproc=2, layout="zero=3"), Path("fb.hold-21").unlink()

    assert difference(made.finish(), expected) < 1e-9
    assert a.exitcode == 0 and (passes("fa"), passes("fb")) == (30, 33)
    assert (
        [line["round"] for line in made.rounds()]
        == [line["round"] for line in made.audit("round")]
        == [1, 2, 3, 4, 5]
    )


@pytest.mark.slow
def test_a_round_closes_on_its_quorum_and_below_it_names_whom_it_waits_for(federation):
    Path("c.hold-2").touch(), Path("b.hold-3").touch()
    made = federation("a,b,c")
    made.serve("Adder", rounds=3, quorum=2)
    arguments = {
        silo: {"step": 10**place, "count": place + 1, "watched": silo} for place, silo in enumerate("abc")
    }
    silos = {silo: made.join(silo, "Adder", set=arguments[silo]) for silo in "abc"}
    for silo, number in (("c", 2), ("b", 3)):
        wait_until(lambda silo=silo, number=number: passes(silo) == number)
        made.kill(silos[silo])
        made.wait_for(f"{silo} has stopped answering")
    made.wait_for(
        "round 3 has 1 of the 2 updates that it needs, and waits for b (not connected), c (not connected)"
    )
    wait_until(
        lambda: (
            [each["state"] for each in fed.status("f")["silos"].values()]
            == ["waiting", "not answering", "not answering"]
        )
    )
    made.join("c", "Adder", set=arguments["c"])
    assert made.finish()["w"][0, 0] == pytest.approx(321 / 6 + 21 / 3 + 301 / 4)
    assert [line["absent"] for line in made.rounds()] == [[], ["c"], ["b"]]
    assert DEAD_AFTER + 5 < 30


@pytest.mark.slow
def test_a_timeout_closes_a_round_without_a_slow_silo_whose_update_is_then_stale(federation):
    Path("b.hold-1").touch(), Path("a.hold-1").touch(), Path("a.hold-2").touch()
    made = federation("a,b")
    made.serve("Adder", rounds=2, quorum=1, round_timeout=2)
    made.join("a", "Adder", set={"watched": "a"})
    made.join("b", "Adder", set={"step": 5, "watched": "b"})
    wait_until(lambda: passes("b") == 1)
    Path("a.hold-1").unlink()
    wait_until(made.rounds)
    Path("b.hold-1").unlink()
    made.wait_for("the update of b for round 1 is refused: it is stale")
    wait_until(lambda: len(made.rounds()) == 2)
    Path("a.hold-2").unlink()
    assert made.finish()["w"][0, 0] == 1 + 5


def test_bad_updates_are_refused_by_silo_and_tensor_and_the_run_goes_on(federation):
    complaints = {
        "nan": "w holds a NaN",
        "shape": "w is F64 [1] where F64 [2, 2] is expected",
        "dtype": "w is F32 [2, 2] where F64 [2, 2] is expected",
        "huge": "w holds a value of magnitude 1e+30",
        "count": "it claims a weight of 1e+15",
    }
    made = federation(["good", *complaints])
    made.serve("Adder", rounds=2)
    for silo in ("good", *complaints):
        made.join(silo, "Adder", set={"fault": silo})
    assert made.finish()["w"].tolist() == [[2, 2], [2, 2]]
    assert [len(line["silos"]) for line in made.rounds()] == [1, 6]
    for silo, complaint in complaints.items():
        message = f"the update of {silo} for round 1 is refused: {complaint}"
        assert message in made.log() and message in made.log(silo)
    assert {line["silo"] for line in made.audit("refused")} == set(complaints)


def test_an_update_counts_once_and_must_be_what_was_announced(federation):
    made = federation("a")
    made.serve("Adder", rounds=2)
    transport = made.transport("a")
    transport.authenticate()
    schema = transport.ask("plan", {})["outline"]

    def offer(path, number=1, **changes):
        transport.ask("join", {"outline": schema, "system": "", "layout": ""})
        digest = FileManifest(**next_instruction(transport, "train")["parcel"]).digest
        message = {
            "round": number,
            "model": digest,
            "recipe": RunConfig(**transport.ask("plan", {})).recipe,
            "work": {"size": 1},
            "forms": schema["forms"],
            "parcel": manifest_of(Path(path)).model_dump(),
        } | changes
        if transport.ask("offer", message)["next_chunk"] is not None:
            transport.send(manifest_of(Path(path)), Path(path), 0)
        assert transport.ask("offer", message) == {"next_chunk": None}
        return message

    good = {"w": np.ones((2, 2)), "long": np.ones(4, np.float32)}
    save_file(good, "good"), save_file(good | {"w": np.ones(1)}, "misshapen"), Path("junk").write_text("junk")
    save_file(good, "padded", {"padding": "x" * 100_000})
    for path, changes, complaint in [
        ("misshapen", {}, r"w is F64 \[1\]"),
        ("junk", {}, "not a safetensors file"),
        ("padded", {}, "its tensors need .* at most"),
        ("good", {"round": 2}, "stale"),
        ("good", {"model": "another"}, "stale"),
        ("good", {"recipe": "another"}, "earlier settings"),
        ("good", {"work": {"size": float("nan")}}, "weight of nan"),
        ("good", {"round": "one"}, "the round of .* is wrong"),
    ]:
        with pytest.raises(Refused, match=complaint):
            offer(path, **changes)
    message = offer("good")
    wait_until(made.rounds)
    assert transport.ask("offer", message) == {"next_chunk": None}
    assert len(made.rounds()) == 1 and not Path("f/inbox/2/a.accepted").exists()


def test_a_silo_whose_loss_is_nan_is_refused_and_a_simulation_of_only_such_stops(capfd):
    class Poisoned(Site):
        def loss(self, output, batch):
            return output.mean() * (float("nan") if len(output) == 3 else 1)

    fed.simulate(Poisoned(samples=7), silos=3, rounds=1, output_dir="run")
    assert "is refused: its loss or gradient is not finite" in capfd.readouterr().err
    assert len(fed.status("run")["lines"][0]["silos"]) == 2
    with pytest.raises(oarlock.TrainingFailed, match="the others were refused"):
        fed.simulate(Poisoned(samples=6), silos=2, rounds=1)


@pytest.mark.slow
def test_signals_stop_either_side_and_the_same_commands_go_on_from_that_step(federation):
    recipe = {
        "rounds": 3,
        "batch_size": 4,
        "precision": "fp64",
        "momentum": 0.5,
        "algorithm": "scaffold",
        "schedule": "cosine",
    }
    unbroken = federation("a", folder="unbroken")
    unbroken.serve("Site", **recipe), unbroken.join("a", "Site")
    Path("a.hold-3").touch()
    made = federation("a")
    server, silo = made.serve("Site", **recipe), made.join("a", "Site", set={"watched": "a"})
    wait_until(lambda: passes("a") == 3)
    silo.terminate(), time.sleep(0.1), Path("a.hold-3").unlink()
    assert made.exit_code(silo) == 75
    made.wait_for("a has left: it was interrupted")
    os.kill(server.pid, signal.SIGINT)
    assert made.exit_code(server) == 75 and fed.status("f")["state"] == "stopped"
    silo = made.join("a", "Site", timeout=0.5)
    assert made.exit_code(silo) == 1 and "nothing is lost" in made.log("a")
    made.serve("Site"), made.join("a", "Site", set={"watched": "a"})
    assert difference(made.finish(), unbroken.finish()) < 1e-12 and passes("a") == 6
    assert made.exit_code(made.serve("Site")) == 0
    assert made.exit_code(made.join("a", "Site")) == 0 and "this silo has finished" in made.log("a")


@pytest.mark.slow
def test_after_a_restart_a_working_silo_is_waited_for_and_changed_or_revoked_work_is_not_counted(federation):
    Path("b.hold-1").touch()
    made = federation("a,b,c")
    server = made.serve("Adder", rounds=1, quorum=1, lr=1)
    made.join("a", "Adder", set={"watched": "a"}), made.join("b", "Adder", set={"step": 3, "watched": "b"})
    revoked = made.join("c", "Adder", set={"step": 100})
    wait_until(lambda: passes("b") == 1 and len(list(Path("f/inbox/1").glob("*.accepted"))) == 2)
    made.kill(server), made.kill(revoked)
    fed.revoke("f", "c"), fed.renew("f", "c")
    server = made.serve("Adder")
    made.join("c", "Adder", set={"step": 5}, output_dir="mended")
    wait_until(lambda: made.log().count("c has joined") == 2)
    time.sleep(sessions.DEAD_AFTER + 0.5)
    assert not made.rounds() and passes("a") == 1
    made.kill(server)
    made.serve("Adder", lr=2, quorum=3)
    made.wait_for("the settings have changed")
    Path("b.hold-1").unlink()
    assert made.finish()["w"][0, 0] == pytest.approx(3) and (passes("a"), passes("b")) == (2, 2)


class ScoresSlowly(Adder):
    def score(self, arrays):
        time.sleep(1.5 / bool(self.watched))
        return {"loss": 0.5}, 1


def test_the_coordinator_needs_no_data_and_stays_until_the_silos_have_the_model(federation, monkeypatch):
    monkeypatch.setattr("federations.ScoresSlowly", ScoresSlowly, raising=False)
    made = federation("a")
    (
        made.serve("ScoresSlowly", rounds=1, quorum=1, round_timeout=0.5),
        made.join("a", "ScoresSlowly", set={"watched": "a"}),
    )
    made.finish()
    assert "cannot score the model itself, and continues without (ZeroDivisionError" in made.log()
    assert Path("f-a/model.safetensors").exists() and fed.status("f")["lines"][-1]["loss"] == 0.5


def test_a_damaged_round_is_named_and_the_one_before_takes_over():
    options = {
        "silos": 2,
        "rounds": 3,
        "algorithm": "fedavgm",
        "batch_size": 3,
        "local_steps": 1,
        "output_dir": "run",
    }
    expected = fed.simulate(Site, **options).model_path.read_bytes()
    Path("run/rounds/3/state.safetensors").write_bytes(b"torn")
    with pytest.raises(oarlock.BadInput, match=r"rounds/3/state.safetensors.*remove run/rounds/3"):
        fed.simulate(Site, **options)
    shutil.rmtree("run/rounds/3")
    assert fed.simulate(Site, **options).model_path.read_bytes() == expected
    assert [line["round"] for line in fed.status("run")["lines"]] == [1, 1, 2, 2, 3, 3]

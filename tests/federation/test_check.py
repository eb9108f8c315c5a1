"""`fed check` on real processes, and a coordinator that has nothing but the silos' statistics."""

import json
from pathlib import Path

import numpy as np
import pytest
from harness import lines
from safetensors import safe_open

from oarlock import fed
from oarlock.federation.audit import Audit


def write_table(silo, seed, rows=60):
    random = np.random.default_rng(seed)
    dose, sick = random.normal(5 + seed, 1, rows).round(3), random.integers(0, 2, rows)
    Path(silo).mkdir()
    cells = "".join(f"{each},{'yes' if label else 'no'}\n" for each, label in zip(dose, sick, strict=True))
    for split in ("val",) if silo == "judge" else ("train", "val"):
        Path(silo, f"{split}.csv").write_text("dose,sick\n" + cells)
    return dose


def join(real, silo, **flags):
    flags = {"output_dir": f"f-{silo}", "data_dir": silo, "set": {"target": "sick"}} | flags
    return real._start(silo, ["join", real.invite(silo), "table"], flags)


@pytest.mark.slow
def test_a_table_is_scaled_by_the_training_silos_pooled_statistics_as_they_are_after_a_fault_is_mended(
    federation,
):
    real = federation("a,b,judge")
    doses = np.concatenate([write_table("a", 0), write_table("b", 1)])
    write_table("judge", 9)
    write_table("slip", 1000)
    check = real._start("coordinator", ["check", "f", "table"], {"set": {"target": "sick"}})
    join(real, "a"), join(real, "b", data_dir="slip"), join(real, "judge", evaluate_only=True)
    assert [real.exit_code(each) for each in real.processes[:]] == [
        0
    ] * 4 and "but see the FAULT" in real.log(check.name)
    real._start(
        "coordinator", ["serve", "f", "table"], {"rounds": 1, "set": {"target": "sick", "classes": "no,yes"}}
    )
    join(real, "a"), join(real, "b"), join(real, "judge", evaluate_only=True)
    real.finish()
    with safe_open("f-judge/model.safetensors", "np") as model:
        (column,) = json.loads(model.metadata()["preprocessing"])["state"]["numbers"]
    assert (column["mean"], column["scale"]) == pytest.approx((doses.mean(), doses.std()))
    last = lines("f", "val")[-1]
    assert list(last["silos"]) == ["a", "b", "judge"] and last["samples"] == 180 and "averaged" not in last


def test_a_check_tells_what_each_policy_allows_sends_no_weights_and_names_who_cannot_train(federation):
    real = federation("a,b,broken")
    write_table("a", 0), write_table("b", 1)
    coordinator = real._start("coordinator", ["check", "f", "table"], {"set": {"target": "sick"}})
    real.wait_for("Asking")
    silos = [join(real, "a"), join(real, "b", share_statistics="counts", most_rounds=3), join(real, "broken")]
    assert [real.exit_code(each) for each in (*silos, coordinator)] == [0, 0, 2, 1]
    found = fed.status("f")["check"]
    told = json.loads(Path("f/check.json").read_text())["surveys"]
    means = {silo: each["statistics"]["columns"][0]["mean"] for silo, each in told.items()}
    assert means == {"a": pytest.approx(5, abs=0.3), "b": None} and found["table"][0][1:3] == ["a", "b"]
    assert found["dry_steps"]["a"]["loss"] > 0 and found["dry_steps"]["broken"]["failure"]
    assert "would refuse a run with these settings: the coordinator has --rounds 10" in real.log()
    assert "broken cannot train yet" in real.log() and not Path("f/run.json").exists()
    sent = [each.get("request") for each in Audit(Path("f-a")).entries() if each["event"] == "sent"]
    assert sent == ["enrol", "statistics", "dry_step"]

"""The best model, and each way in which a run ends or goes back."""

import json
from pathlib import Path

import pytest
from federations import passes
from harness import lines, wait_until
from safetensors import safe_open
from safetensors.numpy import load_file

import oarlock
from oarlock import fed
from oarlock.federation.best import best_of


def w(path):
    return load_file(path)["w"].item()


def test_patience_ends_the_run_and_both_sides_get_the_best_model_beside_the_last(federation):
    real = federation("a,b")
    real.serve("Peaking", rounds=12, patience=3)
    real.join("a", "Peaking", set={"watched": "a"})
    real.join("b", "Peaking", set={"slow_score": 0.05})
    real.finish()
    for folder in ("f", "f-a", "f-b"):
        assert (w(f"{folder}/best.safetensors"), w(f"{folder}/model.safetensors")) == (2, 5)
    with safe_open("f-a/best.safetensors", "np") as best:
        assert best.metadata()["step"] == "2"
    assert passes("a") == 5, "the faster silo began a round that the scores then made needless"
    found = fed.status("f")
    assert (found["ending"], found["kept"]) == ("loss has not improved in 3 rounds", [2, 4, 5])
    assert (found["best"]["round"], found["best"]["value"]) == (2, 0)
    assert "  b       10 samples  loss 9" in real.log() and real.audit("ended")[0]["best"] == 2


@pytest.mark.slow
def test_going_back_restores_the_model_and_each_silos_local_tensors(federation):
    real = federation("a")
    real.serve("Peaking", rounds=6, keep_local="own"), real.join("a", "Peaking", set={"step": 10})
    real.finish()
    assert load_file("f-a/best.safetensors")["own"] == 20 and load_file("f-a/model.safetensors")["own"] == 60
    with pytest.raises(oarlock.BadInput, match="the rounds that it has kept are 0, 2, 5"):
        fed.rewind("f", 3)
    undone = fed.rewind("f", "best")
    assert w(undone / "model.safetensors") == w(undone / "rounds/6/model.safetensors") == 6
    assert len(lines(undone, "train")) == 6 and len(real.rounds()) == 2
    real.serve("Peaking", rounds=3), real.join("a", "Peaking", set={"step": 1})
    real.finish()
    assert {name: each.item() for name, each in load_file("f-a/model.safetensors").items()} == {
        "w": 3,
        "own": 21,
    }
    assert real.audit("rewound")[0]["round"] == 2 and not fed.audit("f", "f-a").faults


@pytest.mark.slow
def test_fed_stop_gives_the_final_model_while_a_silo_is_still_training_and_holds_until_rounds_change(
    federation,
):
    real = federation("a,b")
    Path("b.hold-3").touch()
    (
        real.serve("Peaking", rounds=9),
        real.join("a", "Peaking"),
        real.join("b", "Peaking", set={"watched": "b"}),
    )
    wait_until(lambda: passes("b") == 3 and fed.status("f")["state"] == "running")
    assert w(fed.stop("f")) == 2 and fed.status("f")["ending"] == "it was stopped with fed stop"
    Path("b.hold-3").unlink()
    real.finish()
    assert w("f-b/model.safetensors") == 2 and not real.audit("refused")
    assert real.exit_code(real.serve("Peaking", rounds=9)) == 0 and len(real.rounds()) == 2
    real.serve("Peaking", rounds=3), real.join("a", "Peaking"), real.join("b", "Peaking")
    assert real.finish()["w"] == 3


@pytest.mark.slow
def test_a_run_that_ends_on_a_budget_waits_for_every_score_and_says_why(federation):
    real = federation("a,b")
    real.serve("Peaking", rounds=9, update_clip=1, update_noise=2, noise_at="silos")
    real.join("a", "Peaking", own_privacy_budget=2.5), real.join("b", "Peaking", set={"slow_score": 0.4})
    real.finish()
    (last,), found = lines("f", "val")[-1:], fed.status("f")
    assert last["on"] == "silos" and list(last["silos"]) == ["a", "b"] and found["rounds_done"] == 1
    assert found["ending"].startswith("at a, another round would take update_epsilon to")
    (spent,) = found["privacy"]["a"]
    assert 0 < spent["epsilon"] == spent["this_run"] < spent["budget"] == 2.5 and spent["delta"] == 1e-5
    fed.rewind("f", 0)
    assert fed.status("f")["privacy"]["a"] == [spent]
    coordinator = real.serve("Peaking", run="next", update_clip=1, update_noise=2, noise_at="silos")
    real.join("a", "Peaking"), real.join("b", "Peaking")
    assert real.exit_code(coordinator) == 2 and "not even one round can be trained: at a" in real.log()
    assert not Path("f/runs/next/model.safetensors").exists()


@pytest.mark.slow
def test_a_validation_site_scores_without_training_even_a_run_that_is_over(federation):
    real = federation("a,judge")
    real.serve("Peaking", rounds=2), real.join("a", "Peaking")
    real.join("judge", "Peaking", evaluate_only=True, set={"watched": "judge", "peak": 0, "slow_score": 0.3})
    real.finish()
    assert passes("judge") == 0 and [list(line["silos"]) for line in real.rounds()] == [["a"], ["a"]]
    assert [line["absent"] for line in real.rounds()] == [[], []] and w("f-judge/model.safetensors") == 2
    fed.invite("f", "late")
    assert all("judge" in line["silos"] for line in lines("f", "val") if line["on"] == "silos")
    real.serve("Peaking"), real.join("late", "Peaking", evaluate_only=True, set={"peak": 5})
    real.finish()
    (last,) = [line for line in lines("f", "val") if (line["on"], line["round"]) == ("silos", 2)]
    assert {silo: each["loss"] for silo, each in last["silos"].items()} == {"a": 0, "judge": 4, "late": 9}
    assert {each["state"] for each in fed.status("f")["silos"].values()} == {"finished"}


@pytest.mark.slow
def test_a_best_metric_that_no_silo_reports_is_refused_by_name(federation):
    real = federation("a")
    coordinator = real.serve("Peaking", rounds=3, best_metric="owm:max")
    real.join("a", "Peaking")
    assert real.exit_code(coordinator) == 2 and "no round is lost; did you mean own" in real.log()
    real.serve("Peaking", best_metric="own:max")
    real.finish()
    assert w("f/best.safetensors") == 3


@pytest.mark.unit
def test_a_round_does_not_become_the_best_because_the_hardest_silo_was_away():
    def line(number, **losses):
        silos = {silo: {"samples": 10, "loss": loss} for silo, loss in losses.items()}
        pooled = sum(losses.values()) / len(losses)
        return json.loads(json.dumps({"on": "silos", "round": number, "loss": pooled, "silos": silos}))

    history = [line(1, easy=1, hard=9), line(2, easy=2)]
    assert (best_of(history, "loss:min").round, best_of(history, "loss:min").since) == (1, 1)
    assert best_of([*history, line(3, easy=0.5)], "loss:min").round == 3
    assert best_of(history, "loss:min", among={2}).round == 2 and best_of(history, "auc:max") is None

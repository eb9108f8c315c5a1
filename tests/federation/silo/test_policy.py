"""A silo's standing policy, over restarts of both sides and over runs."""

import json
from pathlib import Path

import pytest
from federations import passes
from harness import wait_until
from safetensors.numpy import load_file

import oarlock
from oarlock import fed
from oarlock.config.federation import FederationSettings, SiloPolicySettings
from oarlock.federation.audit import Audit
from oarlock.federation.plan import RunConfig, Study
from oarlock.federation.privacy import config as privacy_config
from oarlock.federation.privacy.budgets import Account, CentralBudget, OverBudget, SiloBudget
from oarlock.federation.protocol import FileManifest, ModelSchema, TaskIdentity
from oarlock.federation.silo.policy import Policy, pinned

NOISE = {"update_clip": 1, "update_noise": 2, "noise_at": "silos"}
OF_TRAINING = ("sample_noise", "privacy_budget", "privacy_delta", "lr")


def plan(run="a" * 8, rounds=5, name=None, **settings):
    return RunConfig(
        run=run,
        outline=ModelSchema(forms={}, roles={}),
        frozen=FileManifest(bytes=0, chunks=[]),
        defaults={},
        given={name: value for name, value in settings.items() if name in OF_TRAINING},
        **{"rounds": rounds, "local_epochs": None, "local_steps": None},
        **{"local_rule": "plain", "prox_mu": 0, "keep_optimizer": False},
        study=Study(name=name, start="", task=TaskIdentity(name="T"), settings=settings),
        **privacy_config.run_config_fields(FederationSettings(**settings)),
    )


def refused(offered, **flags):
    """Start a silo: the setting on which it refuses, or None once it has joined."""
    (policy := Policy(Path("silo"), flags)).see(offered)
    if objection := policy.objection(offered, []):
        return objection[0].setting
    policy.note_joined(offered, [])
    return None


@pytest.mark.unit
@pytest.mark.parametrize(
    ("first", "weaker", "setting"),
    [
        ({"secure_aggregation": True}, {}, "secure_aggregation"),
        ({"sample_noise": 1}, {"sample_noise": 0.01}, "sample_noise"),
        (NOISE, NOISE | {"update_noise": 1}, "update_noise"),
        (NOISE, NOISE | {"noise_at": "coordinator"}, "noise_at"),
        ({"update_clip": 1, "update_noise": 2}, {}, "update_noise"),
        ({"sample_noise": 1, "privacy_budget": 3}, {"sample_noise": 1}, "privacy_budget"),
        (
            {"sample_noise": 1, "privacy_budget": 3},
            {"sample_noise": 1, "privacy_budget": 3, "privacy_delta": 0.1},
            "privacy_delta",
        ),
    ],
)
def test_a_weaker_plan_is_refused_in_any_run_until_it_is_accepted(first, weaker, setting):
    assert refused(plan(**first)) is None and refused(plan(**first, lr=0.5)) is None
    assert refused(plan(**weaker)) == refused(plan("b" * 8, **weaker)) == setting
    assert refused(plan(**weaker), accept_plan=True) is None and refused(plan(**weaker)) is None


@pytest.mark.unit
def test_a_run_cannot_be_weakened_though_an_earlier_one_was_weaker_still():
    assert refused(plan()) is None and refused(plan("b" * 8, name="main", sample_noise=1)) is None
    assert refused(plan("b" * 8, name="main", sample_noise=0.5)) == "sample_noise"
    assert refused(plan("c" * 8, name="main")) == "sample_noise", "it was begun again, under another id"
    assert refused(plan("c" * 8, name="third")) is None


@pytest.mark.unit
def test_accept_plan_is_for_the_first_plan_seen_and_never_overrides_the_same_command():
    (policy := Policy(Path("silo"), {"accept_plan": True})).see(strong := plan(sample_noise=1))
    policy.note_joined(strong, [])
    policy.see(weak := plan(sample_noise=0.5))
    assert policy.objection(weak, [])[1].endswith("or join with --accept-plan")
    assert refused(weak, accept_plan=True, least_sample_noise=1) == "sample_noise"
    assert refused(weak) == "sample_noise" and refused(weak, accept_plan=True) is None
    assert Policy(Path("silo"), {}).settings.least_sample_noise is None


@pytest.mark.unit
def test_caps_and_pins_are_remembered_and_hold_against_what_the_silo_would_really_do():
    flags = {
        "most_rounds": 5,
        "pin": "lr=0.1, algorithm=fedavg,secure-aggregation=false",
        "share_metrics": False,
    }
    assert refused(plan(lr=0.1), **flags) is None
    assert (refused(plan(lr=0.1, rounds=6)), refused(plan(lr=0.2)), refused(plan())) == ("rounds", "lr", "lr")
    assert refused(plan(lr=0.1, algorithm="fedadam")) == "algorithm"
    assert refused(plan(lr=0.1).model_copy(update={"local_rule": "fedprox"})) == "algorithm"
    assert refused(plan(lr=0.2), pin="none") is None and Policy(Path("silo"), {}).disclosure == "names"
    assert refused(plan(), pin="compress_models=none,server_lr=1") is None
    assert pinned("keep_local=a,b,rounds=3") == {"keep_local": "a,b", "rounds": 3}
    for wrong, cause in [("lr", "NAME=VALUE"), ("nproc=2", "does not decide"), ("lr=fast", "lr should")]:
        with pytest.raises(oarlock.BadInput, match=cause):
            pinned(wrong)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("prox_mu", {"algorithm": "fedprox"}),
        ("secure_range", {"secure_aggregation": True}),
        ("update_clip", {"secure_aggregation": True}),
        ("topk_share", {"compress_updates": "topk"}),
    ],
)
def test_a_pin_holds_against_the_value_that_the_silo_acts_on_whatever_is_declared(name, settings):
    def with_value(value):
        made = plan(**settings, **{name: value})
        return made.model_copy(
            update={"local_rule": "fedprox", "prox_mu": value} if name == "prox_mu" else {}
        )

    honest, misdeclared = with_value(0.25), with_value(0.5)
    misdeclared.study = honest.study
    assert refused(honest, pin=f"{name}=0.25") is None and refused(misdeclared) == name


@pytest.mark.unit
def test_one_account_spans_runs_and_folders_and_a_run_without_noise_makes_it_unbounded():
    def charge(offered, path="silo/privacy.json", **policy):
        return SiloBudget(Path(path), offered, SiloPolicySettings(**policy), (0.5, 2)).charge()

    (first,), (second,) = charge(plan(sample_noise=2)), charge(plan("b" * 8, sample_noise=2))
    assert first.epsilon == first.this_run == second.this_run < second.epsilon
    shared = Policy(Path("silo"), {"privacy_account": Path("shared.json")}).account
    (third,) = charge(plan("c" * 8, sample_noise=2), shared)
    assert third.epsilon > second.epsilon and Policy(Path("silo"), {}).account == shared
    assert charge(plan("d" * 8), shared) == []
    (fifth,) = charge(plan("e" * 8, sample_noise=2), shared)
    assert (fifth.epsilon, fifth.this_run) == (None, first.epsilon)
    assert refused(plan(sample_noise=2), own_privacy_budget=1000) == "own_privacy_budget"
    budgeted = SiloBudget(shared, plan(sample_noise=2, privacy_budget=1000), SiloPolicySettings(), (0.5, 2))
    with pytest.raises(OverBudget, match="has been in a run without noise"):
        budgeted.check()


@pytest.mark.unit
def test_a_shared_account_is_not_overspent_nor_left_for_an_empty_one():
    account = Policy(Path("silo"), {"privacy_account": Path("shared.json")}).account
    first, second = (
        SiloBudget(account, plan(run * 8, **NOISE), SiloPolicySettings(own_privacy_budget=2.5), None)
        for run in "ab"
    )
    first.check(), second.check(), first.charge()
    with pytest.raises(OverBudget):
        second.charge()
    with pytest.raises(oarlock.BadInput, match="keep that, or move it to"):
        Policy(Path("silo"), {"privacy_account": Path("shraed.json")})
    account.rename("moved.json")
    with pytest.raises(oarlock.BadInput, match="is missing; restore it"):
        Policy(Path("silo"), {})
    assert Policy(Path("silo"), {"privacy_account": Path("moved.json")}).account.name == "moved.json"


@pytest.mark.unit
def test_no_bin_of_scores_is_one_samples_under_masks_noise_or_a_least_count():
    plans = plan(), plan(secure_aggregation=True), plan(sample_noise=1), plan(**NOISE)
    assert [Policy(Path("a"), {}).least_in_a_bin(each) for each in plans] == [1, 5, 5, 5]
    assert Policy(Path("b"), {"least_count": 9}).least_in_a_bin(plan()) == 9
    assert Policy(Path("c"), {"least_sample_noise": 1}).least_in_a_bin(plan()) is None


@pytest.mark.unit
def test_the_coordinators_noise_is_accounted_over_its_runs_too():
    def budget(run, **settings):
        return CentralBudget(Account(Path("privacy.json"), run), FederationSettings(**settings))

    noise = {"update_clip": 1, "update_noise": 2, "privacy_budget": 100}
    budget("first", **noise).charge(["a", "b"]), budget("second").charge(["b"])
    spent = budget("third", **noise).charge(["a", "b"])
    assert spent["a"].epsilon > spent["a"].this_run and spent["b"].epsilon is None
    assert budget("third", **noise).shortfall(["a"]) is None and budget("third", **noise).shortfall(["b"])


def test_a_running_silo_refuses_a_coordinator_that_comes_back_weaker_and_both_sides_say_so(federation):
    real = federation("a")
    Path("a.hold-2").touch()
    coordinator = real.serve("Peaking", rounds=3, **NOISE)
    silo = real.join("a", "Peaking", set={"watched": "a"}, share_hardware=False)
    wait_until(lambda: passes("a") == 2)
    assert "the plan: fedavg, 3 rounds of 1 local epoch" in real.log("a") and "noised here, 2" in real.log(
        "a"
    )
    real.kill(coordinator)
    real.serve("Peaking", update_noise=0.01)
    Path("a.hold-2").unlink()
    assert real.exit_code(silo) == 2 and "--update-noise 0.01, down from 2" in real.log("a")
    wait_until(lambda: fed.status("f")["silos"]["a"]["state"] == "refuses")
    found = fed.status("f")
    assert found["silos"]["a"]["setting"] == found["refusals"][0]["setting"] == "update_noise"
    assert len(found["refusals"]) == 1 and passes("a") == 2 and "a refuses this run" in real.log()
    real.join("a", "Peaking", accept_plan=True)
    real.finish()
    assert "--no-share-hardware" in real.log("a") and fed.status("f")["silos"]["a"]["usage"] is None
    assert {(each["system"], each["layout"]) for each in real.audit("joined")} == {("", "")}
    assert real.audit("settings")[0]["changes"] == ["--update-noise 0.01 (was 2.0)"]
    logged = [each for each in Audit(Path("f-a")).entries() if each["event"] in ("plan", "refused")]
    assert [each.get("setting") or each["settings"]["update_noise"] for each in logged] == [
        2,
        0.01,
        "update_noise",
        0.01,
    ]


@pytest.mark.slow
def test_a_staying_silo_takes_the_runs_that_its_policy_allows_and_keeps_each_model(federation):
    real = federation("a")
    silo = real.join("a", "Peaking", stay=True, most_rounds=3)
    assert real.exit_code(real.serve("Peaking", rounds=1)) == 0
    long = real.serve("Peaking", run="long", rounds=4)
    real.wait_for("waiting for a run that its policy allows", "a")
    real.wait_for("a refuses this run"), real.kill(long)
    for run, task, flags in [
        ("other", "Adder", {}),
        ("pinned", "Peaking", {"require_same_task": True, "set": {"peak": 1}}),
    ]:
        waits, unfit = real.log("a").count("its policy allows"), real.serve(task, run=run, rounds=1, **flags)
        wait_until(lambda waits=waits: real.log("a").count("its policy allows") > waits), real.kill(unfit)
    assert real.exit_code(real.serve("Peaking", run="short", rounds=3)) == 0 and silo.exitcode is None
    for side in ("f", "f-a"):
        assert [load_file(f"{side}{run}/model.safetensors")["w"] for run in ("", "/runs/short")] == [1, 3]
    assert (
        [each["name"] for each in fed.status("f")["runs"]][-1] == fed.status("f/runs/short")["run"] == "short"
    )
    assert fed.status("f", "")["rounds_done"] == 1 and not Path("f-a/runs/long").exists()
    with pytest.raises(oarlock.BadInput, match="has no run 'shrot'; give --run one of"):
        fed.status("f", "shrot")


@pytest.mark.slow
def test_a_silo_does_not_follow_into_another_run_unasked_and_a_failing_one_is_named(federation):
    real = federation("a,b")
    Path("a.hold-1").touch()
    first = real.serve("Peaking", run="first")
    silo = real.join("a", "Peaking", set={"watched": "a"})
    real.wait_for("Status page")
    assert real.exit_code(real.join("b", "Peaking", algorithm="fedprox")) == 2
    assert real.exit_code(real.join("b", "Adder", evaluate_only=True)) == 2
    real.wait_for("b cannot start: it failed, and its own output says why")
    wait_until(lambda: passes("a") == 1 and fed.status("f")["silos"]["b"]["state"] == "failed")
    real.kill(first), real.serve("Peaking", run="second"), Path("a.hold-1").unlink()
    assert real.exit_code(silo) == 2 and "serves another; join again, or with --stay" in real.log("a")
    assert json.loads(Path("f-a/policy.json").read_text())["format"] == 1 and passes("a") == 1

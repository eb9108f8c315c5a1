import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import EXACT, Site, passes, passing
from harness import difference, final_weights, wait_until
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from oarlock import BadInput, TrainingFailed, fed
from oarlock.federation.privacy.secure import shamir
from oarlock.federation.privacy.secure.client import Declined, SecAggClient


@pytest.mark.unit
@given(st.binary(min_size=32, max_size=32), st.integers(3, 12), st.randoms(use_true_random=False))
def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not(secret, holders, random):
    threshold = holders // 2 + 1
    shares = list(enumerate(shamir.split_secret(secret, holders, threshold)))
    assert shamir.recover_secret(dict(random.sample(shares, random.randint(threshold, holders)))) == secret
    assert shamir.recover_secret(dict(random.sample(shares, threshold - 1))) != secret


def at_phase(monkeypatch, act):
    """Silos that are forked afterwards call `act(silo, phase, client, briefing)` before each phase."""

    def hook(phase, original):
        def hooked(self, *arguments):
            act(self._credentials.name, phase, self, arguments)
            return original(self, *arguments)

        monkeypatch.setattr(SecAggClient, phase, hooked)

    for phase in ("advertise", "share", "mask", "reveal"):
        hook(phase, getattr(SecAggClient, phase))


def change_of(site, size=140_000):
    return np.random.default_rng(site).normal(0, 0.5, size).astype(np.float32)


@pytest.mark.slow
def test_twelve_silos_with_a_drop_out_at_each_phase_give_the_survivors_mean_and_uploads_show_nothing(
    federation, monkeypatch
):
    leaving = {"s1": "advertise", "s2": "share", "s3": "mask", "s4": "reveal"}

    def act(silo, phase, *_):
        if phase == "advertise":  # or a busy machine would begin the round without the last to start
            wait_until(lambda: real.log().count("has joined") == 12)
        elif (silo, phase) == ("s5", "reveal"):
            shutil.copy("f/inbox/1/s5.safetensors", "upload.safetensors")
            passing("copied")
        elif phase == "reveal" and silo != "s4":
            wait_until(lambda: passes("copied"))
        if leaving.get(silo) == phase:
            if phase == "mask":
                os.kill(os.getpid(), signal.SIGKILL)
            raise BadInput("gone")

    at_phase(monkeypatch, act)
    real = federation([f"s{site}" for site in range(12)])
    coordinator = real.serve("Drawn", rounds=1, secure_aggregation=True, quorum=3)
    for site in range(12):
        real.join(f"s{site}", "Drawn", set={"site": site, "gain": 100 if site == 0 else 1})
    assert real.exit_code(coordinator) == 0, real.log()
    survivors = {site: 60_000 + site for site in range(4, 12)}
    expected = sum(count * change_of(site).astype(float) for site, count in survivors.items()) / sum(
        survivors.values()
    )
    found = final_weights(real.folder)
    bound = 8 * 16 / 2**31 / (8 / 10)
    assert np.abs(found["w"].numpy() - expected).max() < bound + 2**-24 and found["count"].tolist() == [3]
    assert sorted(real.rounds()[0]["absent"]) == ["s0", "s1", "s2", "s3"]
    assert "s0 for round 1 is refused: w changed by more than --secure-range, 16" in real.log()
    upload = load_file("upload.safetensors")["w"].double().numpy()
    assert abs(np.corrcoef(upload, change_of(5))[0, 1]) < 0.015
    assert upload.std() == pytest.approx(2**32 / 12**0.5, rel=0.01)


@pytest.mark.parametrize("algorithm", ["fedadam", "scaffold", "fednova"])
def test_a_secure_simulation_gives_the_plain_ones_parameters_and_buffers(algorithm):
    def run(**more):
        options = (
            {"algorithm": algorithm, "silos": 3, "rounds": 2, "nproc": 1, "partition": "iid"} | EXACT | more
        )
        return final_weights(fed.simulate(Site(samples=26, noisy=True), **options).output_dir)

    assert difference(run(secure_aggregation=True), run()) < 1e-7


@pytest.mark.slow
def test_killing_the_coordinator_and_a_silo_in_each_phase_loses_nothing(federation, monkeypatch):
    at_phase(monkeypatch, lambda silo, phase, *_: passing(phase) if silo == "c" else None)
    phases, real = ["share", "mask", "reveal"], federation("a,b,c")
    for phase in phases:
        Path(f"{phase}.hold-1").touch()
    # Two of three shares would do, so b is held too.
    at_phase(monkeypatch, lambda silo, phase, *_: passing("b") if (silo, phase) == ("b", "reveal") else None)
    Path("b.hold-1").touch()
    settings = {"rounds": 2, "secure_aggregation": True}
    coordinator = real.serve("Adder", **settings)
    real.join("a", "Adder", set={"step": 1}), real.join("b", "Adder", set={"step": 2})
    own = {"set": {"step": 6, "watched": "trained"}}
    silo = real.join("c", "Adder", **own)
    for phase in phases:
        wait_until(lambda phase=phase: passes(phase))
        real.kill(coordinator), real.kill(silo)
        coordinator, silo = real.serve("Adder", **settings), real.join("c", "Adder", **own)
    wait_until(real.rounds)
    Path("b.hold-1").unlink()
    torch.testing.assert_close(
        real.finish()["w"], torch.full((2, 2), 6.0, dtype=torch.float64), rtol=0, atol=1e-12
    )
    assert passes("trained") == 2 and not real.audit("abandoned")


def test_fewer_than_three_survivors_abandon_the_round_and_no_share_is_revealed(federation, monkeypatch):
    def act(silo, phase, *_):
        passing(phase)
        if (silo, phase) == ("c", "mask") and not passes("left"):
            passing("left")
            raise BadInput("gone")

    at_phase(monkeypatch, act)
    real = federation("a,b,c")
    real.serve("Adder", rounds=1, secure_aggregation=True, quorum=3)
    leaver = [real.join(silo, "Adder") for silo in "abc"][-1]
    real.wait_for("round 1 is abandoned: in its mask phase, 2 of the 3 silos")
    assert real.exit_code(leaver) == 2 and not passes("reveal") and not real.rounds()
    real.join("c", "Adder")
    assert real.finish()["w"].flatten().tolist() == pytest.approx([1] * 4)


def test_a_silo_unmasks_for_one_set_of_survivors_and_only_for_keys_that_their_owners_signed(
    federation, monkeypatch
):
    reveal = SecAggClient.reveal

    def act(silo, phase, client, arguments):
        if silo != "a" or phase not in ("share", "reveal"):
            return
        briefing = arguments[0]
        if phase == "share":
            forged = briefing.model_copy(deep=True)
            forged.cohort[1].claim.mask_key = forged.cohort[2].claim.mask_key
            with pytest.raises(TrainingFailed, match="keys of 'b' are not signed"):
                client._cohort(forged)
            return
        reveal(client, *arguments)
        restarted = SecAggClient(
            client._run_config, client._credentials, client._folder, client._header, client._attempt
        )
        with pytest.raises(Declined, match="other survivors"):
            reveal(restarted, briefing.model_copy(update={"survivors": ["a", "b", "c"]}), arguments[1])
        with pytest.raises(TrainingFailed, match="alone"):
            reveal(restarted, briefing.model_copy(update={"survivors": ["a", "b"]}), arguments[1])
        passing("checked")

    at_phase(monkeypatch, act)
    at_phase(
        monkeypatch,
        lambda silo, phase, *_: silo == "a" or phase != "reveal" or wait_until(lambda: passes("checked")),
    )
    real = federation("a,b,c,d,e")
    real.serve("Adder", rounds=1, secure_aggregation=True)
    for silo in "abcde":
        real.join(silo, "Adder", set={"fault": "nan" if silo == "e" else ""})
    real.finish()
    assert json.loads(next(Path("f-a").glob("run-*/survivors/1.json")).read_text())["silos"] == list("abcd")
    assert "the update of e for round 1 is refused: w holds a NaN" in real.log()

"""Clipping, noise and its accounting, and robust aggregation."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import EXACT, Site, flat_file
from harness import final_weights, lines
from safetensors.torch import load_file

from oarlock import BadInput, cli, fed
from oarlock.federation import flat_files
from oarlock.federation.coordinator.aggregation import (
    MODEL,
    STATE,
    Aggregation,
    ControlShares,
    Guards,
    Update,
)
from oarlock.federation.plan import Clipping
from oarlock.federation.privacy import clipping
from oarlock.federation.protocol import ModelSchema
from oarlock.federation.strategies.fedopt import Averaging


def accounted(noise, rate, steps):
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = [(noise, rate, steps)]
    return accountant.get_epsilon(1e-5)


def aggregated(changes, **guards):
    """From a model of zeros. The parameter spans two blocks."""
    model = flat_file(f"before/{MODEL}", w=torch.zeros_like(changes[0]), mean=torch.zeros(1))
    flat_file(f"before/{STATE}"), Path("after").mkdir(exist_ok=True)
    updates = [
        Update(f"s{n}", 1, 0, flat_file(f"{n}.st", w=each, mean=each[:1].float()))
        for n, each in enumerate(changes)
    ]
    schema = ModelSchema(forms=model.specs, roles={"w": "parameter", "mean": "buffer"})
    Aggregation(Path("before"), Path("after"), updates, schema, Averaging(1.0), Guards(**guards)).run(
        ControlShares(0, {})
    )
    return load_file(f"after/{MODEL}")


@pytest.mark.parametrize("silos", [7, 8])
def test_robust_rules_and_clipping_follow_their_definitions(silos):
    rows = np.random.default_rng(silos).normal(size=(silos, flat_files.BLOCK + 9))
    rows[:2] = 50 - rows[:2]
    changes = list(torch.from_numpy(rows))
    distances = np.sort(((rows[:, None] - rows) ** 2).sum(-1))
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    for guards, expected in [
        ({"robust": "median"}, np.median(rows, 0)),
        ({"robust": "trimmed-mean"}, np.sort(rows, 0)[2:-2].mean(0)),
        ({"robust": "krum"}, rows[distances[:, 1 : silos - 3].sum(1).argmin()]),
        ({"clip": 500}, (rows * np.minimum(1, 500 / norms)).mean(0)),
    ]:
        found = aggregated(changes, faulty=2, **guards)
        np.testing.assert_allclose(found["w"], expected, atol=1e-12)
        of_buffer = np.median(rows[:, 0]) if guards.get("robust") == "krum" else expected[0]
        assert "clip" in guards or found["mean"].item() == pytest.approx(of_buffer)


@pytest.mark.unit
def test_rounding_to_half_precision_does_not_undo_the_clipping():
    model, update = (
        flat_file("m/m", w=torch.ones(10_000).half()),
        flat_file("m/u", w=torch.full([10_000], 2.0).half()),
    )
    schema = ModelSchema(forms=model.specs, roles={"w": "parameter"})
    clipping.clip_in_place(update, model, schema, Clipping(norm=0.16, private=True, noise=None))
    assert 0.09 < (update.read_full("w").double() - 1).norm() <= 0.16


def test_noise_cannot_begin_after_rounds_that_its_account_would_leave_out():
    options = {"silos": 2, "nproc": 1, "output_dir": "run"}
    fed.simulate(Site, rounds=1, compress_updates="topk", topk_share=0.5, **options)
    with pytest.raises(BadInput, match="began without --update-noise"):
        fed.simulate(Site, rounds=2, update_clip=1, update_noise=1, **options)
    assert fed.simulate(Site, rounds=2, compress_updates="int8", **options).steps == 2


@pytest.mark.parametrize(
    ("more", "deviation"),
    [({}, 1 / 4), ({"secure_aggregation": True}, 1 / 4), ({"noise_at": "silos"}, 3**0.5 / 3)],
)
def test_noise_on_clipped_updates_has_its_size_is_accounted_and_ends_the_run_at_the_budget(
    federation, more, deviation
):
    real, budget = federation("a,b,c,d"), accounted(2, 1, 2) + 1e-6
    real.serve("Drawn", rounds=5, update_clip=0.01, update_noise=2, privacy_budget=budget, quorum=3, **more)
    for silo in "abcd":
        real.join(silo, "Drawn", set={"gain": "nan" if silo == "d" else 1}, share_metrics=silo != "b")
    found, (first, second) = real.finish(), real.rounds()
    noise = found["w"].numpy()
    assert (
        noise.std() == pytest.approx(2 * 0.01 * deviation * 2**0.5, rel=0.02) and found["count"].item() == 0
    )
    assert [first["update_epsilon"], second["update_epsilon"]] == pytest.approx(
        [accounted(2, 1, n) for n in (1, 2)]
    )
    assert "Finished after 2 rounds" in real.log() and "loss" not in second["silos"]["b"]
    record = json.loads(Path("f-a" if "noise_at" in more else "f", "privacy.json").read_text())
    assert [2, 1, 2] in record["ledgers"]["update_epsilon" if "noise_at" in more else "a"]


class Flagged(Site):
    def model(self):
        model = super().model()
        model.register_buffer("seen", torch.tensor([False]))
        return model

    def forward(self, model, batch):
        model.seen.fill_(True)
        return model(batch[0])


@pytest.mark.parametrize("place", ["coordinator", "silos"])
def test_under_noise_only_what_is_clipped_changes(place):
    task, options = Flagged(noisy=True), {"silos": 2, "rounds": 1, "nproc": 1, "noise_at": place} | EXACT
    found = final_weights(fed.simulate(task, update_clip=0.1, update_noise=0.01, **options).output_dir)
    torch.manual_seed(0)
    first = task.model().double().state_dict()
    assert {name: each.dtype for name, each in found.items()} == {
        name: each.dtype for name, each in first.items()
    }
    assert not found["seen"] and found["1.norm.num_batches_tracked"] == 0
    assert (found["1.norm.running_mean"] != 0).all()
    assert (
        0.03
        < torch.cat([(found[name].double() - first[name].double()).flatten() for name in first]).norm()
        < 0.11
    )


def test_dp_sgd_in_silos_is_accounted_by_each_at_its_own_rate_up_to_its_own_budget(federation):
    real = federation("a,b")
    real.serve("Site", rounds=9, local_steps=3, sample_noise=2, batch_size=4)
    own = {"least_sample_noise": 2, "own_privacy_budget": accounted(2, 4 / 8, 6) + 1e-6}
    real.join("a", "Site", **own), real.join("b", "Site", set={"samples": 40}, nproc=2)
    real.finish()
    last = real.rounds()[-1]
    assert [last["silos"][silo]["sample_epsilon"] for silo in "ab"] == pytest.approx(
        [accounted(2, 4 / 8, 6), accounted(2, 4 / 40, 6)]
    )
    assert last["round"] == 2 and "at a, another round would take sample_epsilon" in real.log()
    assert len(lines(real.folder, "val")) == 4


def test_with_a_quorum_the_rounds_go_on_without_a_silo_that_has_spent_its_budget(federation):
    real = federation("a,b")
    real.serve(
        "Adder", rounds=4, quorum=1, silos_per_round=1, update_clip=1, update_noise=1, noise_at="silos"
    )
    real.join("a", "Adder", own_privacy_budget=0.1), real.join("b", "Adder")
    real.finish()
    assert [list(line["silos"]) for line in real.rounds()] == [["b"]] * 4


def test_a_silo_sends_nothing_that_its_policy_forbids(federation):
    real = federation("a,b,c,d")
    real.serve("Site", update_clip=1, update_noise=5, sample_noise=1)
    policies = {
        "a": ({"require_secure_aggregation": True}, "does not use --secure-aggregation"),
        "b": ({"least_sample_noise": 1.5}, "has --sample-noise 1, below"),
        "c": ({"least_update_noise": 1}, "has --update-noise 0 with --noise-at silos"),
    }
    for silo, process in [
        (silo, real.join(silo, "Site", **policy)) for silo, (policy, _) in policies.items()
    ]:
        assert real.exit_code(process) == 2 and policies[silo][1] in real.log(silo)
    assert not real.audit("joined")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--secure-aggregation --robust median", "needs each silo's update"),
        ("--secure-aggregation --compress-updates topk", "its own scales or positions"),
        ("--secure-aggregation --quorum 2", "needs 3 updates in each round"),
        ("--robust krum", "needs 5 updates in each round"),
        ("--robust median --update-clip 1 --update-noise 1", "--noise-at silos works"),
        ("--robust median --weighting size", "all silos weigh the same"),
        ("--robust median --compress-updates topk", "most topk updates are 0"),
        ("--secure-aggregation --update-clip 2 --update-noise 2 --noise-at silos", "raise that to 36"),
        ("--update-noise 1", "needs --update-clip"),
        ("--sample-noise 1", "is a BatchNorm"),
        ("--privacy-budget 1", "needs --sample-noise or --update-noise"),
    ],
)
def test_what_cannot_work_together_is_refused_before_the_first_round(words, message, capfd):
    assert cli.run(["fed", "simulate", "--nproc=1", "--output-dir=run", *words.split()]) == 2
    assert message in capfd.readouterr().err and not Path("run/rounds").exists()

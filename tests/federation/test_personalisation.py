"""Local tensors, a user's Strategy and the baselines, each against plain PyTorch."""

import copy
from pathlib import Path

import pytest
import torch
from federations import EXACT, SITES, FedDyn, Named, Site
from harness import difference, final_weights, lines
from safetensors.torch import load_file

import oarlock
from oarlock import cli, fed

OWN_DATA = {"silos": "a,b", "set": {"silo": "{silo}"}, "nproc": 1, **EXACT}


class FedBNByHand(Named):
    """As Flower's examples do it."""

    def model(self):
        class WithoutNorms(torch.nn.Sequential):
            def state_dict(self, **options):
                return {key: each for key, each in super().state_dict(**options).items() if "norm" not in key}

        return WithoutNorms(*super().model())


def first_model(norm=False):
    torch.manual_seed(0)
    return Named(norm=norm).model().double()


def train_an_epoch(model, dataset, optimizer=None, penalty=lambda: 0):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for batch in zip(*(each.split(4) for each in dataset.tensors), strict=True):
        mean = Named().loss(model.train()(batch[0]), batch)
        optimizer.zero_grad()
        (mean.total / mean.count + penalty()).backward()
        optimizer.step()


def loss_on(model, silo):
    batch = Named(silo).dataset("val").tensors
    mean = Named().loss(model.eval()(batch[0]), batch)
    return (mean.total / mean.count).item()


def plain_with_local(is_local, rounds, norm=True):
    models = {silo: first_model(norm) for silo in SITES}
    for _ in range(rounds):
        for silo, model in models.items():
            train_an_epoch(model, Named(silo).dataset("train"))
        a, b = (model.state_dict() for model in models.values())
        shared = {name: 0.4 * a[name] + 0.6 * b[name] for name in a if not is_local(name)}
        for model in models.values():
            model.load_state_dict(shared, strict=False)
    return models


def sent_names(folder):
    return {name for path in Path(folder).glob("rounds/*/model.safetensors") for name in load_file(path)}


@pytest.mark.slow
def test_local_tensors_stay_in_a_sharded_silo_and_are_in_its_final_model(federation, capfd):
    real = federation("a,b")
    real.serve("Named", **EXACT, rounds=3, keep_local="BatchNorm,4.bias", set={"norm": 1})
    real.join("a", "Named", set={"silo": "a", "norm": 1})
    real.join("b", "Named", set={"silo": "b", "norm": 1}, nproc=2, layout="zero=3", micro_batch_size=4)
    real.finish()
    models = plain_with_local(lambda name: "norm" in name or name == "4.bias", 3)
    for silo, model in models.items():
        assert difference(final_weights(f"f-{silo}"), model.state_dict()) < 1e-9
        assert lines("f", "val")[-1]["silos"][silo]["loss"] == pytest.approx(loss_on(model, silo), abs=1e-9)
    assert "4.weight" in sent_names("f") and not [
        name for name in sent_names("f") if "norm" in name or name == "4.bias"
    ]
    assert "differs" not in real.log() and cli.run(["compare", "f", "f"]) == 0
    assert cli.run(["eval", "federations:Named", "f", "--set", "norm=1"]) == 0
    assert "untrained here; use a silo's model" in capfd.readouterr().err


def test_parameters_that_the_state_dict_leaves_out_are_not_sent():
    fed.simulate(
        FedBNByHand, rounds=2, output_dir="s", **OWN_DATA | {"set": {"silo": "{silo}", "norm": True}}
    )
    assert not [name for name in sent_names("s") if "norm" in name]
    model = plain_with_local(lambda name: "norm" in name, 2)["b"]
    plain = {name: each.detach() for name, each in model.named_parameters()}
    assert difference(final_weights("s/silos/b"), plain) < 1e-9


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [("haed", "'haed', which matches no tensor"), ("*", "leaves no parameter to share")],
)
def test_patterns_that_cannot_work_are_refused(patterns, cause):
    with pytest.raises(oarlock.BadInput, match=cause):
        fed.simulate(Named, keep_local=patterns, silos=2, nproc=1, output_dir="s")


def plain_feddyn(rounds):
    model, alpha = first_model(), FedDyn.alpha
    weights = copy.deepcopy(model.state_dict())
    server, *own = (dict.fromkeys(weights, 0) for _ in range(3))
    for _ in range(rounds):
        mean = dict.fromkeys(weights, 0)
        for silo, share, drift in zip(SITES, (0.4, 0.6), own, strict=True):
            model.load_state_dict(weights)

            def penalty(drift=drift):
                named = model.named_parameters()
                return sum(
                    alpha / 2 * (each - weights[name]).square().sum() - (each * drift[name]).sum()
                    for name, each in named
                )

            train_an_epoch(model, Named(silo).dataset("train"), penalty=penalty)
            for name, each in model.state_dict().items():
                drift[name] -= alpha * (each - weights[name])
                mean[name] += share * 0.9 * (each - weights[name])
        for name in weights:
            server[name] -= alpha * mean[name]
            weights[name] += mean[name] - server[name] / alpha
    return weights


@pytest.mark.slow
def test_both_halves_of_a_users_strategy_run_in_a_simulation_that_is_resumed():
    for rounds in (2, 3):
        fed.simulate(Named, algorithm=FedDyn, rounds=rounds, output_dir="s", **OWN_DATA)
    assert difference(final_weights("s"), plain_feddyn(3)) < 1e-9


@pytest.mark.slow
def test_a_silo_needs_its_own_copy_of_a_strategy_and_runs_it_on_shards(federation):
    real, own = federation("a,b"), {"algorithm": "federations:FedDyn"}
    real.serve("Named", **EXACT, **own, rounds=3)
    assert real.exit_code(real.join("a", "Named")) == 2 and "add --algorithm FILE.py:FedDyn" in real.log("a")
    (
        real.join("a", "Named", **own),
        real.join("b", "Named", **own, set={"silo": "b"}, nproc=2, layout="zero=1"),
    )
    assert difference(real.finish(), plain_feddyn(3)) < 1e-9


@pytest.mark.slow
def test_the_baselines_are_plain_training_alone_and_on_all_the_data():
    fed.simulate(Named, rounds=3, baselines=True, optimizer="sgd", momentum=0.9, output_dir="s", **OWN_DATA)
    found, data = fed.status("s")["baselines"], {silo: Named(silo).dataset("train") for silo in SITES}
    together = map(torch.cat, zip(*(each.tensors for each in data.values()), strict=True))
    losses = {}
    for name, dataset in (data | {"pooled": torch.utils.data.TensorDataset(*together)}).items():
        optimizer, losses[name] = torch.optim.SGD((model := first_model()).parameters(), 0.1, 0.9), []
        for _ in range(3):
            train_an_epoch(model, dataset, optimizer)
            losses[name].append({silo: loss_on(model, silo) for silo in SITES})
    for silo in SITES:
        best, alone = min(losses[silo], key=lambda each: each[silo]), found["alone"][silo]
        assert alone["best_round"] == losses[silo].index(best) + 1
        assert (alone["last"]["loss"], alone["best"]["loss"]) == pytest.approx(
            (losses[silo][-1][silo], best[silo])
        )
        assert {other: each["loss"] for other, each in found["cross"][silo].items()} == pytest.approx(best)
        assert found["pooled"]["last"][silo]["loss"] == pytest.approx(losses["pooled"][-1][silo])


@pytest.mark.slow
def test_a_round_touches_only_the_partitions_that_it_samples_and_still_scores_all_the_data():
    class Many(Site):
        def dataset(self, split):
            return Site(samples=600 if split == "train" else 400).dataset("train")

    result = fed.simulate(Many, silos=2, partitions=300, rounds=3, nproc=1, output_dir="s", **EXACT)
    touched = {path.name for path in Path("s/silos").iterdir()} - {"other partitions"}
    assert 6 <= len(touched) <= 8
    (model := first_model()).load_state_dict(final_weights("s"))
    mean = Site().loss(model((batch := Many().dataset("val").tensors)[0]), batch)
    assert (result.validation.samples, result.validation.loss) == (
        400,
        pytest.approx((mean.total / mean.count).item()),
    )

"""Federations of silos of any shape, against each algorithm's formula in plain PyTorch."""

import sys
from pathlib import Path

import federations
import pytest
import torch
from federations import EXACT, Site, plain_federation
from harness import difference, final_weights, lines
from language_models import Language
from torch import nn
from torch.utils.data import TensorDataset
from toys import Regression, TwoOptimizers, tensors

from oarlock import fed
from oarlock.federation.partitions import Partition

SIZES = (6, 13, 2)
SITES = [Site(place, samples) for place, samples in enumerate(SIZES)]
MOMENTUM = {"momentum": 0.5}
CASES = {
    "fedavg": (MOMENTUM | {"weighting": "counted"}, {"weighting": "counted"}),
    "fedprox": ({"prox_mu": 0.5}, {}),
    "fedavgm": ({"local_steps": 3}, {"steps": 3}),
    "fedadam": ({"weighting": "uniform"}, {"weighting": "uniform"}),
    "fedyogi": ({}, {}),
    "scaffold": (MOMENTUM, {}),
    "fednova": (MOMENTUM, {}),
    "diloco": ({"local_steps": 3, "optimizer": "adamw", "lr": 0.01}, {"steps": 3}),
}


def expected(algorithm):
    flags, options = CASES[algorithm]

    def optimizer(model):
        if algorithm == "diloco":
            return torch.optim.AdamW(model.parameters(), 0.01)
        return torch.optim.SGD(model.parameters(), 0.1, flags.get("momentum", 0))

    return plain_federation(SITES, 3, algorithm, make_optimizer=optimizer, **options)


def deployed(federation, layouts, **flags):
    made = federation("a,b,c")
    made.serve("Site", rounds=3, **EXACT | flags)
    for place, (silo, layout) in enumerate(zip("abc", layouts, strict=True)):
        made.join(silo, "Site", set={"site": place, "samples": SIZES[place]}, **layout)
    return made, made.finish()


def test_sharded_pipelined_and_plain_silos_give_plain_fedavg(federation):
    made, weights = deployed(federation, [{"nproc": 2, "layout": "zero=3"}, {"layout": "pp=2"}, {}])
    assert difference(weights, plain_federation(SITES, 3)) < 1e-9
    assert all(difference(weights, final_weights(f"f-{silo}")) == 0 for silo in "abc")
    assert [
        {silo: each["weight"] for silo, each in line["silos"].items()} for line in made.audit("round")
    ] == [{"a": 6, "b": 13, "c": 2}] * 3

    (model := Site().model().double()).load_state_dict(weights)
    scores = {line["on"]: line for line in lines("f", "val") if line["round"] == 3}
    for on, sites in [("silos", SITES), ("coordinator", SITES[:1])]:
        batch = [
            torch.cat(column) for column in zip(*(site.dataset("val").tensors for site in sites), strict=True)
        ]
        mean = sites[0].loss(model(batch[0]), batch)
        assert (scores[on]["loss"], scores[on]["samples"]) == pytest.approx(
            (mean.total.item() / int(mean.count), len(batch[0]))
        )
    assert list(scores["silos"]["silos"]) == ["a", "b", "c"]
    assert any(Path("f/logs").iterdir())


SHARDED = [
    {"nproc": 2, "layout": "zero=3"},
    {"nproc": 2, "layout": "zero=1", "offload": "optimizer"},
    {"layout": "tp=2"},
]
MIXED = [{"nproc": 4, "layout": "pp=2,zero=2"}, {"nproc": 4, "layout": "tp=2,zero=1"}, {"nproc": 2}]


@pytest.mark.parametrize(
    ("algorithm", "layouts"),
    [
        pytest.param(
            name,
            layouts,
            marks=pytest.mark.slow
            if (name, layouts) in (("scaffold", SHARDED), ("diloco", MIXED))
            else pytest.mark.long,
        )
        for name in CASES
        for layouts in (SHARDED, MIXED)
    ],
)
def test_each_algorithm_follows_its_formula_in_every_layout(federation, algorithm, layouts):
    _, weights = deployed(federation, layouts, algorithm=algorithm, **CASES[algorithm][0])
    assert difference(weights, expected(algorithm)) < 1e-9


@pytest.mark.parametrize("algorithm", CASES)
def test_each_algorithm_follows_its_formula_in_simulation(algorithm, monkeypatch):
    monkeypatch.setattr(Partition, "part", lambda self, place, split, dataset: SITES[place].dataset(split))
    fed.simulate(
        Site, silos=3, nproc=1, rounds=3, algorithm=algorithm, output_dir="run", **EXACT | CASES[algorithm][0]
    )
    assert difference(final_weights("run"), expected(algorithm)) < 1e-9


class TwoOptimizerSite(TwoOptimizers, Site):
    pass


class Both:
    """Steps several optimizers as one."""

    def __init__(self, optimizers):
        self.optimizers, self.defaults = optimizers, {}

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


@pytest.mark.slow
def test_a_silo_keeps_both_its_optimizers_states_between_rounds_and_across_a_restart(federation, monkeypatch):
    monkeypatch.setattr(federations, "TwoOptimizerSite", TwoOptimizerSite, raising=False)
    flags = {"precision": "fp64", "batch_size": 4, "shuffle": False, "algorithm": "diloco", "local_steps": 3}
    made = federation("a,b")
    for rounds in (2, 4):
        made.serve("TwoOptimizerSite", rounds=rounds, **flags)
        for place, silo in enumerate("ab"):
            made.join(silo, "TwoOptimizerSite", set={"site": place, "samples": SIZES[place]})
        plain = plain_federation(
            SITES[:2],
            rounds,
            "diloco",
            3,
            make_optimizer=lambda model: Both(TwoOptimizers().optimizer(model)),
        )
        assert difference(made.finish(), plain) < 1e-9


class Share(Site):
    """What a simulation gives one of its silos."""

    def __init__(self, place: int = -1):
        super().__init__(samples=30, noisy=True)
        self.place = place

    def dataset(self, split):
        whole = super().dataset(split)
        return whole if self.place < 0 else Partition("iid", 3, 5).part(self.place, split, whole)


@pytest.mark.slow
def test_simulation_equals_deployment_with_sampling_dropout_and_a_schedule(federation, monkeypatch):
    monkeypatch.setattr(federations, "Share", Share, raising=False)
    flags = {
        "precision": "fp64",
        "batch_size": 6,
        "micro_batch_size": 3,
        "seed": 5,
        "schedule": "cosine",
        "momentum": 0.9,
    }
    flags |= {"rounds": 4, "local_steps": 3, "algorithm": "fedadam", "keep_optimizer": True}
    fed.simulate(Share, silos=2, partitions=3, output_dir="run", **flags)
    fed.simulate(Share, silos=2, partitions=3, nproc=1, output_dir="one", **flags)
    made = federation("silo-1,silo-2,silo-3")
    made.serve("Share", silos_per_round=2, **flags)
    for place in range(3):
        made.join(f"silo-{place + 1}", "Share", set={"place": place}, nproc=1 + place % 2)
    assert difference(made.finish(), final_weights("run")) < 1e-9
    assert difference(final_weights("one"), final_weights("run")) < 1e-12
    chosen = [tuple(line["silos"]) for line in made.rounds()]
    assert {len(each) for each in chosen} == {2} and len(set(chosen)) > 1


def test_the_schedule_and_the_data_go_on_and_seeds_differ_by_silo_and_round():
    class Watched(Regression):
        def optimizer(self, model):
            self.made = torch.optim.SGD(model.parameters(), 1.0)
            return self.made

        def loss(self, output, batch):
            with Path("seen").open("a") as file:
                print(self.made.param_groups[0]["lr"], batch[0].item(), torch.rand(()).item(), file=file)
            return 0 * output.sum()

    fed.simulate(
        Watched(12),
        silos=2,
        nproc=1,
        rounds=3,
        local_steps=2,
        batch_size=1,
        schedule="linear",
        output_dir="run",
    )
    rates, samples, draws = zip(
        *(map(float, line.split()) for line in Path("seen").read_text().splitlines()), strict=True
    )
    assert sorted(rates) == pytest.approx(sorted([1 - step / 6 for step in range(6)] * 2))
    assert sorted(samples) == list(range(12))
    assert len(set(draws)) == 12


class Kinds(Site):
    def model(self):
        model = nn.Sequential(nn.Linear(6, 12).bfloat16(), nn.BatchNorm1d(12))
        model.register_buffer("flags", torch.tensor([True, False]))
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        return model

    def dataset(self, split):
        return TensorDataset(*tensors(16, 0)) if split == "train" else None


def test_dtypes_are_kept_and_bf16_bits_survive(capfd):
    torch.manual_seed(0)
    first = Kinds().model().state_dict()
    for lr in (0, 0.1):
        weights = final_weights(fed.simulate(Kinds, silos=2, rounds=2, batch_size=4, lr=lr).output_dir)
        assert {key: each.dtype for key, each in weights.items()} == {
            key: each.dtype for key, each in first.items()
        }
        assert torch.equal(weights["0.weight"], first["0.weight"]) == (lr == 0)
        assert weights["1.num_batches_tracked"] == 4 and weights["1.running_mean"].any()
        assert torch.equal(weights["flags"], first["flags"]) and torch.equal(weights["mask"], first["mask"])
    assert "half precision, so each round is rounded" in capfd.readouterr().err


@pytest.mark.slow
def test_a_lora_round_is_small_and_the_result_loads_in_peft(federation, monkeypatch):
    import peft

    class Adapted(Language):
        def __init__(self, alpha: int = 8):
            super().__init__("gpt2", lora=True, samples=6, hidden_size=128)
            self.alpha = alpha

        def model(self):
            (model := super().model()).peft_config["default"].lora_alpha = self.alpha
            return model

    monkeypatch.setattr(federations, "Adapted", Adapted, raising=False)
    made = federation("a,b")
    made.serve("Adapted", rounds=2, lr=0.1)
    assert made.exit_code(made.join("a", "Adapted", set={"alpha": 64})) == 2
    assert "its lora_alpha is 64 where 8 is expected" in made.log("a")
    made.join("a", "Adapted", layout="pp=2")
    made.join("b", "Adapted")
    weights, (first, second) = made.finish(), made.rounds()
    whole = 2 * sum(tensor.nbytes for tensor in weights.values())
    # The silos build the same base, so not even the first round sends it.
    assert all(done["bytes_down"] + done["bytes_up"] < whole / 15 for done in (first, second))
    torch.manual_seed(0)
    before = (model := Adapted().model()).state_dict()
    assert all(torch.equal(weights[key], before[key]) == (".lora_" not in key) for key in before)
    loaded = peft.PeftModel.from_pretrained(model.unload(), "f/model").state_dict()
    assert difference(loaded, weights) == 0


@pytest.mark.slow
def test_an_aggregator_of_ones_own_keeps_its_state_across_a_restart(monkeypatch):
    monkeypatch.setattr("sys.path", sys.path[:])
    Path("outer.py").write_text(
        "import oarlock\n"
        "class Heavy(oarlock.fed.Aggregator):\n"
        "    state_names = ('velocity',)\n"
        "    def combine(self, name, changes):\n"
        "        return sum(change.share * change.tensor for change in changes)\n"
        "    def step(self, name, change, state):\n"
        "        assert change.ndim == 2 or 'up.weight' not in name\n"
        "        state['velocity'] = 0.9 * state['velocity'] + change\n"
        "        return state['velocity']\n"
    )
    for rounds in (1, 3):
        fed.simulate(Site, silos=2, rounds=rounds, algorithm="outer.py:Heavy", output_dir="own", **EXACT)
    fed.simulate(Site, silos=2, rounds=3, algorithm="fedavgm", output_dir="built-in", **EXACT)
    assert difference(final_weights("own"), final_weights("built-in")) < 1e-12
    with pytest.raises(ValueError, match="uses your Heavy; name it again"):
        fed.simulate(Site, rounds=4, output_dir="own")

"""Silos whose optimizers need whole tensors, in layouts that cut those up."""

import federations
import pytest
import torch
from federations import Site, plain_federation
from harness import difference
from whole_optimizers import Shampoo

from oarlock import fed

pytestmark = pytest.mark.long
RECIPE = {"precision": "fp64", "batch_size": 4, "shuffle": False, "rounds": 3, "local_steps": 3}
SIZES = (6, 13)
LAYOUTS = ({"nproc": 2, "layout": "zero=3"}, {"layout": "tp=2", "offload": "optimizer"})


class ShampooSite(Site):
    def optimizer(self, model):
        return Shampoo(model.parameters())


class Passing(fed.Strategy):
    """FedAvg, by way of a local half."""

    def combine(self, name, changes):
        return sum(change.share * change.tensor for change in changes)

    def local_update(self, name, change, state):
        return change.clone()


def deployed(federation, task, silos=({}, {}), **flags):
    made = federation("a,b")
    made.serve(task, **RECIPE | flags)
    for place, silo in enumerate("ab"):
        made.join(silo, task, set={"site": place, "samples": SIZES[place]}, **LAYOUTS[place], **silos[place])
    return made.finish()


def expected(algorithm, make_optimizer):
    sites = [Site(place, samples) for place, samples in enumerate(SIZES)]
    return plain_federation(sites, 3, algorithm, 3, make_optimizer=make_optimizer)


@pytest.mark.parametrize(("algorithm", "flags"), [("fedprox", {"prox_mu": 0.5}), ("diloco", {})])
def test_the_owners_gradients_are_corrected_and_their_state_is_kept(
    federation, algorithm, flags, monkeypatch
):
    monkeypatch.setattr(federations, "ShampooSite", ShampooSite, raising=False)
    found = deployed(federation, "ShampooSite", algorithm=algorithm, **flags)
    assert difference(found, expected(algorithm, ShampooSite().optimizer)) < 1e-9


def test_a_strategys_own_update_gets_the_trained_weights(federation, monkeypatch):
    for kind in (ShampooSite, Passing):
        monkeypatch.setattr(federations, kind.__name__, kind, raising=False)
    own = {"algorithm": "federations:Passing"}
    found = deployed(federation, "ShampooSite", (own, own), **own)
    assert difference(found, expected("fedavg", ShampooSite().optimizer)) < 1e-9


class MuonAndAdamW:
    def __init__(self, model):
        self.model, self.defaults, named = model, {}, dict(model.named_parameters())
        matrices = [named.pop(name) for name in list(named) if name.endswith(("up.weight", "down.weight"))]
        muon = torch.optim.Muon(matrices, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
        self.optimizers = [muon, torch.optim.AdamW(named.values())]

    def zero_grad(self):
        self.model.zero_grad()

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


def test_the_coordinator_can_ask_for_muon(federation):
    found = deployed(federation, "Site", algorithm="diloco", optimizer="muon")
    assert difference(found, expected("diloco", MuonAndAdamW)) < 1e-9

"""Silos that split their sequences or their experts."""

import federations
import pytest
from federations import EXACT
from harness import difference
from language_models import Language


class MixtureSite(Language):
    def __init__(self, samples: int = 8):
        super().__init__("mixtral", samples=samples, num_hidden_layers=2, num_local_experts=3)

    def metrics(self, output, batch):
        return {}


@pytest.mark.long
def test_silos_under_cp_and_ep_give_the_model_of_plain_silos(federation, monkeypatch):
    monkeypatch.setattr(federations, "MixtureSite", MixtureSite, raising=False)
    models = []
    for folder, layouts in (
        ("plain", [{}, {}]),
        ("split", [{"layout": "cp=2,zero=3"}, {"layout": "ep=2,zero=1"}]),
    ):
        made = federation("a,b", folder=folder)
        made.serve("MixtureSite", rounds=2, algorithm="scaffold", **EXACT)
        for silo, samples, layout in zip("ab", (6, 9), layouts, strict=True):
            made.join(silo, "MixtureSite", set={"samples": samples}, **layout)
        models.append(made.finish())
    assert difference(*models) < 1e-7

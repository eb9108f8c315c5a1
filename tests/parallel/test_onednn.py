import pytest
import torch
from harness import difference, on_ranks, run_engine
from torch import nn
from toys import Block, Masked, plain_loop, sgd

from oarlock import torch_private
from oarlock.parallel import onednn


class AroundFrozen(Masked):
    def model(self):
        return nn.Sequential(nn.Linear(6, 8), Block(8).requires_grad_(False), Block(8), nn.Linear(8, 12))


@pytest.mark.oldest
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_frozen_layers_give_a_plain_loops_result_with_onednn(monkeypatch):
    calls, product = [], torch_private.onednn_linear
    monkeypatch.setattr(torch_private, "onednn_linear", lambda *given: calls.append(1) or product(*given))
    for name, value in {"pays": lambda: True, "_LEAST_WEIGHTS": 0, "_LEAST_ROWS": 0}.items():
        monkeypatch.setattr(onednn, name, value)
    recipe = {"batch_size": 12, "lr": 0.1, "shuffle": False, "epochs": 1}
    results = [run_engine(AroundFrozen(), **recipe)[0]]
    assert len(calls) == 2 * 2 * 2
    layouts = [{"layout": "zero=3", "recompute": "full"}, {"layout": "pp=2"}]
    results += on_ranks(2, lambda: [run_engine(AroundFrozen(), **recipe, **each)[0] for each in layouts])[0]
    expected = plain_loop(AroundFrozen(), 12, 1, sgd(), dtype=torch.float32)[0]
    assert max(difference(each, expected) for each in results) < 1e-6

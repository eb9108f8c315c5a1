"""One run that is saved and resumed in another layout after every step, with a mixture of experts."""

import pytest
import torch
from harness import difference, final_weights, on_ranks
from language_models import Language
from toys import plain_loop

import oarlock

RECIPE = {"batch_size": 4, "micro_batch_size": 1, "shuffle": False, "precision": "fp64", "lr": 0.01}
LAYOUTS = [
    {"layout": "ep=2,cp=2,zero=3"},
    {"layout": "zero=1", "rank_shares": "3,1,0,1"},
    {"layout": "ep=2,pp=2,zero=1"},
    {"layout": "cp=2,tp=2,zero=2", "sequence_parallel": True},
    {"layout": "ep=4"},
]


def _in_turn(task, **settings):
    def work():
        for step, layout in enumerate(LAYOUTS, 1):
            oarlock.train(task, steps=step, resume=step > 1, output_dir="moved", **RECIPE | settings | layout)

    on_ranks(4, work)
    return final_weights("moved")


def _mixture():
    return Language("mixtral", samples=20, num_hidden_layers=2, num_local_experts=5)


@pytest.mark.slow
def test_a_run_that_moves_through_all_axes_ends_as_a_plain_loop():
    expected = plain_loop(_mixture(), 4, 1, lambda model: torch.optim.SGD(model.parameters(), 0.01, 0.9))[0]
    oarlock.train(_mixture(), steps=5, output_dir="unbroken", momentum=0.9, **RECIPE)
    # Exports have the keys of save_pretrained, which a plain loop's state dict has only outside the experts.
    moved, unbroken = _in_turn(_mixture(), momentum=0.9), final_weights("unbroken")
    assert difference(moved, unbroken) < 1e-8
    assert (
        difference(
            *({key: each[key] for key in moved.keys() & expected.keys()} for each in (moved, expected))
        )
        < 1e-8
    )


@pytest.mark.long
@pytest.mark.parametrize(("optimizer", "bound"), [("adamw", 1e-5), ("muon", 1e-4)])
def test_an_optimizers_state_moves_with_it(optimizer, bound):
    oarlock.train(_mixture(), steps=5, output_dir="unbroken", optimizer=optimizer, **RECIPE)
    assert difference(_in_turn(_mixture(), optimizer=optimizer), final_weights("unbroken")) < bound

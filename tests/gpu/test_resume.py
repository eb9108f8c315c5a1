"""A run with dropout that stops and goes on is the unbroken run, and a plain loop's with the same masks."""

import pytest
import torch
from gpu.reference import TOLERANCES, assert_weights_agree, first_model, plain_loop, settings_for, train
from gpu.tasks import DROPOUT, TracedDropout
from harness import difference, final_weights
from toys import Noisy

ADAMW = {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.01}
COMPILED = {"compile": True, "precision": "fp32"}


def masks_in(weights):
    return torch.stack([weights[f"blocks.{place}.trace.weight"] != 0 for place in range(2)])


def unbroken_and_resumed(task, settings, **on_resume):
    unbroken = train(task, settings | {"steps": 5, "save_steps": 2, "keep_checkpoints": 0})
    resume = {"resume": unbroken / "checkpoints/step-2", "output_dir": "resumed"}
    return final_weights(unbroken), final_weights(train(task, settings | resume | on_resume))


def check(device, changes, **on_resume):
    task, settings = TracedDropout(), settings_for(device, **changes)
    unbroken, resumed = unbroken_and_resumed(task, settings, **on_resume)
    masks = masks_in(resumed)
    assert torch.equal(masks, masks_in(unbroken))
    assert masks.double().mean() == pytest.approx(1 - DROPOUT, abs=0.05)
    # No two blocks, steps or micro-batches have drawn alike.
    by_micro_batch = masks.view(-1, settings["micro_batch_size"] * masks.shape[-1])
    assert len(by_micro_batch.unique(dim=0)) == len(by_micro_batch)
    model = first_model(task)
    for block, drawn in zip(model.blocks, masks, strict=True):
        block.masks = drawn
    expected = plain_loop(task, settings, model)
    for weights in (unbroken, resumed):
        assert_weights_agree(weights, expected, TOLERANCES[settings["precision"]])


@pytest.mark.parametrize(
    "changes",
    [
        ADAMW,
        ADAMW | {"save_in_background": True},
        ADAMW | {"offload": "optimizer"},
        {"activation_checkpointing": True},
        {"precision": "fp16", "loss_scale": 1024},
        pytest.param(ADAMW | {"layout": "dp=2,zero=3"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_resume_draws_the_unbroken_runs_masks_and_ends_at_a_plain_loops_weights(device, changes):
    check(device, changes)


@pytest.mark.parametrize("changes", [{}, {"layout": "dp=2,zero=3", "precision": "bf16"}], ids=str)
def test_compiled_dropout_is_resumed_too(device, changes):
    check(device, COMPILED | changes)


def test_a_run_on_two_ranks_resumes_on_one(device):
    check(device, {"nproc": 2}, nproc=1)


@pytest.mark.parametrize(("changes", "on_resume"), [(ADAMW, {}), ({"nproc": 2}, {"nproc": 1})], ids=str)
def test_batch_norm_and_augmentation_are_resumed_too(device, changes, on_resume):
    settings = settings_for(device, shuffle=True, **changes)
    assert difference(*unbroken_and_resumed(Noisy(), settings, **on_resume)) < 1e-9

"""One process: its result, where its data and weights lie, and how often the host waits for the GPU."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from gpu.reference import assert_weights_agree, check, plain_loop, settings_for
from gpu.tasks import OnDemand
from harness import difference, run_engine, weights_of
from language_models import Language
from torch.utils.data import TensorDataset
from toys import Masked, Noisy, Recurrent, Regression

import oarlock


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"precision": "fp32"},
        {"offload": "optimizer"},
        {"workers": 2},
        {"activation_checkpointing": True, "clip_norm": 1.0, "epochs": 2},
    ],
    ids=str,
)
def test_one_process_gives_a_plain_loops_result(device, changes):
    check(Language(), device, **changes)


@contextmanager
def waits_for_the_device():
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [
        f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [{"momentum": 0.9}, {"optimizer": "adamw", "clip_norm": 1.0, "amp": True}, {"precision": "fp16"}],
    ids=str,
)
def test_a_step_never_waits_for_its_stream(changes):
    """It waits for one event, which torch does not count."""
    for task in (Noisy(), OnDemand()):
        with oarlock.Engine(
            task, device="cuda", batch_size=4, micro_batch_size=2, loss_scale=8, **changes
        ) as engine:
            batches = engine.batches()
            engine.step(next(batches))
            with waits_for_the_device() as waits:
                engine.step(next(batches))
        assert waits == []


@pytest.mark.filterwarnings("error:RNN module weights are not part of")
def test_an_lstm_gives_a_plain_loops_result_with_its_weights_in_one_block_for_cudnn(device):
    check(Recurrent(), device)
    if device == "cuda":
        with oarlock.Engine(Recurrent(), **settings_for(device, precision="fp32")) as engine:
            engine.step(next(engine.batches()))
            assert len({each.untyped_storage().data_ptr() for each in engine.model.parameters()}) == 1


def test_a_data_set_drawn_on_the_device_follows_the_seed_and_loads_by_default(device):
    drawn = {}

    class Drawn(Regression):
        def dataset(self, split):
            x = drawn[split] = torch.randn(20, 1, device=device)
            return TensorDataset(x, 2 * x)

    class Copied(Regression):
        def dataset(self, split):
            return TensorDataset(drawn[split].cpu(), 2 * drawn[split].cpu())

    first, second = (run_engine(Drawn(), **settings_for(device))[0] for _ in range(2))
    assert difference(first, second) == 0
    assert_weights_agree(first, plain_loop(Copied(), settings_for(device)), 1e-9)


def test_engines_on_two_devices_take_turns_in_one_process(device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    one, other = ("cuda:1", "cuda:0") if device == "cuda" else ("cpu", "cpu")
    with (
        oarlock.Engine(Masked(), **settings_for(one)) as first,
        oarlock.Engine(Masked(), **settings_for(other)) as second,
    ):
        for batches in zip(first.batches(), second.batches(), strict=True):
            first.step(batches[0])
            second.step(batches[1])
        for engine in (first, second):
            assert_weights_agree(weights_of(engine), plain_loop(Masked(), settings_for(device)), 1e-9)

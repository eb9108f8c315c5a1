from functools import partial

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from harness import difference, on_ranks, run_engine, weights_of
from hf_datasets import HuggingFaceDigits, load_digits
from torch.nn import functional as F

import oarlock

pytestmark = pytest.mark.tools

RECIPE = {"batch_size": 8, "epochs": 2, "optimizer": "sgd", "lr": 0.1, "precision": "fp64"}
ROWS = load_digits()["train"].select(range(21))


class Given(HuggingFaceDigits):
    def __init__(self, make):
        self.make = make

    def dataset(self, split):
        return self.make()


class GivenAsLists(Given):
    def collate(self, samples):
        return {key: torch.tensor([sample[key] for sample in samples]) for key in samples[0]}


def shuffled_stream(seed=0):
    return ROWS.to_iterable_dataset(num_shards=3).shuffle(seed=seed, buffer_size=5).with_format("torch")


def plain_loop():
    torch.manual_seed(0)
    model, rows = HuggingFaceDigits().model().double(), ROWS.to_dict()
    pixels, labels = torch.tensor(rows["pixels"]).double(), torch.tensor(rows["label"])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in 2 * torch.arange(len(ROWS)).split(8):
        optimizer.zero_grad()
        F.cross_entropy(model(pixels[batch]), labels[batch]).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 1)])
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("format", ["torch", "numpy", None])
def test_every_format_trains_as_a_plain_loop_does(format, streaming, ranks, workers):
    def make():
        return (ROWS.to_iterable_dataset() if streaming else ROWS).with_format(format)

    task = Given(make) if format else GivenAsLists(make)
    weights, _ = on_ranks(ranks, partial(run_engine, task, shuffle=False, workers=workers, **RECIPE))[0]
    assert difference(weights, plain_loop()) < 1e-12


@pytest.mark.parametrize("make", [lambda: ROWS.with_format("torch"), shuffled_stream], ids=["rows", "stream"])
def test_a_shuffle_does_not_depend_on_ranks_or_workers(make):
    alone, _ = run_engine(Given(make), **RECIPE)
    weights, _ = on_ranks(2, partial(run_engine, Given(make), workers=2, **RECIPE))[0]
    assert difference(weights, alone) < 1e-12 < difference(alone, plain_loop())


def test_a_stream_made_before_the_ranks_start_does_not_share_its_epoch_with_them():
    stream = shuffled_stream()
    weights, _ = on_ranks(2, partial(run_engine, Given(lambda: stream), **RECIPE))[0]
    assert stream.epoch == 0
    assert difference(weights, run_engine(Given(shuffled_stream), **RECIPE)[0]) < 1e-12


def test_a_shuffled_stream_resumes_in_mid_epoch():
    with oarlock.Engine(Given(shuffled_stream), **RECIPE) as engine:
        for batch in engine.batches():
            if engine.step(batch).step == 4:
                checkpoint = engine.save("saved")
        unbroken = weights_of(engine)
    resumed, reports = run_engine(Given(shuffled_stream), resume=checkpoint, workers=1, **RECIPE)
    assert len(reports) == 2 and difference(resumed, unbroken) == 0


def test_a_stream_in_order_resumes_from_its_state_and_its_next_epoch_is_whole():
    read = []

    def stream():
        return (
            ROWS.to_iterable_dataset(num_shards=3).map(lambda row: read.append(1) or row).with_format("torch")
        )

    with oarlock.Engine(Given(stream), **RECIPE) as engine:
        for batch in engine.batches():
            if engine.step(batch).step == 2:
                checkpoint = engine.save("saved")
        unbroken = weights_of(engine)
    read.clear()
    assert difference(run_engine(Given(stream), resume=checkpoint, **RECIPE)[0], unbroken) == 0
    assert len(read) < 2 * len(ROWS) - 8


def test_a_stream_shuffled_without_a_seed_is_refused_and_not_read_once_by_each_rank():
    with pytest.raises(oarlock.BadInput, match=r"give its shuffle\(\) a seed"):
        on_ranks(2, partial(run_engine, Given(partial(shuffled_stream, seed=None)), **RECIPE))


def test_a_stream_split_by_node_gives_each_sample_once():
    def make():
        return split_dataset_by_node(shuffled_stream(), oarlock.comm.rank(), 2)

    _, reports = on_ranks(2, partial(run_engine, Given(make), **RECIPE))[0]
    assert sum(report["samples"] for report in reports) == 2 * len(ROWS)


@pytest.mark.parametrize("streaming", [False, True])
def test_all_splits_at_once_are_refused_with_the_fix(streaming):
    splits = (
        datasets.IterableDatasetDict(train=shuffled_stream())
        if streaming
        else datasets.DatasetDict(train=ROWS)
    )
    with pytest.raises(oarlock.BadInput, match=r'DatasetDict.*\["train"\]'):
        run_engine(Given(lambda: splits), **RECIPE)


@pytest.mark.parametrize("streaming", [False, True])
def test_the_example_learns(streaming):
    with oarlock.Engine(HuggingFaceDigits(streaming), epochs=2) as engine:
        for batch in engine.batches():
            engine.step(batch)
        assert engine.evaluate().metrics["accuracy"] > 0.85

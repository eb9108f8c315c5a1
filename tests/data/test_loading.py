"""Streams, workers and unreadable samples."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
from harness import difference, final_weights, lines, on_ranks, run_engine
from PIL import Image
from torch.utils.data import Subset
from toys import Masked, Noisy, Regression, Stream, Uneven

import oarlock
from oarlock.data.batch import to_device


def check_uneven_streams(**settings):
    for lengths in [(6, 10), (0, 10), (9, 0)]:
        for extra, gather in [({}, False), ({"workers": 1}, True)]:
            with oarlock.Engine(
                Uneven(lengths, gather), batch_size=4, epochs=2, **settings | extra
            ) as engine:
                reports = [engine.step(batch) for batch in engine.batches()]
                scored, total = engine.evaluate(), sum(lengths)
            assert len(reports) == 10
            assert sum(report.samples for report in reports) == 2 * total
            assert sum(report.samples * report.metrics["x"] for report in reports) == pytest.approx(
                total * (total - 1)
            )
            assert (scored.samples, scored.metrics["x"]) == (total, pytest.approx((total - 1) / 2))


@pytest.mark.parametrize("shared_memory", [True, pytest.param(False, marks=pytest.mark.long)])
def test_streams_of_unequal_length_finish_and_count_each_sample_once(shared_memory):
    on_ranks(2, lambda: check_uneven_streams(shared_memory=shared_memory))


class Shared(Noisy):
    def dataset(self, split):
        data = super().dataset(split)
        return Stream(lambda: (data[index] for index in range(len(data))))


def test_a_stream_that_ignores_the_rank_is_dealt_and_resumes_on_other_ranks():
    settings = {"batch_size": 10, "micro_batch_size": 3, "precision": "fp64", "lr": 0.1}
    expected, reports = run_engine(Shared(21), steps=5, **settings)
    assert [report["samples"] for report in reports] == [10, 11, 10, 11, 10]
    oarlock.train(Shared(21), nproc=2, workers=2, steps=3, output_dir="run", **settings)
    result = oarlock.train(Shared(21), nproc=3, steps=5, output_dir="run", resume=True)
    assert difference(final_weights("run"), expected) < 1e-9
    assert result.validation.samples == 7


def test_streams_of_their_own_resume_only_on_as_many_ranks():
    settings = {"batch_size": 4, "precision": "fp64"}
    expected = oarlock.train(Uneven(), nproc=2, steps=7, **settings).output_dir
    oarlock.train(Uneven(), nproc=2, steps=2, output_dir="run", **settings)
    with pytest.raises(oarlock.BadInput, match="resume on 2 ranks"):
        oarlock.train(Uneven(), steps=7, output_dir="run", resume=True)
    oarlock.train(Uneven(), nproc=2, steps=7, output_dir="run", resume=True)
    assert difference(final_weights("run"), final_weights(expected)) == 0


@pytest.mark.unit
def test_an_empty_stream_and_a_schedule_without_a_length_are_refused():
    with pytest.raises(oarlock.BadInput, match="gave no batch"):
        oarlock.train(Uneven((0,)), steps=3)
    with pytest.raises(oarlock.BadInput, match="add --steps"):
        oarlock.train(Uneven(), schedule="cosine")


def test_workers_persist_across_epochs_and_end_with_the_engine():
    class Task(Regression):
        class Data:
            def __len__(self):
                return 8

            def __getitem__(self, index):
                return torch.ones(1), torch.ones(1), os.getpid()

        def dataset(self, split):
            return self.Data()

    with oarlock.Engine(Task(), batch_size=2, epochs=3, workers=2) as engine:
        workers = {int(batch[2][0]) for batch in engine.batches()}
    assert len(workers) == 2 and os.getpid() not in workers
    assert not any(map(psutil.pid_exists, workers))


@pytest.fixture
def damaged_images():
    for number in range(8):
        path = Path(f"data/train/{'ab'[number % 2]}/{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((16, 16), 50).save(path)
    Path("data/train/a/0.png").write_bytes(b"")
    Path("data/train/a/2.png").write_bytes(Path("data/train/a/2.png").read_bytes()[:99])
    return {"data_dir": "data", "set": {"size": 8, "model": "logistic"}, "batch_size": 4, "shuffle": False}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrupt_image_is_named(damaged_images, workers):
    with pytest.raises(oarlock.BadInput, match=r"\A[^\n]*a/0\.png[^\n]*--skip-bad-samples[^\n]*\Z"):
        oarlock.train("images", nproc=2, workers=workers, **damaged_images)


def test_skipped_images_are_named_and_counted_and_ranks_stay_in_step(damaged_images, capfd):
    settings = damaged_images | {
        "skip_bad_samples": True,
        "epochs": 1,
        "micro_batch_size": 2,
        "precision": "fp64",
    }
    run = oarlock.train("images", nproc=2, **settings).output_dir
    assert [(line["samples"], line["bad_samples"]) for line in lines(run)] == [(6, 2)]
    printed = capfd.readouterr().err
    assert printed.count("a/0.png") == printed.count("a/2.png") == 1
    assert (
        difference(final_weights(run), final_weights(oarlock.train("images", **settings).output_dir)) < 1e-9
    )


@pytest.mark.unit
def test_batches_keep_their_structure_on_the_way_to_the_device():
    @dataclass(frozen=True)
    class Graph:
        nodes: torch.Tensor
        name: str

    moved = to_device(
        {"a": (Graph(torch.ones(1), "g"), [torch.ones(1).long()])}, torch.device("cpu"), torch.float64
    )
    assert moved == {"a": (Graph(torch.ones(1), "g"), [torch.ones(1)])}
    assert (moved["a"][0].nodes.dtype, moved["a"][1][0].dtype) == (torch.float64, torch.int64)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        ([], "is empty"),
        (None, "returned None"),
        (iter([1]), "__len__"),
        (torch.utils.data.DataLoader([1]), "DataLoader"),
    ],
)
def test_a_data_set_that_cannot_work_is_refused(data, complaint):
    class Task(Masked):
        def dataset(self, split):
            return data

    with pytest.raises(oarlock.BadInput, match=complaint):
        oarlock.train(Task())


def test_data_sets_that_differ_between_ranks_are_noticed(capfd):
    class Task(Masked):
        def dataset(self, split):
            rank = oarlock.comm.rank()
            return Subset(super().dataset(split), [rank, 2, 3][: 3 - rank * (split == "val")])

    with pytest.raises(oarlock.BadInput, match='"val" datasets have 3, 2 samples'):
        oarlock.train(Task(), nproc=2)
    assert '"train" datasets differ' in capfd.readouterr().err


def test_telling_streams_apart_uses_up_none_of_their_samples():
    class Once(Regression):
        def dataset(self, split):
            samples = iter(super().dataset("train"))
            return Stream(lambda: samples)

    _, reports = on_ranks(2, lambda: run_engine(Once(), batch_size=8))[0]
    assert [report["samples"] for report in reports] == [8, 8, 4]


class Split(Masked):
    def dataset(self, split):
        inner = Subset(super().dataset(split), torch.tensor([6, -1, 0, 3, 3, -7]))
        return Subset(inner, [5, 0, -2, 1, 2])


@pytest.mark.unit
def test_a_split_of_a_split_of_tensors_gives_a_data_loaders_batches():
    with oarlock.Engine(task := Split(), batch_size=2, shuffle=False, precision="fp64") as engine:
        batches = [list(batch) for batch in engine.batches()]
    torch.testing.assert_close(batches, list(torch.utils.data.DataLoader(task.dataset("train"), 2)))

"""When the machine or the user's code fails, one line says why; and refusals and signals do not wait."""

import io
import os
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch
from harness import difference, final_weights, in_background, lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import Dataset, IterableDataset
from toys import Masked, Regression

import oarlock
from oarlock import cli
from oarlock.training.logging import loggers

TASK = """
import os, torch, oarlock

class Dying(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        os.kill(os.getpid(), 9)

class Failing(oarlock.Task):
    def __init__(self, fault: str = ""):
        self.fault = fault

    def size(self, place):
        return 10**15 if self.fault == place else 2

    def model(self):
        return torch.nn.Linear(2, self.size("model"))

    def dataset(self, split):
        return Dying() if self.fault == "worker" else torch.utils.data.TensorDataset(torch.ones(self.size("data"), 2))

    def loss(self, output, batch):
        return None if self.fault == "none" else output.mean() + torch.zeros(self.size("loss")).sum()

    def metrics(self, output, batch):
        function = {"dict": lambda rows: {"loss": 1}, "rows": lambda rows: rows}.get(self.fault, torch.sum)
        return {"whole": oarlock.WholeSet(function, output)}
"""


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("model", 2, "the model does not fit: this machine cannot allocate 8,000,000,000,000,000 bytes at"),
        ("data", 2, 'the "train" dataset does not fit'),
        ("loss", 1, "failing.py, line 25; lower --micro-batch-size"),
        ("model --nproc=2", 2, "the model does not fit"),
        ("worker --workers=1", 1, "a loader worker "),
        ("none", 2, 'inputs() drops "labels"'),
        ("dict", 2, "the WholeSet metric whole returned the name 'loss'"),
        ("rows", 2, "returned a Tensor of shape [2, 2]"),
    ],
)
def test_a_failure_is_one_line(words, code, message, capfd, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("failing.py").write_text(TASK)
    assert cli.run(["train", "failing.py", "--device=cpu", *f"--set=fault={words}".split()]) == code
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("words", "size"),
    [
        ("train toys:Regression --steps=99 --print-freq=1 --save-freq=0", 6000),
        pytest.param(
            "fed simulate toys:Regression --silos=1 --nproc=1",
            2000,
            marks=[pytest.mark.slow, pytest.mark.long],
        ),
    ],
)
def test_a_full_disk_is_one_line(words, size):
    reader, writer = os.pipe()

    def with_small_files():
        sys.stdout, sys.stderr = io.StringIO(), os.fdopen(writer, "w")
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        cli.main([*words.split(), "--output-dir=run", "--device=cpu"])

    process = in_background(with_small_files)
    os.close(writer)
    with os.fdopen(reader) as said:
        (line,) = said
    process.join()
    assert process.exitcode == 1 and "cannot write run" in line


@pytest.mark.unit
def test_tensorboard_drops_the_steps_that_a_resume_repeats_and_names_a_file_that_it_cannot_write():
    for purge_step, values in [(None, {1: 1.0, 2: 2.0, 3: 3.0}), (2, {2: 5.0})]:
        (logger,) = loggers.opened(Path("run"), None, {}, purge_step)
        for step, value in values.items():
            logger.write("train", step, {"loss": value})
    events = EventAccumulator("run/logs").Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in events] == [(1, 1), (2, 5)]
    (newest := max(Path("run/logs").iterdir())).unlink()
    newest.mkdir()
    with pytest.raises(oarlock.TrainingFailed, match=f"cannot write {newest}"):
        logger.write("train", 3, {"loss": 1})


@pytest.mark.unit
def test_a_name_that_is_not_utf8_is_printed_and_is_refused_for_the_output_folder(monkeypatch):
    monkeypatch.setattr(sys, "stdout", printed := io.TextIOWrapper(io.BytesIO(), "utf-8"))
    name = os.fsdecode(b"caf\xe9")
    assert cli.run(["fed", "init", name, "--silos=a"]) == 0
    assert rb"caf\udce9/invites/a.json" in printed.buffer.getvalue()
    with pytest.raises(oarlock.BadInput, match="should have a name in UTF-8"):
        oarlock.train(Masked(), output_dir=name)


@pytest.mark.unit
def test_eval_on_a_silos_folder_scores_its_final_weights():
    Path("silo").mkdir()
    Path("silo/silo.json").touch()
    (result := oarlock.train(Masked())).model_path.rename("silo/model.safetensors")
    assert oarlock.evaluate(Masked(), "silo").loss == result.validation.loss


@pytest.mark.unit
def test_metrics_that_a_callback_adds_are_logged():
    def add(engine, report):
        report.metrics["own"] = torch.tensor(report.step * (10 if report.split == "val" else 1))

    result = oarlock.train(Masked(8), batch_size=4, epochs=2, print_freq=2, callbacks=add, output_dir="run")
    assert [line["own"] for line in lines("run")] == [1.5, 20, 3.5, 40]
    assert result.validation.metrics["own"] == 40
    assert [event.value for event in EventAccumulator("run/logs").Reload().Scalars("val/own")] == [20, 40]
    for metrics, message in [({"own": "text"}, "own to a str"), ({"step": 1}, "rename it")]:
        with pytest.raises(oarlock.BadInput, match=message):
            oarlock.train(Masked(8), callbacks=lambda _, report, new=metrics: report.metrics.update(new))


@pytest.mark.unit
def test_a_mistyped_best_metric_is_refused_after_one_step_and_the_corrected_command_runs():
    seen, settings = [], {"batch_size": 8, "output_dir": "run", "print_freq": 1}
    with pytest.raises(oarlock.BadInput, match="did you mean accuracy"):
        oarlock.train(Masked(), best_metric="acuracy:max", callbacks=lambda *_: seen.append(1), **settings)
    assert not seen and not lines("run")
    assert oarlock.train(Masked(), best_metric="accuracy:max", **settings).steps == 3


class OnePass(IterableDataset):
    def __init__(self, samples):
        self.samples = iter(samples)

    def __iter__(self):
        return self.samples


class LateMetric(Masked):
    """Only validation's short last batch has the metric."""

    def __init__(self, stream=False):
        super().__init__(8, dropout=0.3, batch_norm=True, blocks=1)
        self.stream = stream

    def dataset(self, split):
        plain = super().dataset(split)
        return OnePass(list(plain)) if self.stream and split == "val" else plain

    def metrics(self, output, batch):
        return {"late": oarlock.WholeSet(torch.sum, output)} if len(output) < 4 else {}


@pytest.mark.parametrize(("stream", "layout"), [(True, ""), (False, "dp=2")])
def test_looking_for_a_metric_that_only_validation_has_changes_nothing(stream, layout):
    settings = {"batch_size": 4, "micro_batch_size": 4, "layout": layout}
    plain, looked = (
        oarlock.train(LateMetric(stream), best_metric=rule, **settings) for rule in ("loss:min", "late:max")
    )
    assert looked.validation == plain.validation and plain.validation.samples == 7
    assert difference(final_weights(looked.output_dir), final_weights(plain.output_dir)) == 0


class Signalling(Dataset):
    """The last rank gets a signal at its first sample, once."""

    def __init__(self, plain):
        self.plain = plain

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        with Path("read").open("a") as read:
            read.write(".")
        if oarlock.comm.rank() == oarlock.comm.size() - 1 and not Path("sent").exists():
            Path("sent").touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return self.plain[index]


class Interrupting(Masked):
    def dataset(self, split):
        return Signalling(super().dataset(split)) if split == "val" else super().dataset(split)


@pytest.mark.parametrize(("nproc", "length"), [(1, {"steps": 1}), (2, {"epochs": 2})])
def test_a_signal_ends_a_validation_which_the_resume_makes_up(nproc, length):
    settings = {"batch_size": 2, "micro_batch_size": 1, "precision": "fp64", **length}
    with pytest.raises(oarlock.Interrupted):
        oarlock.train(Interrupting(4), nproc=nproc, output_dir="run", **settings)
    assert Path("read").read_text() == ".." and not lines("run", "val")
    oarlock.train(Interrupting(4), output_dir="run", resume=True)
    expected = lines(oarlock.train(Masked(4), **settings).output_dir, "val")
    assert lines("run", "val") == [pytest.approx(line) for line in expected]


@pytest.mark.unit
def test_data_in_order_needs_no_memory_for_its_indices():
    class Endless(Dataset):
        def __len__(self):
            return 10**15

        def __getitem__(self, index):
            return torch.ones(1) * index, torch.ones(1)

    task = Regression()
    task.dataset = lambda _: Endless()
    with oarlock.Engine(task, shuffle=False, batch_size=2, steps=1) as engine:
        assert next(engine.batches())[0].flatten().tolist() == [0, 1]

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import lines
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from toys import Masked, Noisy, Regression, Stream, Uneven, tensors

import oarlock
from oarlock import cli
from oarlock.data.samples import file_of

IN_ORDER = {"batch_size": 6, "shuffle": False, "precision": "fp64", "lr": 0.1, "momentum": 0.9}
TASK = """
import os, torch, oarlock
from pathlib import Path

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        value = float(Path("fault").read_text()) if index == 29 else 1 + index % 3 / 10
        if value == 0:
            raise oarlock.BadSample("row 29 is torn")
        return torch.tensor([value]), torch.tensor(3.0)

    def describe(self, index):
        return f"row {index}.txt"

class Mine(oarlock.Task):
    def model(self):
        print("building")
        os.write(1, b"building\\n")
        return torch.nn.Linear(1, 1)

    def dataset(self, split):
        return Rows() if split == "train" else None

    def loss(self, output, batch):
        if output.squeeze().shape != batch[1].shape:
            raise ValueError("the shapes differ")
        return (output.squeeze() - batch[1]).square().mean()
"""


@pytest.fixture
def replay(capfd):
    def run(words, task=None):
        capfd.readouterr()
        named = ["--task", f"{__file__}:{task.__name__}"] if task else []
        code = cli.run(["replay", *shlex.split(words), *named, "--json"])
        printed = capfd.readouterr()
        assert code == 0, printed.err
        return json.loads(printed.out, parse_constant=pytest.fail) | {"remarks": printed.err}

    return run


@pytest.fixture
def faulty(monkeypatch):
    """Trains a task whose sample 29, in step 8, has this value."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("faulty.py").write_text(TASK)

    def train(value, **settings):
        Path("fault").write_text(value)
        oarlock.train("faulty.py", output_dir="my run", batch_size=4, shuffle=False, lr=1e-4, **settings)

    return train


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in Path(folder).rglob("*")
    }


def plain_samples(task, step, micro_batch_size=6):
    """Each sample's loss and gradient norm, within its micro-batch, after `step - 1` steps of a plain loop."""
    torch.manual_seed(0)
    model, (inputs, labels) = task.model().double(), task.dataset("train").tensors
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    batches = torch.arange(len(inputs)).split(6) * 3

    def outputs(rows):
        return torch.cat([model(inputs[each]) for each in rows.split(micro_batch_size)]).view(-1, 4, 3)

    for rows in batches[: step - 1]:
        optimizer.zero_grad()
        F.cross_entropy(outputs(rows).flatten(0, 1), labels[rows].flatten()).backward()
        optimizer.step()
    found = []
    for index, output in zip(batches[step - 1].tolist(), outputs(batches[step - 1]), strict=True):
        loss = F.cross_entropy(output, labels[index])
        gradients = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        found.append((index, loss.item(), nn.utils.get_total_norm(gradients).item()))
    return sorted(found, key=lambda each: -each[2])


def figures(found):
    return [
        pytest.approx((each["index"], each["loss"], each["grad_norm"]), rel=1e-9) for each in found["samples"]
    ]


@pytest.mark.unit
@pytest.mark.parametrize(("step", "start"), [(1, 0), (4, 0), (5, 4), (8, 4)])
def test_samples_have_plain_pytorchs_figures_and_the_run_stays_as_it_was(replay, step, start):
    oarlock.train("toys:Masked", output_dir="run", epochs=2, print_freq=3, **IN_ORDER)
    before = contents("run")
    found = replay(f"run --step {step}")
    assert figures(found) == plain_samples(Masked(), step)
    assert (found["from_step"], found["matches"], found["adds_up"]) == (start, True, True)
    assert contents("run") == before


@pytest.mark.unit
def test_batch_norm_has_the_statistics_of_the_samples_micro_batch(replay):
    arguments = {"batch_norm": True, "samples": 24}
    oarlock.train("toys:Masked", output_dir="run", set=arguments, micro_batch_size=3, **IN_ORDER)
    assert figures(replay("run --step 3")) == plain_samples(Masked(**arguments), 3, micro_batch_size=3)


@pytest.mark.unit
def test_with_dropout_and_augmentation_the_losses_add_up_to_the_recorded_one(replay):
    oarlock.train(
        "toys:Noisy", output_dir="run", batch_size=6, micro_batch_size=3, print_freq=1, precision="fp64"
    )
    samples = replay("run --step 3")["samples"]
    mean = sum(each["loss"] * each["count"] for each in samples) / sum(each["count"] for each in samples)
    assert mean == pytest.approx(lines("run", "train")[2]["loss"], rel=1e-12)


class Split(Noisy):
    def splits(self, model):
        return oarlock.Splits(tensor={"*.up": "column", "*.down": "row"})


@pytest.mark.parametrize(
    "where",
    [
        pytest.param("--layout dp=2,zero=3", marks=pytest.mark.slow),
        pytest.param("--layout pp=2", marks=pytest.mark.slow),
        *(
            pytest.param(each, marks=pytest.mark.long)
            for each in [
                "--nproc 3",
                "--layout dp=2,zero=1",
                "--layout dp=2,zero=2",
                "--layout tp=2",
                "--layout dp=2,pp=2",
                "--layout dp=4,shard=2,zero=3",
                "--towers cpu,cpu",
                "--workers 2",
            ]
        ),
    ],
)
def test_every_layout_gives_what_one_process_does(replay, where):
    oarlock.train(Split, output_dir="run", batch_size=6, micro_batch_size=3, epochs=2, precision="fp64")
    alone, found = replay("run --step 6", Split), replay(f"run --step 6 {where}", Split)
    assert figures(found) == [(each["index"], each["loss"], each["grad_norm"]) for each in alone["samples"]]
    assert found["matches"] and found["adds_up"]


@pytest.mark.long
@pytest.mark.parametrize(
    "setting", [{"sync_batch_norm": True}, {"compress": "powersgd", "powersgd_start": 1}]
)
def test_a_run_that_depends_on_its_ranks_is_replayed_on_them(replay, setting):
    oarlock.train(
        "toys:Noisy", output_dir="run", nproc=2, batch_size=6, epochs=2, precision="fp64", **setting
    )
    found = replay("run --step 6")
    assert found["matches"] and found["adds_up"]
    assert "depend on the ranks" in replay("run --step 6 --nproc 1")["remarks"]


@pytest.mark.long
def test_streams_that_differ_by_rank_need_those_ranks(replay, capfd):
    oarlock.train(Uneven, output_dir="run", nproc=2, batch_size=4)
    found = replay("run --step 2 --task toys:Uneven")
    assert [(each["rank"], each["index"]) for each in found["samples"]] == [(1, 3), (1, 2), (0, 3), (0, 2)]
    assert cli.run(shlex.split("replay run --step 2 --task toys:Uneven --nproc 1")) == 2
    assert "its own stream" in capfd.readouterr().err


@pytest.mark.unit
@pytest.mark.parametrize(("value", "notice"), [("1000", "is a spike"), ("nan", "was not finite")])
def test_train_prints_a_command_that_finds_the_sample(faulty, replay, capfd, value, notice):
    faulty(value)
    remarks = capfd.readouterr().err
    assert f"step 8 {notice}" in remarks
    found = replay(remarks.partition("  oarlock replay ")[2].splitlines()[0])
    first, *others = found["samples"]
    assert (first["index"], first["file"], first["loss"] is None) == (29, "row 29.txt", value == "nan")
    assert all(0 < each["grad_norm"] < 100 for each in others) and len(others) == 3
    assert found["matches"]


@pytest.mark.unit
def test_the_step_at_which_a_run_diverged_can_be_replayed(faulty, replay, capfd):
    with pytest.raises(oarlock.TrainingFailed):
        faulty("nan", max_skipped_steps=1)
    assert f"oarlock replay '{Path.cwd()}/my run' --step 8\n" in capfd.readouterr().err
    found = replay("'my run' --step 8")
    assert (found["samples"][0]["index"], found["matches"]) == (29, None)


@pytest.mark.unit
def test_a_skipped_sample_is_named_apart(faulty, replay):
    faulty("0", skip_bad_samples=True)
    found = replay("'my run' --step 8")
    assert sorted(each["index"] for each in found["samples"]) == [28, 30, 31]
    assert found["left_out"] == ["row 29 is torn"] and found["matches"]


@pytest.mark.unit
def test_changed_data_gets_a_warning(faulty, replay):
    faulty("1")
    Path("fault").write_text("20")
    found = replay("'my run' --step 8")
    assert found["matches"] is False and "differs from metrics.jsonl" in found["remarks"]


@pytest.mark.unit
def test_settings_that_a_resume_changed_hold_from_that_step_on(replay):
    settings = {"output_dir": "run", "keep_checkpoints": 1, "print_freq": 1}
    oarlock.train("toys:Noisy", steps=3, schedule="cosine", **IN_ORDER, **settings)
    oarlock.train("toys:Noisy", steps=6, lr=0.5, resume=True, **settings)
    oarlock.train("toys:Noisy", steps=12, resume=True, **settings)
    for step in (3, 8):
        found = replay(f"run --step {step}")
        assert (found["from_step"], found["loss"]) == (0, lines("run", "train")[step - 1]["loss"])


@pytest.mark.unit
def test_the_first_weights_are_found_from_another_folder(replay, monkeypatch, capfd):
    oarlock.train("toys:Regression", output_dir="base")
    oarlock.train("toys:Regression", output_dir="run", init_from="base")
    monkeypatch.chdir("run")
    assert replay(". --step 1")["matches"]
    Path("../base").rename("../moved")
    assert cli.run(["replay", ".", "--step=1"]) == 2
    assert "name it with --init-from" in capfd.readouterr().err
    assert replay(". --step 1 --init-from ../moved")["matches"]


CALLBACK = """
class Shrink:
    calls = 0

    def __call__(self, engine, report):
        self.calls += 1
        engine.model[0].weight.data.mul_(1 - self.calls / 100)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
"""


@pytest.mark.unit
@pytest.mark.parametrize("kept", [0, 1])
def test_the_average_the_plateau_schedule_and_callbacks_are_followed(replay, monkeypatch, kept):
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("shrink.py").write_text(CALLBACK)
    recipe = {"ema": 0.5, "schedule": "plateau", "plateau_patience": 0, "eval_steps": 1, "print_freq": 1}
    recipe |= {"callbacks": "shrink.py:Shrink", "save_freq": kept, "best_metric": "loss:max"}
    oarlock.train("toys:Masked", output_dir="run", epochs=2, **recipe, **IN_ORDER)
    found, recorded = replay("run --step 7"), lines("run", "train")
    assert recorded[5]["lr"] < 0.1
    assert (found["from_step"], found["loss"], found["matches"]) == (4 * kept, recorded[6]["loss"], True)


class Drawn(Regression):
    def sampler(self, dataset):
        return [5, 6, 7, 8, 3, 19, 3, 11]


class Streamed(Regression):
    def dataset(self, split):
        return Stream(lambda: iter(Regression().dataset("train"))) if split == "train" else None


@pytest.mark.unit
@pytest.mark.parametrize(("task", "indices"), [(Drawn, [19, 11, 3, 3]), (Streamed, [7, 6, 5, 4])])
def test_samplers_and_streams_give_their_indices(replay, task, indices):
    oarlock.train(task, output_dir="run", batch_size=4, lr=0, precision="fp64")
    expected = [(x, x**2 / 100, 2 * x**2 / 100) for x in indices]
    assert figures(replay("run --step 2", task)) == expected


@pytest.mark.unit
def test_files_are_found_through_subsets():
    class Folder(Dataset):
        def __init__(self, names):
            self.samples = [(name, 0) for name in names]

        def __len__(self):
            return len(self.samples)

    Path("b.png").touch()
    data = Subset(ConcatDataset([TensorDataset(*tensors(3, 0)), Folder(["only a text", "b.png"])]), [4, 3, 0])
    assert [file_of(data, index) for index in range(3)] == ["b.png", None, None]


@pytest.mark.unit
def test_what_cannot_be_replayed_is_refused_by_name(capfd):
    oarlock.train("toys:Regression", output_dir="run", batch_size=5)

    def refusal(words):
        assert cli.run(["replay", *words.split()]) == 2
        return capfd.readouterr().err

    assert "from 1 to 4" in refusal("run --step 5")
    assert "from 1 to 4" in refusal("run --step 0")
    assert "not of Masked" in refusal("run --step 1 --task toys:Masked")
    assert "is a checkpoint" in refusal("run/checkpoints/step-4 --step 1")
    assert "no config.json" in refusal("run/logs --step 1")
    config = json.loads(Path("run/config.json").read_text())
    config["recipe"]["settings"]["sample_noise"] = 1.0
    Path("run/config.json").write_text(json.dumps(config))
    assert "DP-SGD" in refusal("run --step 1")
    Path("run/silo.json").touch()
    assert "federation" in refusal("run --step 1")


@pytest.mark.parametrize(
    "where", [pytest.param("", marks=pytest.mark.slow), pytest.param("--nproc 2", marks=pytest.mark.long)]
)
def test_pdb_stops_before_the_step(faulty, where):
    faulty("1000")
    typed = "p 'worst', sample(samples[0]['index'])[0].item(), type(model).__name__\nq\n"
    words = [sys.executable, "-m", "oarlock", "replay", "my run", "--step=8", "--pdb", *where.split()]
    done = subprocess.run(words, input=typed, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "('worst', 1000.0, 'Linear')" in done.stdout

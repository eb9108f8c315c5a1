"""A run's folder is enough to use it, and a stranger's folder runs none of its own code."""

import hashlib
import json
import os
import runpy
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from federations import Federation, Site
from harness import difference, final_weights, lines

import oarlock
from oarlock import cli, fed
from oarlock.launch import task_loading

TASK = """
import torch, oarlock

class Mine(oarlock.Task):
    def __init__(self, data_dir: str = "data", width: int = 1, scale: str = "scale.txt", plugin: str = ""):
        self.folder, self.width, self.scale = data_dir, width, float(open(scale).read())
        try:
            import optional_helper
        except ImportError:
            pass

    def model(self):
        return torch.nn.Linear(self.width, 1)

    def dataset(self, split):
        return [torch.full([self.width], float(x) * self.scale) for x in open(f"{self.folder}/{split}.txt")]

    def loss(self, output, batch):
        return output.square().mean()
"""
MARKS = "open({!r}, 'w').close()\n"


@pytest.fixture(autouse=True)
def project(in_scratch_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    for folder in ("project/rows", "project/package", "elsewhere"):
        Path(folder).mkdir(parents=True)
    os.chdir("project")
    files = {
        "rows/train.txt": "1\n2\n3\n4",
        "rows/val.txt": "5",
        "scale.txt": "0.5",
        "package/__init__.py": "",
    }
    for name, text in (files | {"mine.py": TASK, "package/inner.py": TASK}).items():
        Path(name).write_text(text)
    yield
    forget()


def forget():
    """As if the next command had a process of its own."""
    for name in [
        name for name in sys.modules if name.split(".")[0].rstrip("_") in ("mine", "package", "hooks")
    ]:
        del sys.modules[name]
    sys.path[:] = [each for each in sys.path if not each.endswith("project")]


def train(task="mine.py", output_dir="run", **settings):
    oarlock.train(task, output_dir=output_dir, data_dir="rows", **{"set": {"width": 3}} | settings)
    forget()
    return lines(output_dir, "val")[-1]["loss"]


def marking(path, text=""):
    """Write a module that leaves a mark if it runs, and return the mark's path."""
    mark = Path("mark").absolute()
    Path(path).write_text(MARKS.format(str(mark)) + text)
    return mark


def record(**fields):
    config = json.loads(Path("run/config.json").read_text())
    config["source"]["task"] |= fields
    Path("run/config.json").write_text(json.dumps(config))


@pytest.mark.unit
@pytest.mark.parametrize("task", ["mine.py", "package.inner:Mine", "as a class"])
def test_a_moved_folder_is_enough_in_another_directory(task):
    if task == "as a class":
        task = task_loading.find("mine.py", (oarlock.Task,))
    loss = train(task)
    train("mine.py", "unbroken", epochs=2)
    shutil.move("run", "../elsewhere/moved")
    os.chdir("../elsewhere")
    Path("rows").mkdir()  # of other data
    assert oarlock.evaluate("moved").loss == loss
    assert oarlock.predict("moved").shape == (1, 1)
    assert cli.run(["train", "--resume", "moved", "--epochs", "2"]) == 0
    assert difference(final_weights("moved"), final_weights("../project/unbroken")) == 0
    assert cli.run(["train", "moved", "--resume", "--epochs", "3"]) == 0
    assert oarlock.evaluate("moved/checkpoints/step-1").loss == loss


@pytest.mark.unit
def test_a_moved_project_finds_its_data_but_must_name_its_task():
    loss = train()
    os.chdir("..")
    Path("project").rename("renamed")
    with pytest.raises(
        oarlock.BadInput, match=r"not there; name the task too: oarlock eval FILE.py:Mine renamed/run"
    ):
        oarlock.evaluate("renamed/run")
    assert oarlock.evaluate("renamed/mine.py", "renamed/run").loss == loss


@pytest.mark.unit
def test_a_changed_file_is_not_loaded(capfd):
    train()
    mark = marking("mine.py", TASK)
    for words in (["eval", "run"], ["predict", "run"], ["train", "--resume", "run"]):
        assert cli.run(words) == 2
        assert "has changed since the run began; name the task too" in capfd.readouterr().err
    assert not mark.exists()


@pytest.mark.unit
@pytest.mark.parametrize("named", ["run", "run/checkpoints/step-1", "run/model.safetensors", "link"])
@pytest.mark.parametrize(
    "file", ["run/own.py", "rows/../run/own.py", "link/own.py", "run/out.py", "relative"]
)
def test_a_file_that_came_with_the_folder_is_not_loaded(named, file):
    train()
    mark = marking("run/own.py", TASK)
    shutil.copy("run/own.py", "beside.py")
    Path("link").symlink_to("run")
    Path("run/out.py").symlink_to("../beside.py")
    digest = hashlib.sha256(Path("run/own.py").read_bytes()).hexdigest()
    record(file="beside.py" if file == "relative" else str(Path(file).absolute()), sha256=digest)
    with pytest.raises(oarlock.BadInput, match="name the task too"):
        oarlock.evaluate(named)
    assert not mark.exists()


@pytest.mark.unit
def test_a_modules_name_must_lead_to_the_file_that_was_checked():
    train("package.inner:Mine")
    mark = marking("other.py", TASK)
    record(module="other")
    with pytest.raises(oarlock.BadInput, match="the module other is no longer"):
        oarlock.evaluate("run")
    assert not mark.exists()


@pytest.mark.unit
def test_the_task_imports_nothing_from_the_folder():
    loss = train("package.inner:Mine")
    mark = marking("run/package.py")
    os.chdir("run")
    sys.path.insert(0, "")
    assert oarlock.evaluate(".").loss == loss
    os.chdir("..")
    marking("run/__init__.py")
    Path("run").rename("optional_helper")
    with pytest.raises(oarlock.BadInput, match="optional_helper lies in the run's folder"):
        oarlock.evaluate("optional_helper")
    assert not mark.exists()


@pytest.mark.long
def test_python_m_in_a_runs_folder_imports_nothing_from_it():
    loss = train()
    mark = marking("run/torch.py")
    done = subprocess.run(
        [sys.executable, "-m", "oarlock", "eval", "."], cwd="run", capture_output=True, check=True
    )
    assert json.loads(done.stdout)["loss"] == pytest.approx(loss) and not mark.exists()


@pytest.mark.unit
def test_an_argument_that_names_code_is_checked_like_the_task():
    Path("plugin.py").touch()
    loss = train(set={"plugin": "plugin.py:make"})
    assert oarlock.evaluate("run").loss == loss
    Path("plugin.py").write_text("# changed")
    with pytest.raises(oarlock.BadInput, match=r"has changed .* --set plugin="):
        oarlock.evaluate("run")
    assert oarlock.evaluate("run", set={"plugin": "plugin.py:make"}).loss == loss


@pytest.mark.unit
def test_a_resume_takes_over_only_callbacks_that_are_unchanged_and_outside_the_folder(capfd):
    Path("hooks.py").write_text("def note(engine, report): print('noted', report.step)")
    train(callbacks="hooks.py:note")
    os.chdir("../elsewhere")
    oarlock.train(resume="../project/run", epochs=2)
    assert "noted 2" in capfd.readouterr().out
    os.chdir("../project")
    mark = marking("hooks.py")
    for task in (None, "mine.py"):
        with pytest.raises(oarlock.BadInput, match=r"has changed .* --callbacks"):
            oarlock.train(task, resume="run", epochs=3)
    assert oarlock.evaluate("run").step == 2 and not mark.exists()


@pytest.mark.unit
def test_a_task_that_a_program_made_must_be_named():
    made = task_loading.find("mine.py", (oarlock.Task,))("rows", 2)
    oarlock.train(made, output_dir="run")
    with pytest.raises(oarlock.BadInput, match="does not know its task's arguments"):
        oarlock.evaluate("run")
    oarlock.train(runpy.run_path("mine.py")["Mine"], output_dir="other", data_dir="rows")
    with pytest.raises(oarlock.BadInput, match="cannot be imported"):
        oarlock.evaluate("other")


@pytest.mark.slow
def test_a_federations_folder_is_enough():
    fed.simulate("mine.py", data_dir="rows", set={"width": 3}, silos=2, rounds=1, output_dir="run", nproc=1)
    expected = oarlock.evaluate("mine.py", "run/model.safetensors", data_dir="rows", set={"width": 3})
    forget()
    os.chdir("../elsewhere")
    assert oarlock.evaluate("../project/run") == expected


@pytest.mark.long
def test_a_silos_folder_scores_the_final_model_on_its_own_data():
    with closing(Federation(["a", "b"])) as federation:
        federation.serve("Site", rounds=1)
        for site, silo in enumerate("ab"):
            federation.join(silo, "Site", set={"site": site + 1})
        federation.finish()
    assert oarlock.evaluate("f-b") == oarlock.evaluate(Site, "f/model.safetensors", set={"site": 2})

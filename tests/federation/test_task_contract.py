"""What the two sides compare of their tasks: classes and columns by name, code and arguments by hash."""

import json
import sys
from pathlib import Path

import pytest
from federations import Labelled
from safetensors import safe_open

import oarlock
from oarlock import fed
from oarlock.federation import contract
from oarlock.launch.task_loading import TaskSource

SOURCE = """from pathlib import Path
from federations import Site

class Mine(Site):
    def __init__(self, width: int = 8, rate: float = 1, notes: Path | None = None, data_dir: str = ""):
        self.contract = "an attribute that is there for something else"
"""


@pytest.mark.unit
def test_only_a_change_to_the_code_or_the_models_arguments_is_a_difference(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])

    def identity(folder, text=SOURCE, newline="\n", **arguments):
        Path(folder).mkdir()
        Path(folder, "mine.py").write_text(text, newline=newline)
        source, values = TaskSource(f"{folder}/mine.py:Mine"), {"set": arguments}
        return contract.identity_of(source.make(values), source.made_with(values))

    ours = identity("ours")
    same = identity(
        "same", "\ufeff" + SOURCE, "\r\n", width="8", rate="1.0", notes="/here", data_dir="/there"
    )
    assert contract.differences(ours, same) == []
    edited = identity("edited", SOURCE + "        self.more = 1\n", width="9")
    assert contract.differences(ours, edited) == ["the task's file", "--set width"]
    assert "/here" not in same.model_dump_json() and same.arguments.keys() == {"width", "rate"}


@pytest.mark.unit
def test_a_contract_of_the_wrong_kind_is_refused():
    for wrong, cause in [
        ({"classes": []}, "should return oarlock.Contract"),
        (oarlock.Contract("a,b"), "not one string"),
        (oarlock.Contract(arguments=["smothing"]), "does not take"),
    ]:
        with pytest.raises(oarlock.BadInput, match=cause):
            contract.identity_of(
                type("Wrong", (Labelled,), {"contract": lambda self, wrong=wrong: wrong})(), {}
            )


def test_other_classes_or_columns_are_refused_by_name_and_other_arguments_are_shown_on_both_sides(federation):
    real, right = federation("a,b"), {"names": "covid,normal,pneumonia", "columns": "age,sex"}
    real.serve("Labelled", rounds=1, set={"columns": "age,sex"})
    real.join("a", "Labelled", set=right), real.wait_for("a has joined")
    for wrong, cause in [
        (
            {"names": "Pneumonia,covid,normal"},
            "that of a: its classes have 'Pneumonia', unknown to the federation, and lack 'pneumonia'",
        ),
        ({"names": "covid,pneumonia"}, "its classes lack 'normal'; a label is a place in the list"),
        ({"columns": "sex,age"}, "that of the coordinator: its columns are in another order, sex, age"),
    ]:
        assert real.exit_code(real.join("b", "Labelled", set=right | wrong)) == 2
        assert cause in real.log("b") and cause in real.log() and cause in real.audit("refused")[-1]["reason"]
    other = right | {"smoothing": 0.1}
    assert real.exit_code(real.join("b", "Labelled", set=other, require_same_task=True)) == 2
    assert real.audit("declined")[-1]["setting"] == "task"
    real.join("b", "Labelled", set=other, require_same_task=False)
    real.finish()
    for side in ("coordinator", "b"):
        assert "differs from the coordinator's in --set smoothing" in real.log(side)
    assert fed.status("f")["silos"]["b"]["task_differences"] == real.audit("joined")[-1]["differences"]
    for folder in ("f", "f-b"):
        with safe_open(f"{folder}/model.safetensors", "np") as model:
            stored = [json.loads(model.metadata()[key]) for key in ("classes", "columns")]
        assert stored == [["covid", "normal", "pneumonia"], ["age", "sex"]]


@pytest.mark.slow
def test_the_coordinator_can_insist_on_the_same_task(federation):
    real = federation("a")
    real.serve("Peaking", rounds=1, require_same_task=True)
    assert real.exit_code(real.join("a", "Peaking", set={"peak": 3})) == 2
    assert "the task of a differs in --set peak" in real.log("a")
    real.join("a", "Peaking")
    assert real.finish()["w"] == 1

import numpy as np
import pytest
import torch
from federations import Federation
from silo_tables import scored_alone, told, write

import oarlock
from oarlock.federation.statistics.compare import pooled
from oarlock.federation.statistics.fitting import fit, needs_statistics
from oarlock.tasks.digits import Digits
from oarlock.tasks.table import Table


def patients(seed, rows=60):
    random = np.random.default_rng(seed)
    return {
        "row_id": range(rows),
        "age": random.normal(50 + 5 * seed, 10, rows).round(),
        "dose": ["", *random.random(5).round(3)] * (rows // 6),
        "stage": [1, 2, 3] * (rows // 3),
        "ward": ["East", "east", "", "NA", "west", "west"] * (rows // 6),
        "same": [7] * rows,
        "void": [""] * rows,
        "y": random.choice(["no", "yes"], rows),
        "cost": random.normal(900, 70, rows).round(2),
    }


def fitted(silos, **arguments):
    fit(task := Table(**{"target": "y"} | arguments), pooled(dict(zip("abc", silos, strict=False))))
    return task


def state_of(task):
    return task.preprocessing_state() | {"split_file": None, "val_fraction": None}


@pytest.mark.unit
@pytest.mark.parametrize(
    ("shared", "own"),
    [
        ({}, {}),
        ({"target": "cost"}, {}),
        ({"target": "stage", "kind": "number"}, {}),
        ({}, {"categorical": "stage", "ignore": "cost", "id": "age", "classes": "yes,no,maybe"}),
        ({}, {"columns": "same,Ward"}),
    ],
)
def test_one_silos_statistics_give_what_train_fits(shared, own):
    table = write(**patients(0))
    ours = fitted([told(table, least=0, val_fraction=None, **shared)], **shared, **own)
    alone = Table(table, **{"target": "y"} | shared | own)
    assert (state_of(ours), ours.defaults()) == (state_of(alone), alone.defaults())


@pytest.mark.unit
def test_pooled_statistics_give_what_train_fits_on_all_rows():
    a, b = patients(0), patients(1, 90) | {"y": ["maybe"] * 90, "dose": [""] * 90, "ward": ["north"] * 90}
    b = dict(reversed(b.items())) | {"extra": range(90)}
    task = fitted([told(write("a.csv", **a)), told(write("b.csv", **b))])
    ours = state_of(task)
    together = state_of(
        Table(write(**{name: [*a[name], *b[name]] for name in a}), target="y", val_fraction=0)
    )
    assert ours.pop("numbers") == [pytest.approx(each) for each in together.pop("numbers")]
    assert ours == together
    assert task.contract() == oarlock.Contract(
        ["maybe", "no", "yes"], ["age", "cost", "dose", "stage", "ward"], ["width", "depth"]
    )
    (silo := Table("b.csv")).load_preprocessing_state(task.preprocessing_state())
    assert task.model()(*silo.inputs(silo.dataset("train")[:4])).shape == (4, 3)


@pytest.mark.unit
def test_only_a_table_of_columns_without_rows_needs_statistics():
    table = write(**patients(0))
    tasks = Table(target="y"), Table(table, target="y"), Digits(), fitted([told(table)])
    assert list(map(needs_statistics, tasks)) == [True, False, False, False]


@pytest.mark.unit
def test_statistics_win_over_a_sample_unless_too_little_is_told():
    sample, silo = write("sample.csv", **patients(0)), write("a.csv", **patients(4))
    task = fitted([told(silo)], data_dir=sample)
    assert state_of(task) == state_of(fitted([told(silo)])) and len(task.dataset("val")) == 60
    assert state_of(fitted([told(silo, "counts")], data_dir=sample)) == state_of(Table(sample, target="y"))


@pytest.mark.unit
@pytest.mark.parametrize(
    ("silo", "own", "message"),
    [
        ({"level": "names"}, {}, "more than its columns' names"),
        ({"level": "counts"}, {}, "the means and standard deviations"),
        ({}, {"target": "cost"}, "the same --set target="),
        ({}, {"kind": "number"}, "every silo --set kind=number"),
        ({}, {"categorical": "age"}, "each silo --set categorical=age"),
        ({}, {"columns": "age,void"}, "'void' is empty at every silo"),
        ({"ignore": "age"}, {"columns": "age"}, "not every silo has the column 'age'"),
    ],
)
def test_statistics_that_cannot_serve_are_refused_with_a_fix(silo, own, message):
    with pytest.raises(oarlock.BadInput, match=message):
        fitted([told(write(**patients(0)), **silo)], **own)


@pytest.mark.unit
def test_a_silo_in_other_units_is_warned_without_a_check(caplog):
    state = Table(write("sample.csv", **patients(0)), target="y").preprocessing_state()
    for factor, is_warned in [(1, False), (12, True)]:
        own = patients(2)
        (silo := Table(write(**own | {"age": own["age"] * factor}))).load_preprocessing_state(state)
        silo.dataset("train")
        assert ("'age' is 7" in caplog.text) == ("check the units" in caplog.text) == is_warned


@pytest.mark.unit
def test_a_few_gaps_are_still_gaps():
    task = fitted([told(write(x=["", *range(39)], y=[0, 1] * 20))])
    (column,) = task.preprocessing_state()["numbers"]
    assert column["has_gaps"] and column["mean"] == pytest.approx(19, abs=1)


@pytest.mark.unit
@pytest.mark.parametrize("name", ["val", "train"])
def test_a_site_that_only_evaluates_measures_and_scores_all_its_rows(name):
    write(f"site/{name}.csv", **patients(1) | {"y": ["yes"] * 60})
    statistics = told("site", splits=("val",), val_fraction=None)
    assert (statistics.train, statistics.val.classes) == (None, {"yes": 60})
    coordinator = fitted([told(write(**patients(0))), statistics])
    assert scored_alone(Table("site"), coordinator).samples == 60


@pytest.mark.slow
def test_a_silos_columns_go_by_name_and_one_that_lacks_any_is_told_which(monkeypatch):
    monkeypatch.setattr("federations.Table", Table, raising=False)
    own, weights = patients(1), []
    write("sample.csv", **patients(0))
    write("f.csv", **own)
    write("g.csv", **dict(reversed(own.items())))
    write("lacking.csv", **{name: own[name] for name in own if name != "dose"})
    for folder in "fg":
        federation = Federation(["a"], folder)
        try:
            federation.serve("Table", data_dir="sample.csv", set={"target": "y"}, rounds=1)
            if folder == "f":
                assert federation.exit_code(federation.join("a", "Table", data_dir="lacking.csv")) == 2
                assert "lacking.csv has no column 'dose'" in federation.log("a")
            federation.join("a", "Table", data_dir=f"{folder}.csv")
            weights.append(federation.finish())
        finally:
            federation.close()
    torch.testing.assert_close(*weights, rtol=0, atol=0)

import contextlib
from random import Random

import numpy as np
import pytest
from silo_tables import told, write

import oarlock
from oarlock.federation.statistics.compare import findings, pooled, side_by_side
from oarlock.federation.statistics.fitting import fit
from oarlock.federation.statistics.messages import Column, DataStatistics, Split
from oarlock.tasks.table import Table


def hospital(seed, rows=120):
    """With a mix of patients of its own."""
    random = np.random.default_rng(seed)
    return {
        "weight": random.normal(random.uniform(70, 82), 14, rows).round(1),
        "crp": random.lognormal(random.uniform(1, 1.8), 1, rows).round(2),
        "smokes": (random.random(rows) < random.uniform(0.1, 0.7)).astype(int),
        "sex": random.choice(["female", "male"], rows),
        "y": random.choice(["normal", "pneumonia"], rows, p=[share := random.uniform(0.2, 0.8), 1 - share]),
    }


def found_with(change, silos="abc"):
    tables = {silo: hospital(seed) for seed, silo in enumerate(silos)}
    tables["b"] = {
        name: each for name, each in (tables["b"] | change(tables["b"])).items() if each is not None
    }
    return findings({silo: told(write(**table)) for silo, table in tables.items()})


SLIPS = [
    (lambda t: {"weight": t["weight"] * 2.2046}, "'weight' is about 2.1 times larger", True),
    (lambda t: {"crp": t["crp"] / 100}, "times smaller, as with other units", True),
    (lambda t: {"weight": t["weight"] + 40}, "'weight' is shifted", False),
    (lambda t: {"weight": t["weight"] + 273}, "'weight' is far apart", True),
    (lambda t: {"weight": [0] * 30 + [*t["weight"][30:]]}, "'weight' is 0 in 25% of its samples", True),
    (lambda t: {"weight": [0] * 120}, "'weight' is 0 in 100% of its samples", True),
    (lambda t: {"crp": [""] * 60 + [*t["crp"][60:]]}, "'crp' is missing in 50%", False),
    (lambda t: {"crp": [""] * 120}, "'crp' is missing in 100%", False),
    (lambda t: {"crp": None}, "lacks the column 'crp'", True),
    (lambda t: {"bmi": t["weight"]}, "has the column 'bmi'", False),
    (lambda t: {"smokes": np.where(t["smokes"], "yes", "no")}, "'smokes' holds words here", True),
    (lambda t: {"y": np.char.replace(t["y"], "pn", "Pn")}, "'Pneumonia', and the others 'pneumonia'", True),
    (lambda t: {"y": np.char.replace(t["y"], "pneu", "pnue")}, "'pnuemonia' where the others have", True),
    (lambda t: {"y": (t["y"] != "normal") * 1}, "'0', '1' where the others have", True),
    (lambda t: {"sex": [each[0] for each in t["sex"]]}, "'sex' has 'f', 'm' here", True),
    (lambda t: {"sex": np.char.replace(t["sex"], "fem", "Fem")}, "'Female', and the others 'female'", False),
    (lambda t: {"y": ["normal"] * 120}, "no training samples of 'pneumonia'", False),
]


@pytest.mark.unit
@pytest.mark.parametrize(("change", "text", "is_fault"), SLIPS)
def test_a_silo_that_stands_out_is_named_and_no_other(change, text, is_fault):
    (found,) = found_with(change)
    assert (found.silo, found.is_fault) == ("b", is_fault) and text in found.text


@pytest.mark.unit
@pytest.mark.parametrize("slip", [0, 2, 6, 8, 10, 11, 12])
def test_of_two_silos_neither_is_blamed(slip):
    (found,) = found_with(SLIPS[slip][0], "ab")
    assert found.silo is None and found.text.startswith("the silos differ")


@pytest.mark.unit
def test_a_class_that_only_one_silo_has_is_no_fault():
    found = found_with(lambda t: {"y": ["covid"] * 20 + [*t["y"][20:]]})
    assert [(each.silo, each.is_fault) for each in found] == [("a", False), ("b", False), ("c", False)]
    assert found[1].text == "no other silo has the class 'covid'"


@pytest.mark.unit
def test_a_validation_set_of_one_class_is_named():
    write("b/train.csv", **hospital(1))
    write("b/val.csv", **hospital(1, 10) | {"y": ["normal"] * 10})
    (found,) = findings({"a": told(write(**hospital(0))), "b": told("b")})
    assert found.silo == "b" and "only the class 'normal'" in found.text


def summary(**columns):
    rows = len(next(iter(columns.values())))
    return DataStatistics(
        train=Split(samples=rows),
        rows=rows,
        columns=[
            Column(
                name=name,
                kind="number",
                count=rows,
                missing=0,
                zeros=(x == 0).sum(),
                mean=x.mean(),
                spread=x.std(),
            )
            for name, x in columns.items()
        ],
    )


@pytest.mark.unit
def test_honest_silos_of_any_size_and_mix_rarely_get_a_fault():
    random, faults = np.random.default_rng(0), 0
    for _ in range(200):
        silos = {}
        for silo in range(random.integers(2, 7)):
            rows = int(10 ** random.uniform(1.1, 3))
            silos[str(silo)] = summary(
                age=random.normal(random.uniform(45, 70), random.uniform(8, 16), rows),
                change=random.normal(random.uniform(-1, 1), random.uniform(1, 2), rows),
                crp=random.lognormal(random.uniform(0, 1), 1.2, rows),
                visits=random.poisson(random.uniform(0.3, 4), rows),
                flag=random.random(rows) < random.uniform(0, 1),
            )
        faults += any(each.is_fault for each in findings(silos))
    assert faults <= 2


@pytest.mark.unit
def test_pooled_moments_are_those_of_all_rows_together():
    random = np.random.default_rng(0)
    parts = [
        random.normal(1e6 + shift, scale, rows) for shift, scale, rows in [(0, 1, 7), (5, 3, 90), (-2, 0, 30)]
    ]
    silos = {"a": summary(X=parts[0], own=parts[0]), "b": summary(x=parts[1]), "c": summary(x=parts[2])}
    silos["scorer"] = summary(x=parts[0] * 9).model_copy(update={"train": None, "val": Split(samples=7)})
    whole, every = pooled(silos), np.concatenate(parts)
    (column,) = whole.columns
    assert (column.name, column.count, whole.train.samples, whole.val.samples) == ("x", 127, 127, 7)
    assert (column.mean, column.spread) == pytest.approx((every.mean(), every.std()), rel=1e-9)


@pytest.mark.unit
def test_the_table_shows_what_is_suppressed_withheld_and_absent():
    silos = {
        "a": told(write(x=range(20), y=[0] * 18 + [1] * 2)),
        "b": told(write(x=range(20), z=["u", "v"] * 10, y=[0] * 20), "counts"),
        "c": told(write(x=range(20), y=[0] * 20), "names"),
    }
    assert side_by_side(silos) == [
        ["", "a", "b", "c", "pooled"],
        ["train samples", "20", "20", "withheld", "40+"],
        ["train class 0", "5+", "20", "withheld", "25+"],
        ["train class 1", "<5", "0", "withheld", "1+"],
        ["val samples", "0", "0", "withheld", "withheld"],
        ["x", "9.5 ± 5.8", "numbers", "numbers", "9.5 ± 5.8 (1 of 3)"],
        ["z", "-", "categories", "-", "categories"],
        ["z: u", "-", "10", "-", "10"],
        ["z: v", "-", "10", "-", "10"],
    ]


@pytest.mark.unit
def test_statistics_that_contradict_themselves_are_still_shown_and_fitted_or_refused():
    pick = Random(0).choice
    counts, figures = (
        [None, "few", "many", 0, 1, 12, 500, 2**63 - 1],
        [None, 0, 5e-324, 1e-99, 0.5, 1, 70, 1e100],
    )

    def named():
        return {pick(["a", "A", "b", "", "1"]): pick(counts) for _ in range(pick([0, 1, 3]))}

    def column(name):
        mean = pick(figures)
        return Column(
            name=name,
            kind=pick(["number"] * 9 + ["category"] * 3 + ["empty", "id", "text", "mixed"]),
            **{key: pick(counts) for key in ("count", "missing", "zeros", "unnamed")},
            mean=mean and mean * pick([1, -1]),
            spread=pick(figures),
            categories=named(),
        )

    def split():
        return pick([None, Split(samples=pick(counts), measured=pick(counts), classes=named())])

    for _ in range(300):
        silos = {
            silo: DataStatistics(
                least=pick([0, 5, 2**62]),
                train=split(),
                val=split(),
                rows=pick(counts),
                is_sample=pick([False, True]),
                columns=[column(pick("xxXz")) for _ in range(pick([0, 1, 1, 1, 2]))],
                target=pick([None, column("y")]),
            )
            for silo in "abcd"[: pick(range(5))]
        }
        assert {len(row) for row in side_by_side(silos)} == {len(silos) + 2}
        assert {each.silo for each in findings(silos)} <= {None, *silos}
        with contextlib.suppress(oarlock.BadInput):
            fit(task := Table(target="y", classes=pick([None, "a,b"])), pooled(silos))
            Table().load_preprocessing_state(task.preprocessing_state())
            assert task.defaults()["batch_size"] >= 32


@pytest.mark.slow
def test_real_patients_of_three_ages_have_no_fault_until_one_clinic_changes_a_unit():
    from sklearn.datasets import load_diabetes

    data = load_diabetes(scaled=False)
    clinics = dict(zip("abc", np.array_split(np.argsort(data.data[:, 0]), 3), strict=True))

    def faults(factor):
        silos = {}
        for name, rows in clinics.items():
            table = dict(zip(data.feature_names, data.data[rows].T, strict=True), y=data.target[rows])
            silos[name] = told(write(**table | {"s6": table["s6"] / (factor if name == "b" else 1)}))
        return [each for each in findings(silos) if each.is_fault]

    assert not faults(1)
    (found,) = faults(18)  # glucose in mmol/l
    assert found.silo == "b" and "'s6' is about 19 times smaller" in found.text

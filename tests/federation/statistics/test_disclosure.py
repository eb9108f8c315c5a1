import itertools
from collections import defaultdict

import numpy as np
import pytest
from pydantic import ValidationError
from silo_tables import told, write

from oarlock.federation.statistics.disclosure import disclosed
from oarlock.federation.statistics.messages import Column, DataStatistics, Split

pytestmark = pytest.mark.unit


def of_classes(counts):
    return DataStatistics(train=Split(samples=sum(counts), classes=dict(zip("abc", counts, strict=True))))


def of_categories(counts):
    categories = {name: count for name, count in zip("ab", counts, strict=False) if count}
    column = Column(
        name="x", kind="category", count=sum(counts[:2]), missing=counts[2], categories=categories
    )
    return DataStatistics(rows=sum(counts), columns=[column])


@pytest.mark.parametrize("make", [of_classes, of_categories])
@pytest.mark.parametrize("total", [4, 5, 6, 9, 10, 11, 14, 15, 16, 31])
def test_no_message_fits_only_one_value_of_a_small_count(make, total):
    """Against a reader who knows the rules and the total, and tries all counts."""
    fitting = defaultdict(list)
    for two in itertools.product(range(total + 1), repeat=2):
        if sum(two) <= total:
            counts = (*two, total - sum(two))
            fitting[disclosed(make(counts), "all", 5).model_dump_json()].append(counts)
    for message, candidates in fitting.items():
        for values in map(set, zip(*candidates, strict=True)):
            assert len(values) > 1 or not 0 < min(values) < 5, (message, candidates)


def test_each_level_adds_to_the_one_before():
    table = write(age=range(20, 60), ward=["east", "west"] * 20, y=["no", "yes"] * 20)
    names, counts, everything = (told(table, level) for level in ("names", "counts", "all"))
    assert names == DataStatistics(
        level="names",
        least=5,
        train=Split(),
        val=Split(),
        columns=[Column(name="age", kind="number"), Column(name="ward", kind="category")],
    )
    assert (counts.train.classes, counts.columns[1].categories) == (
        {"no": 20, "yes": 20},
        {"east": 20, "west": 20},
    )
    assert (counts.columns[0].count, counts.columns[0].mean, counts.columns[0].spread) == (40, None, None)
    assert everything.columns[0].mean == 39.5


def test_rare_categories_ids_and_free_text_never_leave():
    sent = told(
        write(
            job=["nurse"] * 32 + ["secret judge", "secret pilot"] * 4,
            patient_id=[f"secret{n // 8}" for n in range(40)],
            note=[f"secret {max(n, 6)}" for n in range(40)],
            born=["1971-03-04"] * 20 + ["1972-03-04"] * 20,
            y=[0, 1] * 20,
        )
    )
    assert "secret" not in sent.model_dump_json() and "197" not in sent.model_dump_json()
    assert [each.kind for each in sent.columns] == ["date", "category", "text", "id"]
    assert (sent.columns[1].categories, sent.columns[1].unnamed) == ({"nurse": "many"}, "many")


@pytest.mark.parametrize(
    "values",
    [
        [1] * 2 + [0] * 38,
        [1] * 38 + [0] * 2,
        [1] * 20 + [2] * 17 + [3] * 3,
        [0] * 37 + [1.5, 7, 90],
        [3.1, 4.2, 5.3, 9.4] + [""] * 36,
    ],
)
def test_moments_that_amount_to_a_small_count_or_to_a_few_values_are_withheld(values):
    (column,) = told(write(x=values, y=[0, 1] * 20)).columns
    assert column.mean is column.spread is column.rarest is None
    assert not any(column.categories.values())
    assert column.zeros in (None, "few", 0)


def test_a_mean_does_not_show_how_few_values_are_missing():
    values = np.random.default_rng(0).integers(20, 80, 97)
    (column,) = told(write(x=[*values, "", "", ""], y=[0, 1] * 50)).columns
    assert (column.count, column.missing) == ("many", "few")
    assert column.mean == pytest.approx(values.mean(), abs=0.5) and column.mean * 2 % 1 == 0


@pytest.mark.parametrize("wrong", [{"mean": float("nan")}, {"spread": -1}, {"mean": 1e300}, {"count": -1}])
def test_a_message_has_only_finite_figures(wrong):
    with pytest.raises(ValidationError):
        Column(name="x", kind="number", **wrong)

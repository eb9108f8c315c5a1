import pytest
from cells import COLUMNS, documented, outcomes

pytestmark = pytest.mark.slow
IN_CI = ("dp", "zero=3", "tp", "pp", "resumed")


@pytest.mark.parametrize(
    "column", [each if each in IN_CI else pytest.param(each, marks=pytest.mark.long) for each in COLUMNS]
)
@pytest.mark.timeout(900)
def test_each_habit_is_a_plain_loops_or_is_refused_as_the_manual_says(column):
    assert outcomes(column)[0] == documented()[column]

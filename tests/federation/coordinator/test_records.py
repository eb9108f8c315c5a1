"""What the coordinator prints of a round."""

from pathlib import Path

import pytest

from oarlock.federation.audit import Audit
from oarlock.federation.coordinator.records import Records
from oarlock.federation.protocol import Metrics

pytestmark = pytest.mark.unit


def test_of_many_silos_the_lowest_and_the_highest_loss_are_shown_even_if_one_is_zero(capsys):
    scores = {f"s{loss}": Metrics(samples=2, means={"loss": loss}) for loss in range(13)}
    scores["empty"] = Metrics(samples=0, means={})
    Records(Path(), Audit(Path()), "run", (0, 1), True, []).scored(1, "silos", scores)
    assert [row.split()[0] for row in capsys.readouterr().out.splitlines()[1:]] == ["s0", "s12"]

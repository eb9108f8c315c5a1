"""A whole federation under a real mpirun."""

import sys
from pathlib import Path

import brokers
import pytest
from federations import Site, plain_federation
from harness import difference, final_weights, lines
from transport_contract import mpirun

from oarlock import BadInput

MPI = [sys.executable, "-m", "oarlock", "fed", "mpi"]


class Fragile(Site):
    """Site 2 fails in the second round for as long as a file says so."""

    def loss(self, output, batch):
        if self.site == 2 and Path("out/rounds/1").exists() and Path("fail").exists():
            raise BadInput("the disk is on fire")
        return super().loss(output, batch)


@pytest.mark.long
def test_a_failure_on_one_rank_ends_all_and_running_again_gives_the_model_of_plain_pytorch():
    brokers.warm_up()
    words = [*MPI, f"{__file__}:Fragile", "--output-dir", "out", "--set", "site={rank}"]
    training = ["--rounds", 3, "--precision", "fp64", "--batch-size", 4, "--no-shuffle", "--lr", 0.1]
    Path("fail").touch()
    code, output = mpirun("-n", 3, *words, *training)
    assert code == 2 and "rank 2, silo-2: the disk is on fire" in output and "Traceback" not in output, output
    Path("fail").unlink()
    code, output = mpirun("-n", 1, *words, ":", "-n", 2, *words, "--threads", 1)
    assert code == 0 and "Resuming after round 1" in output, output
    expected = plain_federation([Site(1), Site(2)], 3)
    assert difference(final_weights("out"), expected) < 1e-12
    assert difference(final_weights("out/silos/silo-2"), expected) < 1e-12
    assert [line["round"] for line in lines("out", "train")] == [1, 2, 3]
    assert len(list(Path("out/silos").glob("*/identity/*"))) == 2

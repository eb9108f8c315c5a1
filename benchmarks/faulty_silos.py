"""Fashion-MNIST over 10 simulated silos, of which 2 send their change with the sign flipped."""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from unittest.mock import patch

from niid_bench import LeNet

import oarlock
from oarlock.federation import flat_files
from oarlock.federation.silo import run as silo_run

FAULTY = {"silo-01", "silo-02"}
_filter_update = silo_run.filter_update


def flipped(gain):
    def filter_update(run_config, model, update, earlier):
        for name, spec in model.specs.items() if FAULTY & set(update.path.parts) else ():
            for block in flat_files.blocks(spec):
                before = model.read(name, block)
                update.write(name, block, before - gain * (update.read(name, block) - before))
        return _filter_update(run_config, model, update, earlier)

    return patch.object(silo_run, "filter_update", filter_update)


def accuracy(options, **settings):
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        shared = {
            "data_dir": options.data_dir,
            "rounds": options.rounds,
            "lr": 0.05,
            "output_dir": Path(scratch),
        }
        try:
            return f"{oarlock.fed.simulate(LeNet, silos=10, **shared, **settings).validation.metrics['accuracy']:.2%}"
        except oarlock.TrainingFailed:
            return "diverged"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--gain", type=float, default=4, help="what the flipped change is multiplied by")
    options = parser.parse_args()
    print(f"mean, no faulty silo  {accuracy(options)}", flush=True)
    with flipped(options.gain):
        print(f"mean                  {accuracy(options)}", flush=True)
        for rule in ("median", "trimmed-mean", "krum"):
            print(f"{rule:<22}{accuracy(options, robust=rule, faulty_silos=2)}", flush=True)

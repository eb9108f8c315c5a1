"""Write three hospitals' folders for docs/guides/study.md: `python examples/hospitals.py`.

The data is the 442 diabetes patients of Efron et al. (2004), which scikit-learn ships. Each hospital gets a third of
them by age. `worse` says whether the disease had progressed more than the median a year later.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from sklearn.datasets import load_diabetes

HOSPITALS = ("north", "east", "south")  # from the youngest patients to the oldest
COLUMNS = ("age", "sex", "bmi", "pressure", "cholesterol", "ldl", "hdl", "ratio", "triglycerides", "glucose")
MG_DL_PER_MMOL_L = 18  # of glucose


def write(folder: Path, rows: np.ndarray, worse: np.ndarray) -> None:
    """Every third patient is held out."""
    folder.mkdir(parents=True, exist_ok=True)
    held_out = np.arange(len(rows)) % 3 == 0
    for split, chosen in (("train", ~held_out), ("val", held_out)):
        with (folder / f"{split}.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow([*COLUMNS, "worse"])
            for row, label in zip(rows[chosen], worse[chosen], strict=True):
                table.writerow([*(f"{value:g}" for value in row), "yes" if label else "no"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mmol", choices=HOSPITALS, help="this hospital gives glucose in mmol/l, not mg/dl")
    in_mmol = parser.parse_args().mmol
    rows, progression = load_diabetes(return_X_y=True, scaled=False)
    worse = progression > np.median(progression)
    thirds = np.array_split(np.argsort(rows[:, COLUMNS.index("age")], kind="stable"), len(HOSPITALS))
    for hospital, patients in zip(HOSPITALS, thirds, strict=True):
        own = rows[patients]
        if hospital == in_mmol:
            own[:, COLUMNS.index("glucose")] /= MG_DL_PER_MMOL_L
        write(Path("data", hospital), own, worse[patients])


if __name__ == "__main__":
    main()

"""`table` with its default settings, beside scikit-learn's logistic regression on scaled columns.

Both learn from the same train.csv and are scored on the same val.csv, for several splits of each table that
scikit-learn ships. They are from the UCI Machine Learning Repository, but for diabetes, which is from Efron, Hastie,
Johnstone and Tibshirani (2004), and is cut at its median here. AUC is one class against the rest, averaged.
"""

import argparse
import contextlib
import csv
import io
import logging
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import print_table
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import oarlock

TABLES = ("breast_cancer", "wine", "iris", "digits", "diabetes")
TARGET = -0.01


def both(name, seed):
    """Oarlock's AUC, of its last weights, and scikit-learn's."""
    table = getattr(datasets, f"load_{name}")()
    labels = (table.target > np.median(table.target)).astype(int) if name == "diabetes" else table.target
    train, val = train_test_split(np.arange(len(labels)), test_size=0.25, random_state=seed, stratify=labels)
    peer = make_pipeline(StandardScaler(), LogisticRegression(max_iter=5000))
    scores = peer.fit(table.data[train], labels[train]).predict_proba(table.data[val])
    theirs = roc_auc_score(labels[val], scores[:, 1] if scores.shape[1] == 2 else scores, multi_class="ovr")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        for split, rows in (("train", train), ("val", val)):
            with Path(folder, f"{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerow([*table.feature_names, "label"])
                csv.writer(file).writerows([*table.data[row], labels[row]] for row in rows)
        settings = {"device": "cpu", "threads": 1, "output_dir": f"{folder}/run"}
        result = oarlock.train("table", data_dir=folder, set={"target": "label"}, **settings)
    return result.validation.metrics["auc"], theirs


def main(options):
    logging.getLogger("oarlock.tasks.table").setLevel(logging.ERROR)
    rows, missed = [], []
    for name in options.tables:
        ours, theirs = zip(*(both(name, seed) for seed in range(options.splits)), strict=True)
        gaps = np.subtract(ours, theirs)
        means = (f"{statistics.mean(each):.4f}" for each in (ours, theirs))
        rows.append((name, *means, f"{gaps.mean():+.4f}", f"{gaps.min():+.4f}"))
        missed += [name] if gaps.mean() < TARGET else []
    print_table(
        ["Table", "Oarlock's AUC", "scikit-learn's", f"Difference (target: {TARGET})", "Worst split"], rows
    )
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--splits", type=int, default=5)
    main(parser.parse_args())

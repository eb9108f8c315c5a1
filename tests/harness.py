"""Run test code on real ranks, forked from the test process, and compare the results."""

import json
import multiprocessing
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

import oarlock
from oarlock import cli
from oarlock.launch import local


def _keeping_result(work, folder):
    torch.save(work(), Path(folder) / os.environ["RANK"])


def on_ranks(count, work):
    """Each rank's result of `work()`: plain data and tensors."""
    if count == 1:
        return [work()]
    with tempfile.TemporaryDirectory() as folder:
        local.run(partial(_keeping_result, work, folder), count)
        return [torch.load(Path(folder) / str(rank), weights_only=True) for rank in range(count)]


def run_engine(task, **settings):
    """Train to the end with an Engine. Returns the exported weights and each step's report as a dict."""
    with oarlock.Engine(task, **settings) as engine:
        reports = [engine.step(batch).as_dict() for batch in engine.batches()]
        return weights_of(engine), reports


def weights_of(engine):
    weights = {key: value.clone() for key, value in load_file(engine.export("export.safetensors")).items()}
    oarlock.comm.all_gather_object(None)
    return weights


def difference(ours, theirs):
    assert sorted(ours) == sorted(theirs)
    assert all(ours[key].shape == theirs[key].shape for key in ours)
    return max(float((ours[key].double() - theirs[key].double()).abs().nan_to_num(9e9).max()) for key in ours)


def final_weights(run):
    return load_file(Path(run) / "model.safetensors")


def lines(run, split=None):
    every = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    return [line for line in every if split in (None, line["split"])]


def in_background(function, *arguments):
    """A forked process that the test can kill."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def command_in_background(*words):
    return in_background(cli.main, [str(word) for word in words])


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)

import os
import runpy
import sys

import hf_datasets
import keras
import keras_task
import pytest
import safetensors.torch
import torch
from harness import run_engine
from manual import ROOT, blocks

import oarlock

pytestmark = pytest.mark.tools


def test_the_pages_blocks_and_the_keras_examples_second_command_run(monkeypatch):
    wrapping, bringing_back, loading = blocks("integrations.md")
    names = wrapping.run(os=os, oarlock=oarlock, build_keras_model=keras_task.classifier)
    hf_datasets.load_digits().save_to_disk("digits")

    class Reviews(names["Reviews"], hf_datasets.HuggingFaceDigits):
        path, dataset = "digits", loading.run(datasets=hf_datasets.datasets)["dataset"]

    weights, _ = run_engine(Reviews(), steps=2)
    os.renames("export.safetensors", "runs/reviews/model.safetensors")
    bringing_back.run(**names, safetensors=safetensors)
    monkeypatch.setattr(sys, "argv", ["", "runs/reviews/model.safetensors", "digits.keras"])
    runpy.run_path(str(ROOT / "examples/keras_task.py"), run_name="__main__")
    for file in ("reviews.keras", "digits.keras"):
        assert torch.equal(keras.saving.load_model(file).weights[0].value, weights["0_kernel"])

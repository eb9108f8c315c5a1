import subprocess
import sys

import pytest
import torch

from oarlock.tasks.digits import Digits


@pytest.mark.unit
def test_the_split_covers_all_digits_and_ignores_the_seed():
    train, val = Digits().dataset("train"), Digits().dataset("val")
    torch.manual_seed(1)
    assert torch.equal(Digits().dataset("val").tensors[0], val.tensors[0])
    assert (len(train), len(val)) == (1437, 360)
    assert len(torch.cat([train.tensors[0], val.tensors[0]]).unique(dim=0)) == 1797
    assert val.tensors[1].unique().tolist() == list(range(10))


def test_the_default_recipe_reaches_97_percent(fit):
    recipe = Digits().defaults()
    assert fit(Digits(), recipe["epochs"], recipe["batch_size"], recipe["lr"]) >= 0.97


@pytest.mark.slow
@pytest.mark.long
def test_no_task_imports_torchvision_until_it_needs_it(tmp_path, write_idx):
    write_idx(tmp_path)
    program = """
import sys
from oarlock.tasks import digits, images, text
for task in (digits.Digits(), images.Images(sys.argv[1])):
    task.model(), task.dataset("train")
assert "torchvision" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)

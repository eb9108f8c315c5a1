"""Peak memory, tokens a second and MFU, in the metrics and on the screen."""

import pytest
import torch
from harness import lines
from language_models import VOCABULARY, Language
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from toys import Masked

import oarlock
from oarlock.config.gpus import peak_flops
from oarlock.data.batch import MicroBatch
from oarlock.training.logging import gauges
from oarlock.training.logging.flops import FlopCounter


class Growing(Language):
    """Its first micro-batches have 4 tokens a sample, and the later ones 8."""

    logits_on_demand = True

    def dataset(self, split):
        return [torch.ones(length + 1, dtype=torch.int64) for length in [4] * 4 + [8] * 4]


@pytest.mark.parametrize(
    "layout", [{}, {"layout": "pp=2"}, {"layout": "tp=2", "recompute": "full"}, {"nproc": 2}], ids=str
)
def test_tokens_and_flops_are_those_of_the_formula_in_every_layout(layout, monkeypatch, capfd):
    monkeypatch.setattr(gauges, "device_name", lambda _: "NVIDIA H100 80GB HBM3")
    run = oarlock.train(Growing(layers=2), batch_size=4, shuffle=False, print_freq=1, **layout).output_dir
    for line, length in zip(lines(run, "train"), (4, 8), strict=True):
        assert line["tokens_per_second"] == pytest.approx(length * line["samples_per_second"])
        a_token = 6 * (2 * 12 * 16**2 + 16 * VOCABULARY) + 12 * 2 * 16 * length
        assert line["mfu"] == pytest.approx(a_token * line["tokens_per_second"] / 67e12 / (1 + bool(layout)))
        assert 2**27 < line["peak_memory"] < 2**34
    assert " tokens/s  MFU 0%  peak " in capfd.readouterr().out


def test_a_model_without_tokens_on_a_cpu_has_only_its_memory_and_a_tasks_metric_keeps_its_name():
    class Named(Masked):
        def metrics(self, output, batch):
            return {"mfu": 7.0}

    (line,) = lines(oarlock.train(Named()).output_dir, "train")
    assert line["mfu"] == 7 and "tokens_per_second" not in line and isinstance(line["peak_memory"], int)


@pytest.mark.unit
def test_flops_of_convolutions_and_frozen_layers_are_those_of_torchs_counter():
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.ConvTranspose2d(4, 2, 2),
        nn.Flatten(),
        nn.Linear(50, 5).requires_grad_(False),
    ]
    model, micro = nn.Sequential(*layers), MicroBatch(0, 2, torch.randn(2, 3, 6, 6))
    with FlopCounterMode(display=False) as theirs:
        model(micro.data).sum().backward()
    with (ours := FlopCounter(None)).counting(micro):
        model(micro.data)
    assert ours.of(micro) == theirs.get_total_flops()
    with (ours := FlopCounter(None)).counting(micro):
        torch.addmm(torch.ones(5), beta=1, mat2=torch.ones(3, 5), mat1=torch.ones(2, 3))
    assert ours.of(micro) == 2 * 2 * 3 * 5


@pytest.mark.unit
@pytest.mark.parametrize(
    ("name", "precision", "teraflops"),
    [
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA A100-SXM4-40GB", "tf32", 156),
        ("NVIDIA GeForce RTX 4090", "fp16", 165),
        ("Tesla T4", "tf32", 8.1),
        ("NVIDIA A10G", "bf16", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "bf16", None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "bf16", None),
        ("NVIDIA H200", "fp64", None),
    ],
)
def test_a_gpus_peak_is_found_by_its_name_or_is_unknown(name, precision, teraflops):
    assert peak_flops(name, precision) == (teraflops and teraflops * 1e12)

import json
import math
from pathlib import Path

import pytest
import torch
import yaml
from harness import difference, final_weights, lines, run_engine
from toys import Masked, Regression, plain_loop

import oarlock
from oarlock import cli

SAMPLES = Path(__file__).parents[3] / "shared" / "formats" / "deepspeed"
AUTOCAST = {"enabled": True, "dtype": "bfloat16"}


def saved(content):
    Path("ds.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return "ds.json"


def converted(capfd, path, *words):
    code, (out, err) = cli.run(["convert", str(path), *words]), capfd.readouterr()
    return yaml.safe_load(out) if code == 0 else code, err


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the public samples")
def test_each_public_sample_converts_to_a_settings_file_that_trains(capfd):
    for path in sorted(SAMPLES.glob("*.json")):
        Path("own.yaml").write_text(
            yaml.safe_dump(converted(capfd, path, "--nproc=1", "--task=toys:Masked")[0])
        )
        assert oarlock.train("own.yaml", steps=2).steps == 2
        capfd.readouterr()


@pytest.mark.unit
@pytest.mark.parametrize(
    ("content", "nproc", "expected"),
    [
        (
            {"train_batch_size": 24, "gradient_accumulation_steps": 3},
            2,
            {"batch_size": 24, "micro_batch_size": 4},
        ),
        ({"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2}, 4, {"batch_size": 24}),
        ({"train_micro_batch_size_per_gpu": "3"}, 2, {"batch_size": 6, "clip_norm": 1}),
        (
            {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 5},
            2,
            "train_batch_size is 24, which is not",
        ),
        ({"gradient_accumulation_steps": 4}, 1, "needs a batch size"),
        ({"optimizer": {"type": "Adam"}}, 1, {"optimizer": "adamw", "weight_decay": 0, "lr": 1e-3}),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, 1, {"optimizer": "adam"}),
        ({"optimizer": {"type": "Lamb", "params": {"lr": 1}}}, 1, "optimizer.type is 'Lamb'"),
        ({"optimizer": {"type": "Muon", "params": {"lr": 1}}}, 1, "and give --optimizer muon"),
        (
            {"zero_optimization": {"stage": 2, "cpu_offload": True}},
            2,
            {"layout": "zero=2", "offload": "optimizer"},
        ),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, 2, "offload_param.device is 'nvme'"),
        (
            {"zero_optimization": {"stage": 3, "zero_quantized_weights": True}},
            2,
            "zero_quantized_weights is True",
        ),
        ({"zero_optimization": {"stagee": 3}}, 2, "zero_optimization.stagee is not a key"),
        ({"fp16": {"enabled": True, "loss_scale": 128}}, 1, {"loss_scale": 128, "loss_scale_window": 0}),
        ({"fp16": {"enabled": True}, "bfloat16": {"enabled": True}}, 1, "exclude each other"),
        ({"torch_autocast": AUTOCAST | {"lower_precision_safe_modules": ["a"]}}, 1, {"precision": "bf16"}),
        ({"torch_autocast": {"enabled": True, "dtype": "torch.float16"}}, 1, {"precision": "fp16"}),
        ({"torch_autocast": {"enabled": True}}, 1, {"amp": True}),
        ({"torch_autocast": AUTOCAST, "fp16": {"enabled": True}}, 1, "fp16 is enabled too"),
        ({"fp16": {"enabeld": True}}, 1, "fp16.enabeld is not a key"),
        ({"curriculum_learning": {"enabled": True, "min": 1}}, 1, "curriculum_learning is enabled"),
        ('\ufeff{\r\n  // a comment\r\n  "train_batch_size": 8e0,\r\n}', 1, {"batch_size": 8}),
        ('{"fp16": {"enabled": true, "enabled": false}}', 1, "gives enabled twice"),
        ("[" * 5000, 1, "one JSON object"),
    ],
)
def test_keys_mean_what_they_do_in_deepspeed(content, nproc, expected, capfd):
    found, said = converted(capfd, saved(content), f"--nproc={nproc}")
    if isinstance(expected, str):
        assert found == 2 and expected in said
    else:
        assert {key: found[key] for key in expected} == expected


def test_a_file_trains_with_deepspeeds_rates_and_flags_fill_in_what_is_auto(capfd):
    scheduler = {"warmup_min_lr": 0.01, "warmup_max_lr": "auto", "warmup_num_steps": 3, "total_num_steps": 6}
    content = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "steps_per_print": 1}
    content |= {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.8, 0.9], "eps": 1e-3}}}
    content |= {"scheduler": {"type": "WarmupDecayLR", "params": scheduler}, "gradient_clipping": 0.5}
    path = saved(content | {"zero_optimization": {"stage": 2, "overlap_comm": True}})
    options = {"nproc": 2, "lr": 0.05, "epochs": 3, "shuffle": False, "precision": "fp64"}
    run = oarlock.train(Masked(), deepspeed=path, **options).output_dir
    shares = [0, 0, math.log(2, 3), 1, 1, 2 / 3, 1 / 3, 0, 0]
    assert [line["lr"] for line in lines(run, "train")] == pytest.approx(
        [0.01 + 0.04 * each for each in shares]
    )
    expected, _ = plain_loop(
        Masked(),
        8,
        3,
        lambda model: torch.optim.AdamW(model.parameters(), 1, (0.8, 0.9), 1e-3, 0),
        clip_norm=0.5,
        schedule=lambda made: torch.optim.lr_scheduler.LambdaLR(
            made, lambda step: 0.01 + 0.04 * [*shares, 0][step]
        ),
    )
    assert difference(final_weights(run), expected) < 1e-9
    assert "no effect on the result: zero_optimization.overlap_comm" in capfd.readouterr().err


@pytest.mark.unit
def test_adam_without_bias_correction_takes_its_first_step_uncorrected():
    content = {
        "optimizer": {"type": "Adam", "params": {"lr": 0.1, "bias_correction": False}},
        "train_batch_size": 20,
    }
    weights, _ = run_engine(Regression(), deepspeed=saved(content), steps=1)
    assert weights["weight"].item() == pytest.approx(1 + 0.1 * 0.1 / 0.001**0.5)


@pytest.mark.unit
def test_the_loss_scale_waits_out_its_hysteresis_and_keeps_to_its_minimum():
    content = {
        "fp16": {"enabled": True, "initial_scale_power": 40, "hysteresis": 2, "min_loss_scale": 2**38.5}
    }
    run = oarlock.train(
        Masked(),
        deepspeed=saved(content),
        steps=4,
        print_freq=1,
        callbacks=lambda e, r: r.step == 3 and e.stop(),
    )
    assert [line["loss_scale"] for line in lines(run.output_dir, "train")] == [2**40, 2**39, 2**38.5]

"""Train one model from the same files in Oarlock and in DeepSpeed, on 2 CPU ranks, and compare the weights."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import environments
import torch
from safetensors.torch import load_file, save_file
from torch import nn

STEPS = 30


def _adam(kind, **params):
    return {"optimizer": {"type": kind, "params": params}}


FILES = {
    "zero0-adam-warmup": _adam("Adam", lr=0.01, weight_decay=0.1)
    | {"train_batch_size": 16, "gradient_accumulation_steps": 2}
    | {"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.001, "warmup_num_steps": 10}}},
    "zero2-adamw-decay": _adam("AdamW", betas=[0.8, 0.95], eps=1e-6, torch_adam=True)
    | {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.3, "zero_optimization": {"stage": 2}}
    | {"scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 5, "total_num_steps": 25}}},
    "zero3-l2-cosine": _adam("Adam", lr=0.01, weight_decay=0.05, adam_w_mode=False, torch_adam=True)
    | {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}}
    | {"scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 4, "total_num_steps": 30}}},
}


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))


def data():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(24 * STEPS, 8, generator=generator) * 3, torch.randint(
        4, (24 * STEPS,), generator=generator
    )


def in_deepspeed(files):
    import deepspeed

    deepspeed.init_distributed("gloo")
    for path in files:
        plain = model()
        engine = deepspeed.initialize(model=plain, model_parameters=plain.parameters(), config=path)[0]
        batches = list(
            zip(*(each.split(engine.train_micro_batch_size_per_gpu()) for each in data()), strict=True)
        )
        for inputs, labels in batches[int(os.environ["RANK"]) :: 2][
            : STEPS * engine.gradient_accumulation_steps()
        ]:
            engine.backward(nn.functional.cross_entropy(engine(inputs), labels))
            engine.step()
        with deepspeed.zero.GatheredParameters(list(plain.parameters())):
            if os.environ["RANK"] == "0":
                save_file(
                    {name: each.detach().clone() for name, each in plain.named_parameters()},
                    f"{path}.weights",
                )


def in_oarlock(path):
    import oarlock

    class Same(oarlock.Task):
        def model(self):
            return model()

        def dataset(self, split):
            return torch.utils.data.TensorDataset(*data()) if split == "train" else None

        def loss(self, output, batch):
            return nn.functional.cross_entropy(output, batch[1])

    settings = {"nproc": 2, "device": "cpu", "steps": STEPS, "shuffle": False, "output_dir": f"{path}.run"}
    return load_file(oarlock.train(Same, deepspeed=path, **settings).model_path)


def compare(python):
    with tempfile.TemporaryDirectory() as scratch:
        paths = {name: Path(scratch, f"{name}.json") for name in FILES}
        for name, path in paths.items():
            path.write_text(json.dumps(FILES[name]))
        launch = [
            python,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            __file__,
        ]
        variables = environments.variables_of(python) | {"DS_ACCELERATOR": "cpu"}
        subprocess.run([*launch, "--files", *paths.values()], env=variables, stdout=sys.stderr, check=True)
        results = {name: (in_oarlock(path), load_file(f"{path}.weights")) for name, path in paths.items()}
    first = model().state_dict()
    for name, (ours, theirs) in results.items():
        moved, apart = (
            max((theirs[key] - each[key]).abs().max() for key in theirs) for each in (first, ours)
        )
        print(f"{name}: weights moved by up to {moved:.2g}, and differ by {apart:.1e} at most")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    in_deepspeed(options.files) if options.files else compare(environments.python_of("deepspeed"))

"""Oarlock beside each peer. It prints the tables of docs/benchmarks.md, and installs the peers at first use."""

import argparse
import subprocess
import sys
from pathlib import Path

import torch


def processor():
    """Ratios differ between processors, and a virtual machine may show no more of a name than its maker's."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    info = {key.strip(): value.strip() for key, _, value in lines}
    family = f"family {info.get('cpu family')}, model {info.get('model')}"
    return f"{info.get('model name')} ({family}), {torch.backends.cpu.get_cpu_capability()}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    training = ("data_parallel", "sharded_speed", "model_parallel", "one_process", "growth", "logits")
    training += ("long_context", "experts")
    if device == "cuda":
        training += ("one_gpu", "jpeg_folder")
    scripts = dict.fromkeys(training, (f"--device={device}",))
    # A round's overhead involves no training, and bytes are counted on CPU ranks.
    scripts |= {"sharded_bytes": (), "federation_rounds": ("speed",)}
    if device == "cpu":
        scripts |= {"against_trl": (), "checks": (), "chat_against_trl": (), "second_start": ()}
        scripts |= {"against_timm": (), "against_trainer": (), "against_sklearn": (), "rank_shares": ()}
        scripts |= {"whole_tensors": ()}
    print(f"{processor()}; torch {torch.__version__}", flush=True)
    failed = [
        name
        for name, words in scripts.items()
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *words]).returncode
    ]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)

"""Oarlock beside each peer. It prints the tables of docs/benchmarks.md, and installs the peers at first use."""

import argparse
import subprocess
import sys
from pathlib import Path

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
    failed = [
        name
        for name, words in scripts.items()
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *words]).returncode
    ]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)

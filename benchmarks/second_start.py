"""Train a tiny model for one step on some text and on 10 times as much: the first start, and a second."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import transformers
from measuring import print_table

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def start(folder, name):
    """Seconds, and the peak RSS in MiB."""
    words = f"train text --data-dir {name} --steps 1 --batch-size 1"
    words += " --set model=tiny --set pretrained=false --set val_fraction=0"
    started = time.perf_counter()
    command = [sys.executable, "-m", "oarlock", *words.split(), "--device", "cpu"]
    job = subprocess.Popen(
        command, cwd=folder, env=os.environ | {"XDG_CACHE_HOME": folder}, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(job.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=16)
    size, text = parser.parse_args().megabytes, "\n".join(topics.values())
    with tempfile.TemporaryDirectory() as folder:
        (tokenizer := transformers.AutoTokenizer.from_pretrained(TOKENIZER)).save_pretrained(f"{folder}/tiny")
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes).save_pretrained(f"{folder}/tiny")
        names = {f"{each}.txt": each for each in (size, 10 * size)}
        for name, megabytes in names.items():
            with Path(folder, name).open("w", encoding="utf-8") as file:
                file.writelines([text] * round(megabytes * 1e6 / len(text)))
        first = [start(folder, name) for name in names]
        later = zip(*([start(folder, name) for name in names] for _ in range(3)), strict=True)
        second = [list(map(statistics.median, zip(*each, strict=True))) for each in later]
    rows = [
        [
            title,
            *(
                cell
                for a, b in zip(*pair, strict=True)
                for cell in (f"{a:,.1f} and {b:,.1f}", f"{b / a:.2f}")
            ),
        ]
        for title, pair in (("First start", first), ("Second", second))
    ]
    print_table([f"{size} and {10 * size} MB", "Seconds", "Times", "MiB", "Times"], rows)

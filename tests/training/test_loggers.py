import json
import struct
from pathlib import Path

import pytest
from harness import lines

import oarlock


def logged(file):
    """Its file is a LevelDB log: blocks of 32 KiB, with records in fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, record = file.read_bytes(), 7, b""
    while place + 7 <= len(content):
        length, kind = struct.unpack_from("<HB", content, place + 4)
        record, place = record + content[place + 7 : place + 7 + length], place + 7 + length
        place += -place % 32768 if -place % 32768 < 7 else 0
        if kind in (1, 4):
            items, record = Record.FromString(record).history.item, b""
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_weights_and_biases_gets_the_metrics_of_a_run_and_of_its_resume_under_one_id(monkeypatch, tmp_path):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    for steps in (2, 4):
        oarlock.train(
            "digits", nproc=2, steps=steps, print_freq=1, wandb="trial", output_dir="run", resume=True
        )
    files = sorted(Path("run/logs/wandb").glob("offline-run-*/*.wandb"))
    rows = [row for file in files for row in logged(file) if "train/loss" in row]
    assert [(row["step"], row["train/loss"]) for row in rows] == [
        (n["step"], n["loss"]) for n in lines("run", "train")
    ]
    assert len(files) == 2 and len({file.name for file in files}) == 1

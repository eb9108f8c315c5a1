"""What a silo reports about its machine."""

from pathlib import Path

from oarlock.federation.silo import machine


def test_gpu_use_is_read_from_nvidia_smi(monkeypatch, tmp_path):
    Path("nvidia-smi").write_text("#!/bin/sh\necho '20, 1024'\necho '60, 1024'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (machine.usage(True).gpu, machine.usage(True).gpu_memory, machine.usage(False).gpu) == (
        40,
        2**31,
        None,
    )

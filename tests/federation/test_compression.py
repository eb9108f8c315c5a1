"""Compressed updates, with error feedback."""

from pathlib import Path

import numpy as np
import pytest
import torch
from federations import flat_file
from harness import difference, final_weights
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from oarlock.federation import compression, flat_files
from oarlock.federation.flat_files import FlatFile
from oarlock.federation.plan import CompressionConfig


@pytest.mark.unit
@settings(max_examples=12)
@given(st.sampled_from(["bf16", "int8", "topk"]), st.sampled_from([1, 300, flat_files.BLOCK + 77]))
def test_what_is_decompressed_and_what_is_still_owed_add_up_to_the_changes(kind, length):
    model = before = flat_file("0/m", w=torch.zeros(length), steps=torch.zeros(1, dtype=torch.int64))
    compressor = compression.DeltaCompressor(
        CompressionConfig(kind=kind, share=0.1), model.specs, ["steps"], upward=True
    )
    changes = torch.randn(3, length, generator=torch.Generator().manual_seed(length))
    for number, change in enumerate(changes, 1):
        after = flat_file(f"{number}/after", w=before.read_full("w") + change, steps=torch.tensor([number]))
        compressed = compressor.compress(before, after, Path(f"{number}/compressed"), Path(str(number - 1)))
        compression.Decompressed(compressor, before, compressed).write_to(Path(f"{number}/m"))
        before = FlatFile(Path(f"{number}/m"))
    owed = load_file(f"3/{compression.RESIDUAL}")["w"]
    torch.testing.assert_close(before.read_full("w") + owed, changes.sum(0), rtol=0, atol=1e-5)
    assert before.read_full("steps").item() == 3
    assert compressed.specs["w"].shape[0] <= {"bf16": 2, "int8": 1.02, "topk": 0.61}[kind] * length + 6


@pytest.mark.slow
def test_compressed_changes_go_both_ways_and_a_restart_changes_nothing(federation):
    def run(folder, *lengths):
        real = federation("a,b", folder=folder)
        for rounds in lengths:
            real.serve(
                "Drawn", rounds=rounds, compress_updates="int8", compress_models="topk", topk_share=0.25
            )
            real.join("a", "Drawn"), real.join("b", "Drawn", set={"site": 1})
            weights = real.finish()
        assert difference(weights, final_weights(f"{folder}-b")) == 0
        return weights, real.rounds()[-1]

    (unbroken, line), (restarted, _) = run("f", 3), run("g", 1, 3)
    assert difference(unbroken, restarted) == 0
    plain = 2 * 4 * 140_000
    assert line["bytes_up"] < plain / 3.8 and line["bytes_down"] < plain / 2.6
    owed = [
        load_file(next(Path().glob(f"{each}/{compression.RESIDUAL}")))["w"]
        for each in ("f/rounds/3", "f-a/*/rounds/3", "f-b/*/rounds/3")
    ]
    due = sum(1.5 * np.random.default_rng(site).normal(0, 0.5, 140_000) for site in (0, 1))
    np.testing.assert_allclose(unbroken["w"] + owed[0] + (owed[1] + owed[2]) / 2, due, atol=1e-4)

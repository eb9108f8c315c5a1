"""Check the table in docs/models.md. To repeat a run's sample, set MODELS_SEED to the seed that it printed."""

import os
import random
import subprocess
from datetime import date
from pathlib import Path

import pytest

import oarlock

# Compiling their loops over experts would double the time of the sample.
MIXTURES = ("Mixtral", "Qwen3-MoE", "DeepSeek-V3", "gpt-oss")


@pytest.fixture
def table():
    """Importing the three libraries takes seconds, which a run that leaves these tests out should not pay."""
    from architectures import table

    return table


def _seed():
    git = subprocess.run(
        ["git", "rev-parse", "--short", "HEAD"], cwd=Path(__file__).parent, capture_output=True
    )
    return os.environ.get("MODELS_SEED") or git.stdout.decode().strip() or str(date.today())


def _wrong(table, places):
    page, outcomes = table.documented(), {place: table.outcome(*place) for place in places}
    return {place: (page[place], *each) for place, each in outcomes.items() if each.cell != page[place]}


@pytest.mark.slow
def test_a_cell_of_each_column_is_as_the_page_says(table):
    assert set(table.documented()) == {(name, column) for name in table.MODELS for column in table.COLUMNS}
    generator, quick = (
        random.Random(seed := _seed()),
        [name for name in table.MODELS if not name.endswith(MIXTURES)],
    )
    places = [
        (generator.choice(quick if each == "compile" else list(table.MODELS)), each) for each in table.COLUMNS
    ]
    print(f"MODELS_SEED={seed}: {places}")
    assert _wrong(table, places) == {}


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_every_cell_is_as_the_page_says(table):
    assert _wrong(table, table.documented()) == {}


@pytest.mark.long
@pytest.mark.parametrize("name", ["transformers Llama", "transformers BERT", "timm EfficientNet"])
def test_inductor_agrees_too_while_lengths_change(table, name):
    outcome = table.outcome(name, "compile", "inductor")
    assert outcome.cell == table.EQUAL, outcome.detail


@pytest.mark.long
def test_segformer_can_be_a_pipeline_once_its_encoder_is_one_block(table, monkeypatch):
    name = "transformers SegFormer"
    monkeypatch.setattr(table.task_class(name), "splits", lambda *_: oarlock.Splits(blocks=["segformer"]))
    outcome = table.outcome(name, "pp")
    assert outcome.cell == table.EQUAL, outcome.detail


@pytest.mark.long
def test_the_built_in_plans_agree_or_are_refused_under_sequence_parallelism(table, monkeypatch):
    monkeypatch.setitem(table.RECIPE, "sequence_parallel", True)
    agreeing = ("BART", "Whisper", "CLIP", "DINOv2", "ModernBERT", "Falcon")
    for name in (*agreeing, "OPT", "ALBERT", "DeBERTa-v2", "wav2vec 2.0"):
        outcome = table.outcome(f"transformers {name}", "tp")
        if name in agreeing:
            assert outcome.cell == table.EQUAL, (name, outcome.detail)
        else:
            assert outcome.detail.endswith("leave out --sequence-parallel"), (name, outcome.detail)

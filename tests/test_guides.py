"""Each guide's files and commands, in its order. CI puts tiny models in place of the hub's; `make long` takes those."""

import csv
import json
import runpy
import shlex
import sys
from pathlib import Path

import chat_models
import manual
import pytest
import torch
from harness import difference, final_weights, lines, on_ranks
from PIL import Image

from oarlock import cli

pytestmark = pytest.mark.slow
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER, IMAGE_MODEL = "distilbert/distilbert-base-uncased", "timm/resnet18.a1_in1k"
FROM_THE_HUB = pytest.mark.parametrize(
    "is_real",
    [False, pytest.param(True, marks=[pytest.mark.long, pytest.mark.timeout(900)])],
    ids=["tiny", "hub"],
)


@pytest.fixture
def follow(in_scratch_folder, monkeypatch, capfd):
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("examples").symlink_to(manual.ROOT / "examples")

    def script(*words):
        monkeypatch.setattr(sys, "argv", list(words))
        runpy.run_path(words[0], run_name="__main__")

    def run(program, *words):
        if program == "python":
            script(*words)
        elif program == "torchrun":
            on_ranks(int(words[1]), lambda: script(*words[2:]))
        else:
            assert program == "oarlock" and cli.run(list(words)) == 0, words

    def follow(page, blocks=slice(None), stand_ins=None):
        """What each command has printed, by its line."""
        manual.write_files(page)
        text, printed = "".join(each.text for each in manual.blocks(page, "sh")[blocks]), {}
        for file in Path().glob("*.yaml"):
            file.write_text(replaced(file.read_text(), stand_ins))
        for line in replaced(text, stand_ins).replace("\\\n", "").splitlines():
            command, _, file = line.partition(" > ")
            run(*shlex.split(command))
            printed[line] = capfd.readouterr()
            if file:
                Path(file).write_text(printed[line].out)
        return printed

    return follow


def replaced(text, stand_ins):
    for name, other in (stand_ins or {}).items():
        text = text.replace(name, other)
    return text


def output_of(start, printed):
    return next("".join(streams) for line, streams in printed.items() if line.startswith(start))


def rows(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def tiny_chat_model():
    chat_models.save(max_position_embeddings=1024)
    return {CHAT_MODEL: "tiny"}


@FROM_THE_HUB
def test_the_chat_guide_gives_a_merged_model(follow, is_real, caplog):
    import transformers

    printed = follow("guides/chat-model.md", stand_ins=None if is_real else tiny_chat_model())
    scores = lines("runs/orders", "val")
    assert scores[-1]["epoch"] == 6 and scores[-1]["loss"] < scores[0]["loss"]
    assert '⟦{"drink": ' in caplog.text
    assert transformers.AutoModelForCausalLM.from_pretrained("merged").dtype == torch.bfloat16
    if is_real:
        answer = output_of("oarlock generate", printed).splitlines()[0]
        assert json.loads(answer) == {"drink": "espresso", "size": "large", "count": 2}


@FROM_THE_HUB
def test_the_classifier_guide_labels_rows_texts_and_images(follow, is_real):
    import transformers

    Path("tickets.csv").write_text("message,team\n" + "row the boat,crew\noars dip and rise,yard\n" * 10)
    for split, count in (("train", 4), ("val", 1)):
        for name, colour in (("cat", "red"), ("dog", "blue")):
            Path("photos", split, name).mkdir(parents=True)
            for index in range(count):
                Image.new("RGB", (32, 32), colour).save(f"photos/{split}/{name}/{index}.png")
    sizes = {"vocab_size": 288, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 1}
    transformers.DistilBertModel(transformers.DistilBertConfig(**sizes)).save_pretrained("tiny")
    chat_models.tokenizer().save_pretrained("tiny")

    printed = follow(
        "guides/classifier.md", stand_ins=None if is_real else {ENCODER: "tiny", IMAGE_MODEL: "logistic"}
    )
    pairs = zip(rows("predictions.csv"), rows("wine.csv"), strict=True)
    assert sum(ours["class"] == theirs["cultivar"] for ours, theirs in pairs) > 170
    [label] = transformers.pipeline("text-classification", "runs/tickets/model")("row the boat")
    assert label["label"] in ("crew", "yard")
    assert [row["class"] in ("cat", "dog") for row in rows("labels.csv")] == [True, True]
    assert "depth" in output_of("oarlock compare", printed) and Path("compare.html").exists()


def test_the_own_model_guide_trains_alike_on_one_rank_and_two(follow):
    # The last block needs a cluster. test_docs.py parses it, and tests/launch/ runs its like.
    printed = follow("guides/own-model.md", slice(-1))
    one, two = lines("runs/one", "val"), lines("runs/two", "val")
    assert [each["loss"] for each in two] == pytest.approx([each["loss"] for each in one[:2]], rel=0.05)
    assert one[1]["accuracy"] > 0.95 and one[-1]["epoch"] == 3
    assert "that is a plain loop's" in output_of("oarlock verify", printed)
    assert "zero=3" in output_of("oarlock plan", printed)


def test_the_spike_guide_finds_the_faulty_sample(follow):
    printed = follow("guides/spike.md")
    warning, table = manual.blocks("guides/spike.md", "text")
    assert warning.text.partition(": loss")[0] in output_of("oarlock train", printed)
    head, first = (line.split() for line in table.text.splitlines()[:2])
    shown = [line.split() for line in output_of("oarlock replay", printed).splitlines()]
    assert shown[shown.index(head) + 1][0] == first[0] == "1234"
    assert lines("runs/fixed", "val")[-1]["loss"] < 0.02 < 1 < lines("runs/spike", "val")[-1]["loss"]


def test_the_study_guides_simulation_gives_a_report(follow):
    # tests/federation/test_study.py follows the rest, in several terminals.
    follow("guides/study.md", slice(1))
    assert max(line["auc"] for line in lines("first", "val")) > 0.8
    assert all(name in Path("first.html").read_text() for name in ("north", "east", "south"))


def test_each_tools_section_of_the_coming_from_guide_learns(follow):
    manual.write_files("guides/chat-model.md")
    runpy.run_path("orders.py")
    printed = follow("guides/coming-from.md", stand_ins=tiny_chat_model())
    assert "differs" in output_of("oarlock convert", printed) and Path("runs/sft/model").is_dir()
    one, two = map(final_weights, sorted(Path("runs").glob("sequential*")))
    assert difference(one, two) < 1e-4
    assert lines("runs/lightning", "val")[-1]["val_accuracy"] > 0.9
    assert lines("runs/trial", "val")[-1]["accuracy"] > 0.8
    assert final_weights("runs/arrays")["w"].tolist() == pytest.approx([1, 2, 3], abs=0.02)

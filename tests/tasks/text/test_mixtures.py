"""`text` and `chat` train a mixture of experts with the balancing loss that its config asks for."""

from pathlib import Path

import pytest
import torch
from chat_models import WORDS, conversations, save, write
from harness import difference, on_ranks, run_engine
from safetensors.torch import load_file
from torch.nn import functional as F

import oarlock
from oarlock import cli
from oarlock.tasks.text.chat.task import Chat
from oarlock.tasks.text.task import Text

pytest.importorskip("transformers")

RECIPE = {"batch_size": 6, "micro_batch_size": 2, "shuffle": False, "precision": "fp64", "steps": 2}
RECIPE |= {"optimizer": "sgd", "lr": 0.1, "schedule": "constant"}
MIXTURE = {"num_local_experts": 11, "router_aux_loss_coef": 0.5}
TASKS = {
    "text": lambda **options: Text("a.txt", model="tiny", context=8, **options),
    "packed": lambda **options: Chat("a.jsonl", "tiny", val_fraction=0, **options),
    "padded": lambda **options: Chat("a.jsonl", "tiny", val_fraction=0, packing=False, **options),
}


@pytest.fixture(autouse=True)
def _data():
    write("a.jsonl", [{"messages": each} for each in conversations(12)])
    Path("a.txt").write_text(" ".join(WORDS[(place * place) % 7] for place in range(200)))


def plain(model, kind, weight):
    """On padded micro-batches, whose balancing loss leaves the padding out, as packing does."""
    task = TASKS["text" if kind == "text" else "padded"]()
    data, optimizer = task.dataset("train"), torch.optim.SGD(model.parameters(), 0.1)
    for start in (0, 6):
        total = count = 0
        for batch in (task.collate([data[at], data[at + 1]]) for at in range(start, start + 6, 2)):
            output, labels = task.forward(model, batch), batch[1 if kind == "text" else "labels"].flatten()
            tokens = (labels >= 0).sum()
            total += F.cross_entropy(output.logits.flatten(0, 1), labels, reduction="sum")
            total, count = total + (weight * output.aux_loss * tokens if weight else 0), count + tokens
        optimizer.zero_grad()
        (total / count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "asks"),
    [
        ("packed", True),
        *(
            pytest.param(*each, marks=pytest.mark.long)
            for each in [("text", True), ("padded", True), ("text", False)]
        ),
    ],
)
def test_a_pretrained_mixture_trains_with_its_balancing_loss(kind, asks):
    expected = plain(save("mixtral", output_router_logits=asks, **MIXTURE).double(), kind, 0.5 * asks)
    layouts = ["ep=2", "pp=2"]
    for weights, reports in on_ranks(
        2, lambda: [run_engine(TASKS[kind](), layout=each, **RECIPE) for each in layouts]
    )[0]:
        assert difference(weights, expected) < 1e-6
        assert ("balancing_loss" in reports[0]) == asks


@pytest.mark.slow
@pytest.mark.long
def test_validation_scores_the_text_alone():
    scores = []
    for asks in (False, True):
        save("mixtral", output_router_logits=asks, **MIXTURE)
        with oarlock.Engine(TASKS["text"](), **RECIPE) as engine:
            scores.append(engine.evaluate())
    assert scores[0].loss == scores[1].loss and scores[1].metrics["balancing_loss"] > 1


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("extra", [[], ["--set", "lora=2", "--precision", "bf16"]], ids=["whole", "lora"])
def test_the_commands_train_verify_export_and_sample_a_mixture(extra, capsys):
    # Its adapters are on the experts too.
    save(
        "qwen3_moe", output_router_logits=True, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8
    )
    task = [
        "text",
        "--data-dir",
        "a.txt",
        "--set",
        "model=tiny",
        "--set",
        "context=8",
        "--layout",
        "ep=2",
        *extra,
    ]
    assert cli.run(["train", *task, "--steps", "2", "--output-dir", "run"]) == 0
    assert cli.run(["export", "run", "out", *(["--merge"] if extra else [])]) == 0
    ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in ("out", "tiny"))
    assert 0 < difference(ours, theirs) < 0.01
    assert cli.run(["generate", "run", "--prompt", "row the"]) == 0
    assert cli.run(["verify", *task, "--batch-size", "4", "--micro-batch-size", "2"]) == 0


@pytest.mark.slow
@pytest.mark.long
def test_mixtral_gets_pefts_usual_adapters():
    save("mixtral", **MIXTURE)
    names = [name for name, _ in TASKS["text"](lora=2).model().named_parameters() if "lora_A" in name]
    assert {name.split(".")[-4] for name in names} == {"q_proj", "v_proj"}

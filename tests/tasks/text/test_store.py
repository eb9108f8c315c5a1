"""Corpora are tokenised once, in any size and form."""

import gzip
import os
import pickle
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from chat_models import WORDS, save, tokenizer, write
from harness import in_background, run_engine
from hypothesis import given
from hypothesis import strategies as st

import oarlock
from oarlock import cli
from oarlock.tasks.text import files, store, tokens
from oarlock.tasks.text.mixing import Mixture
from oarlock.tasks.text.task import Text

PROSE = (
    "".join(f"{' '.join(WORDS[line % 5 :])}\n{' ' * (line % 3)}" + "\n" * (line % 2) for line in range(200))
    + ".\n"
)


def ids(path, **options):
    return Text(path, context=8, val_fraction=0, **options).dataset("train").tokens


@pytest.mark.unit
def test_a_second_start_reads_nothing_until_a_file_changes(monkeypatch):
    Path("a.txt").write_text(PROSE)
    assert bytes(ids("a.txt")) == PROSE.encode()
    with monkeypatch.context() as patch:
        patch.setattr(tokens, "byte_ids", None)
        assert bytes(ids("a.txt")) == PROSE.encode()
    mapped = ids("a.txt")
    assert (
        len(message := pickle.dumps(mapped[5:])) < 1000 and bytes(pickle.loads(message)) == PROSE.encode()[5:]
    )
    os.truncate(mapped.filename, 10)
    assert bytes(ids("a.txt")) == PROSE.encode()
    Path("a.txt").write_text(PROSE.replace(".", "!"))
    assert bytes(ids("a.txt")).endswith(b"!\n")


def test_a_killed_build_goes_on_where_it_was(monkeypatch):
    Path("a.txt").write_text(PROSE)
    corpus = files.corpora(Path("a.txt"), None, None)["train"]
    monkeypatch.setattr(store, "_COMMIT_SECONDS", 0)

    def work(block):
        Path(f"{block}.done").touch()
        return {"tokens": np.full(3, block), "ends": np.array([3])}

    def build(dies_at=None):
        blocks = (os.kill(os.getpid(), signal.SIGKILL) if each == dies_at else each for each in range(300))
        return store.tokenized(corpus, "key", {"tokens": "int32", "ends": "int64"}, blocks, work)

    (killed := in_background(build, 280)).join()
    assert killed.exitcode == -signal.SIGKILL
    Path("5.done").unlink()
    arrays = build()
    assert arrays["tokens"].tolist() == np.arange(300).repeat(3).tolist() and arrays["ends"].tolist() == [
        *range(3, 901, 3)
    ]
    assert not Path("5.done").exists()


def test_pieces_workers_compression_and_ids_all_give_the_same_tokens(monkeypatch):
    save(adds_start=True)
    expected = tokenizer(adds_start=True).encode(PROSE)
    Path("a.txt.gz").write_bytes(gzip.compress(PROSE.encode()))
    np.save("a.npy", expected)
    np.array(expected, "uint16").tofile("a.bin")
    monkeypatch.setattr(files, "PIECE", 500)
    monkeypatch.setattr(tokens, "CHUNK", 100)
    for name in ("a.txt.gz", "a.npy", "a.bin"):
        assert ids(name, model="tiny").tolist() == expected
    assert ids(write("a.jsonl", [{"input_ids": expected}]), model="tiny").tolist() == [*expected, 1]
    with pytest.raises(oarlock.BadInput, match="the model has 256 tokens"):
        ids("a.npy")
    Path("b.txt.gz").write_bytes(Path("a.txt.gz").read_bytes()[:-30])
    with pytest.raises(oarlock.BadInput, match=r"cannot read b\.txt\.gz"):
        ids("b.txt.gz")


@pytest.mark.unit
@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.1, 9)), min_size=2, max_size=4))
def test_a_mixture_keeps_its_shares_and_repeats_nothing_before_it_must(sources):
    sizes, weights = zip(*sources, strict=True)
    mixture, seen = (
        Mixture([[(number, each) for each in range(size)] for number, size in enumerate(sizes)], weights),
        Counter(),
    )
    for epoch in range(3):
        mixture.set_epoch(epoch)
        seen.update(mixture[index] for index in range(len(mixture)))
    for number, size in enumerate(sizes):
        counts = [seen[number, each] for each in range(size)]
        assert (
            max(counts) - min(counts) <= 1
            and abs(sum(counts) / 3 - sum(sizes) * weights[number] / sum(weights)) <= 1
        )


@pytest.mark.unit
def test_a_mix_of_files_trains_and_generates(capfd):
    for name in "ab":
        Path(f"{name}.txt").write_text(name * 799 + "\n")
    data = Text(".", context=8, mix="a.txt:3, b.txt:1", val_fraction=0).dataset("train")
    assert Counter(chr(data[index][0][0]) for index in range(len(data))) == {"a": 150, "b": 50}
    small = "--set context=8 --set layers=1 --set width=8 --steps 30 --lr 0.03 --output-dir run"
    assert cli.run(f"train text --set mix=a.txt:3,b.txt:1 {small}".split()) == 0
    capfd.readouterr()
    assert (
        cli.run(["generate", "run", "--prompt", "bbb", "--max-new-tokens", "9"]) == 0
        and capfd.readouterr().out == "b" * 9 + "\n"
    )


def test_documents_that_are_kept_apart_have_their_own_losses():
    model = save()
    documents = [
        torch.tensor([*tokenizer().encode(each), 1]) for each in ("row the boat", "oars", "dip and rise")
    ]
    write("a.jsonl", [{"input_ids": each.tolist()} for each in documents])
    task = Text(
        "a.jsonl", model="tiny", context=sum(map(len, documents)) - 1, val_fraction=0, separate_documents=True
    )
    losses = [
        torch.nn.functional.cross_entropy(model(each[None]).logits[0, :-1], each[1:], reduction="none")
        for each in documents
    ]
    assert run_engine(task, steps=1)[1][0]["loss"] == pytest.approx(torch.cat(losses).mean().item())

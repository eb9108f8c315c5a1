import os

import counting
import pytest
import torch
from harness import difference, on_ranks, run_engine
from language_models import Language
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.nn import functional as F
from toys import Masked, plain_loop, sgd

import oarlock
from oarlock.comm import host, traceable

EXACT = {"precision": "fp64", "batch_size": 8, "shuffle": False, "lr": 0.1}


class GroupedAttention(nn.Module):
    """Four query heads and two key heads in one fused layer, with a norm that all heads share."""

    def __init__(self):
        super().__init__()
        self.n_heads, self.n_kv_heads = 4, 2
        self.qkv, self.norm, self.out = nn.Linear(2, 24), nn.RMSNorm(3), nn.Linear(12, 4)

    def forward(self, x):
        heads = self.qkv(x.view(-1, 3, 2)).unflatten(-1, (-1, 3)).transpose(1, 2)
        query, key, value = heads.split([self.n_heads, self.n_kv_heads, self.n_kv_heads], dim=1)
        mixed = F.scaled_dot_product_attention(self.norm(query), key, value, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2)).flatten(1)


def with_rules(rules, model=None):
    class Task(Masked):
        def model(self):
            return model() if model else super().model()

        def splits(self, model):
            return oarlock.Splits(tensor=rules)

    return Task()


class Decayed(Language):
    def forward(self, model, batch):
        return model(batch["ids"]) + model.blocks[0].mlp.up.weight.square().sum()


def test_rules_from_the_task_give_the_plain_result():
    tasks = [
        with_rules({"qkv": "column:2,1,1", "norm": "partial", "out": "row"}, GroupedAttention),
        with_rules({"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}),
        with_rules({"0": "head", "1.up": "colwise", "1.down": "rowwise", "4": "row-whole"}),
    ]
    results = on_ranks(2, lambda: [run_engine(task, layout="tp=2", **EXACT)[0] for task in tasks])[0]
    for task, weights in zip(tasks, results, strict=True):
        assert difference(weights, plain_loop(task, 8, 1, sgd())[0]) < 1e-9


def test_a_rank_holds_a_slice_and_ties_are_kept():
    def work():
        with oarlock.Engine(Language(), layout="tp=2") as engine:
            model = engine.model
            return (
                model.head.weight is model.tokens.weight,
                len(model.tokens.weight),
                len(model.blocks[0].attention.qkv.weight),
            )

    assert on_ranks(2, work) == [(True, 19, 24), (True, 18, 24)]


@pytest.mark.parametrize(
    ("task", "settings", "complaint"),
    [
        (
            Language(),
            {"layout": "tp=3"},
            r"tp=3 does not divide the 4 heads of blocks\.0\.attention\.qkv; use tp=2 or 4",
        ),
        (
            Language("llama"),
            {"layout": "tp=4"},
            r"the 2 heads of model\.layers\.0\.self_attn\.k_proj; use tp=2",
        ),
        (Masked(), {"layout": "tp=2"}, r"no rules for splitting Sequential.*zero=3"),
        (with_rules({"1.upp": "column"}), {"layout": "tp=2"}, r"did you mean 1\.up"),
        (with_rules({"1.up": "diagonal"}), {"layout": "tp=2"}, "the rules are column, row"),
        (with_rules({"1.norm": "row"}), {"layout": "tp=2"}, "it is a LayerNorm"),
        (with_rules({"1.up": "column"}), {"layout": "tp=2"}, r"1\.up has no such partner"),
        (
            with_rules({"*.up": "column", "*.down": "row"}),
            {"layout": "tp=2", "sequence_parallel": True},
            "batch x sequence",
        ),
        (
            with_rules({"qkv": "column:2,1,1", "out": "row"}, GroupedAttention),
            {"layout": "tp=2"},
            r"norm\.weight acts on a slice of the output of qkv.*partial",
        ),
        (
            with_rules({"1.up": "column", "1.down": "row", "2.up": "column", "2.down": "head"}),
            {"layout": "tp=2"},
            r"2\.down gets a slice of the output of 2\.up",
        ),
        (with_rules({"0": "column", "4": "row"}), {"layout": "tp=2"}, "the code after 0 fails on a slice"),
        (Decayed(), {"layout": "tp=2"}, r"up\.weight is read outside its layer"),
        (Masked(), {"layout": "dp=2,tp=2", "nproc": 2}, "needs 4 ranks, and there are 2; use --nproc 4"),
        (Masked(), {"layout": "zero=3,shard=2", "nproc": 3}, "shard=2 does not divide dp=3"),
        (Masked(), {"layout": "tensor=2"}, "no axis tensor"),
        (Masked(), {"layout": "zero=4"}, "0, 1, 2 or 3"),
        (Masked(), {"layout": "tp=2,tp=2"}, "twice"),
        (Masked(), {"sequence_parallel": True}, "needs tp=2"),
        (Masked(), {"pipeline_schedule": "gpipe"}, "needs pp=2"),
        (Masked(), {"stages_per_rank": 2}, "needs --pipeline-schedule interleaved"),
        (Masked(), {"offload": "parameters", "layout": "zero=1", "nproc": 2}, "needs zero=2"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(task, settings, complaint):
    with pytest.raises(oarlock.BadInput, match=complaint):
        oarlock.train(task, **settings)


@pytest.mark.long
def test_a_tensor_group_may_span_hosts_with_a_remark(monkeypatch, capfd):
    monkeypatch.setattr(host, "identity", lambda: str(int(os.environ.get("RANK", 0)) // 2))
    task = Language(samples=8, layers=1)
    weights = on_ranks(4, lambda: run_engine(task, layout="tp=4", sequence_parallel=True, **EXACT)[0])[0]
    assert difference(weights, plain_loop(task, 8, 1, sgd())[0]) < 1e-9
    assert "tp=4 reaches across hosts" in capfd.readouterr().err


def test_a_token_beyond_the_vocabulary_fails_as_in_one_process():
    def work():
        with oarlock.Engine(Language(), layout="tp=2") as engine:
            engine.model(torch.tensor([[37]]))

    with pytest.raises(oarlock.TrainingFailed, match="IndexError"):
        on_ranks(2, work)


class Gated(nn.Module):
    def __init__(self, changes_input):
        super().__init__()
        self.first, self.gate, self.up, self.down = (nn.Linear(4, 4) for _ in range(4))
        self.changes_input = changes_input

    def forward(self, x):
        hidden = self.first(x)
        gate = self.gate(hidden).detach() if self.changes_input else self.gate(hidden)
        return self.down(gate * self.up(hidden.mul_(2) if self.changes_input else hidden))


@pytest.mark.parametrize("changes_input", [False, True])
def test_layers_that_read_one_tensor_sum_its_gradient_once_whoever_else_holds_it(changes_input, monkeypatch):
    class Task(oarlock.Task):
        def model(self):
            return Gated(changes_input)

        def dataset(self, split):
            return torch.utils.data.TensorDataset(torch.randn(8, 3, 4)) if split == "train" else None

        def loss(self, output, batch):
            return output.square().mean()

        def splits(self, model):
            return oarlock.Splits(tensor={"gate": "column", "up": "column", "down": "row"})

    def work():
        held, sums, linear, summed = [], [], F.linear, traceable.all_reduce
        # As a debugger, the watchdog's look at a frame, or a late collection may do on one rank alone.
        if os.environ["RANK"] == "0":
            monkeypatch.setattr(F, "linear", lambda *inputs: held.append(inputs) or linear(*inputs))
        monkeypatch.setattr(traceable, "all_reduce", lambda *inputs: sums.append(1) or summed(*inputs))
        return run_engine(Task(), layout="tp=2", **EXACT)[0], len(sums)

    expected = run_engine(Task(), **EXACT)[0]
    for weights, sums in on_ranks(2, work):
        assert difference(weights, expected) < 1e-12 and sums == 2


@pytest.mark.long
def test_a_compiled_block_may_change_the_input_of_its_column_layers_in_place():
    class Task(oarlock.Task):
        def model(self):
            return nn.Sequential(Gated(changes_input=True), Gated(changes_input=True))

        def dataset(self, split):
            return torch.utils.data.TensorDataset(torch.randn(16, 3, 4)) if split == "train" else None

        def loss(self, output, batch):
            return output.square().mean()

        def splits(self, model):
            return oarlock.Splits(tensor={"*.gate": "column", "*.up": "column", "*.down": "row"})

    def work():
        with counting.graphs() as graphs:
            return run_engine(Task(), layout="tp=2", compile=True, **EXACT)[0], graphs.runs_with("linear")

    weights, runs = on_ranks(2, work)[0]
    # Only the second block's input has a gradient.
    assert difference(weights, run_engine(Task(), **EXACT)[0]) < 1e-12 and runs == [1, 1]

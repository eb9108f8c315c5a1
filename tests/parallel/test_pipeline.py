import itertools

import pytest
import torch
from harness import difference, on_ranks, run_engine
from hypothesis import given, settings
from hypothesis import strategies as st
from language_models import Language
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from toys import Block, Contrastive, Masked, Regression, plain_loop, sgd

import oarlock
from oarlock.parallel.pipeline import schedules, stages

EXACT = {"precision": "fp64", "batch_size": 8, "micro_batch_size": 2, "shuffle": False, "lr": 0.1}


@pytest.mark.unit
@settings(max_examples=300)
@given(st.integers(2, 6), st.integers(1, 4), st.integers(0, 20), st.booleans())
def test_every_schedule_finishes_with_messages_taken_in_the_order_sent(ranks, per_rank, micro_batches, gpipe):
    todo = [schedules.actions(rank, ranks, per_rank, micro_batches, gpipe) for rank in range(ranks)]
    last, done, queues = (
        ranks * per_rank - 1,
        set(),
        {(rank, back): [] for rank in range(ranks) for back in (0, 1)},
    )
    while any(todo):
        before = len(done)
        for rank, actions in enumerate(todo):
            while actions:
                backward, stage, micro = action = actions[0]
                if stage != (last if backward else 0):
                    if not queues[rank, backward]:
                        break
                    assert queues[rank, backward].pop(0) == (stage, micro)
                assert stage % ranks == rank and (not backward or (False, stage, micro) in done)
                if 0 <= (following := stage - 1 if backward else stage + 1) <= last:
                    queues[following % ranks, backward].append((following, micro))
                done.add(action)
                actions.pop(0)
        assert len(done) > before, "deadlock"
    assert len(done) == 2 * (last + 1) * micro_batches


@pytest.mark.unit
@pytest.mark.parametrize(
    ("micro_batches", "gpipe", "most_held"), [(16, False, 4), (16, True, 16), (3, False, 3)]
)
def test_1f1b_holds_few_micro_batches_and_too_few_select_gpipe(micro_batches, gpipe, most_held):
    first, last = (schedules.actions(rank, 4, 1, micro_batches, gpipe) for rank in (0, 3))
    assert max(itertools.accumulate(-1 if action.backward else 1 for action in first)) == most_held
    assert last[1].backward == (most_held == 4)


@pytest.mark.unit
@given(st.lists(st.integers(0, 99), min_size=4, max_size=8), st.integers(2, 4))
def test_stages_are_as_balanced_as_they_can_be(costs, count):
    def dearest(starts):
        return max(sum(costs[start:stop]) for start, stop in itertools.pairwise([*starts, len(costs)]))

    possible = range(1, len(costs))
    best = min(dearest((0, *cuts)) for cuts in itertools.combinations(possible, count - 1))
    assert dearest(stages.balanced(costs, possible, count)) == best


def first_modules(task, **options):
    with oarlock.Engine(task, layout="pp=2", **options) as engine:
        held = [name for name, parameter in engine.model.named_parameters() if parameter.numel()]
        return [stage.first for stage in engine._trainer.model.pipeline.stages], held


def test_a_rank_holds_its_stage_only_and_tied_weights_are_on_both():
    (starts, first), (_, second) = on_ranks(2, lambda: first_modules(Language()))
    assert starts == ["tokens", "blocks.2"]
    assert set(first) & set(second) == {"tokens.weight"}
    assert "blocks.1.mlp.up.weight" in first and "blocks.2.mlp.up.weight" in second


@pytest.mark.parametrize(
    "given_stages", [["blocks.3"], ["tokens", "blocks.3"], [["tokens", "blocks.0"], ["blocks.3", "head"]]]
)
def test_stages_can_be_given_by_hand(given_stages):
    class Task(Language):
        def splits(self, model):
            return oarlock.Splits(stages=given_stages)

    (starts, _), weights = on_ranks(
        2, lambda: (first_modules(Task()), run_engine(Task(), layout="pp=2", **EXACT)[0])
    )[0]
    assert starts == ["tokens", "blocks.3"]
    assert difference(weights, plain_loop(Task(), 8, 1, sgd())[0]) < 1e-9


class Residual(Regression):
    def model(self):
        from torchvision.models.resnet import BasicBlock, ResNet

        return ResNet(BasicBlock, [2, 1, 1, 1], num_classes=3)

    def dataset(self, split):
        generator = torch.Generator().manual_seed(0)
        return TensorDataset(torch.randn(11, 3, 40, 40, generator=generator), torch.arange(11) % 3)

    def loss(self, output, batch):
        return F.cross_entropy(output, batch[1])


@pytest.mark.slow
def test_a_resnet_is_cut_by_cost_and_keeps_its_batch_norm_statistics():
    options = EXACT | {"micro_batch_size": 3, "lr": 0.001}
    expected, _ = run_engine(Residual(), **options)
    (starts, _), weights = on_ranks(
        2, lambda: (first_modules(Residual()), run_engine(Residual(), layout="pp=2", **options)[0])
    )[0]
    # By parameters, the last block alone would be a stage.
    assert starts[1] in ("layer2.0", "layer3.0")
    assert difference(weights, expected) < 1e-9


class Awkward(nn.Module):
    """Weights outside any layer, a weight read by its parent, two tensors between blocks, and a skip."""

    class Pair(Block):
        def forward(self, x, carried):
            return super().forward(x) + carried, 0.5 * x

    def __init__(self):
        super().__init__()
        self.last, self.first, self.unused = nn.Linear(6, 12), nn.Linear(6, 8), nn.Linear(1, 1)
        self.blocks = nn.ModuleList(self.Pair(8) for _ in range(4))
        self.offset, self.scale = nn.Parameter(torch.randn(8)), nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        hidden = carried = self.first(x).relu_() + self.offset
        for block in self.blocks:
            hidden, carried = block(hidden, carried)
        return self.last(hidden @ self.first.weight) * self.scale


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(size, 12) for size in (6, 12, 12, 12))

    def forward(self, x):
        early = self.layers[0](x)
        return self.layers[3](self.layers[2](self.layers[1](early))) + early.detach().sign()


def task_of(model, **splits):
    class Task(Masked):
        def model(self):
            return model()

        def splits(self, model):
            return oarlock.Splits(**splits)

    return Task()


@pytest.mark.slow
def test_any_model_that_calls_its_modules_in_order_can_be_a_pipeline():
    cases = [
        (task_of(Awkward), "pp=2,zero=1"),
        (task_of(Awkward), "pp=2,zero=3"),
        (task_of(Awkward), "pp=4"),
        (task_of(Skipping), "dp=4"),
    ]
    results = on_ranks(4, lambda: [run_engine(task, layout=layout, **EXACT)[0] for task, layout in cases])[0]
    for (task, layout), weights in zip(cases, results, strict=True):
        assert difference(weights, plain_loop(task, 8, 1, sgd())[0]) < 1e-9, layout


def test_torchs_encoder_with_a_padding_mask_is_scored_in_a_pipeline():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)

        def forward(self, x):
            padding = (torch.arange(3) == 2).expand(len(x), 3)
            return self.encoder(x.repeat(1, 2).view(-1, 3, 4), src_key_padding_mask=padding).flatten(1)

    def score(**layout):
        with oarlock.Engine(task_of(Encoder), **EXACT | layout) as engine:
            return engine.evaluate().loss

    assert on_ranks(2, lambda: score(layout="pp=2"))[0] == pytest.approx(score(), rel=1e-9)


def test_a_gather_in_the_loss_keeps_idle_pipelines_in_step():
    class Task(Contrastive):
        def model(self):
            return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 4))

    options = EXACT | {"batch_size": 6, "micro_batch_size": 3}
    weights, _ = on_ranks(4, lambda: run_engine(Task(14), layout="pp=2", **options))[0]
    assert difference(weights, plain_loop(Task(14), 6, 1, sgd())[0]) < 1e-9


class Unusual(nn.Module):
    """Does one thing that stubs for other stages' blocks could get wrong."""

    class Storing(Block):
        def forward(self, x):
            self.aux = x.square().mean()
            return super().forward(x)

    def __init__(self, what):
        super().__init__()
        self.what, self.blocks = what, nn.ModuleList(self.Storing(6, 0.1) for _ in range(4))
        self.register_buffer("mean", torch.zeros(6))
        for block in self.blocks:
            block.aux = 0

    def forward(self, x):
        noise = []
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.what == "recomputes" else block(x)
            noise.append(torch.rand(()))
        if self.what == "averages":
            self.mean.data.lerp_(x.detach().mean(0), 0.1)
        if self.what == "assigns":
            self.mean = x.detach().mean(0)
        aux = sum(block.aux for block in self.blocks) if self.what == "reads aux" else 0
        return x.repeat(1, 2) * (sum(noise) + aux)


def test_draws_between_blocks_are_the_same_on_every_stage():
    task = task_of(lambda: Unusual("draws"))
    weights, _ = on_ranks(2, lambda: run_engine(task, layout="pp=2", **EXACT))[0]
    assert difference(weights, run_engine(task, **EXACT)[0]) < 1e-9


def test_an_uneven_pipeline_says_why(capfd):
    task = task_of(lambda: nn.Sequential(nn.Linear(6, 6), Block(6), Skipping()), blocks=["2"], stages=["1"])
    on_ranks(2, lambda: first_modules(task))
    assert "the stage that begins at 1 has 9" in capfd.readouterr().err


class OwnForward(Masked):
    def forward(self, model, batch):
        return model(batch[0])


@pytest.mark.parametrize(
    ("task", "complaint"),
    [
        (
            task_of(Skipping, stages=["layers.2"]),
            r"begin at layers\.2, because the output also needs the output of layers\.0",
        ),
        (task_of(Skipping), r"cut into 1 at most.*zero=3"),
        (task_of(Awkward, stages=["blocks.1", "blocks.2"]), "gives 3 stages, and the layout needs 2"),
        (task_of(Awkward, stages=["block.1"]), r"did you mean blocks\.1"),
        (task_of(lambda: Unusual("recomputes")), r"through checkpoint\(\); --activation-checkpointing"),
        (task_of(lambda: Unusual("reads aux")), r"the output also needs the output of blocks\.0"),
        (task_of(lambda: Unusual("averages")), "changes mean outside any block"),
        (task_of(lambda: Unusual("assigns")), "changes mean outside any block"),
        (Language("llama", output_hidden_states=True), "output_hidden_states collects from every layer"),
        (Regression(), "zero=3"),
        (OwnForward(), r"own forward\(\)"),
    ],
)
def test_a_pipeline_that_cannot_work_is_refused_before_training(task, complaint):
    with pytest.raises(oarlock.BadInput, match=complaint):
        oarlock.train(task, layout="pp=2")


def test_a_pipeline_refuses_the_parts_of_a_step():
    def work():
        with oarlock.Engine(Masked(), layout="pp=2") as engine:
            for call in (
                engine.update,
                lambda: engine.backward(torch.ones(())),
                lambda: engine.model(torch.ones(1, 6)),
            ):
                with pytest.raises(oarlock.BadInput, match=r"engine\.step\(batch\)"):
                    call()

    on_ranks(2, work)

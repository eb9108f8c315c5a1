"""--compile: exact counts of graphs on models of 12 blocks, and the results of eager code."""

import random
import time

import counting
import numpy as np
import pytest
import torch
from harness import difference, on_ranks, run_engine, weights_of
from language_models import CheckpointsItself, Deep, Language
from torch import nn
from torch.nn import functional as F
from toys import Block, Masked, plain_loop, sgd

import oarlock

BLOCKS, ATTENTION = 12, "scaled_dot_product_attention"
RECIPE = {"lr": 0.1, "batch_size": 4, "micro_batch_size": 2, "shuffle": False, "precision": "fp64"}
RECOMPUTED = {"activation_checkpointing": True}


def counted(task, backend="aot_eager", **settings):
    with counting.graphs(backend) as graphs:
        weights, _ = run_engine(task, compile=True, **RECIPE | settings)
    counts = {name: graphs.runs_with(name) for name in (ATTENTION, "linear", "cross_entropy")}
    return weights, counts | {"breaks": graphs.breaks}


def plain_weights(task):
    return plain_loop(task, RECIPE["batch_size"], 1, sgd())[0]


@pytest.mark.parametrize(
    ("ranks", "settings", "block_runs"),
    [
        # Of a rank's micro-batches, the first is eager.
        (1, {}, 3 * BLOCKS),
        (1, RECOMPUTED, 2 * 3 * BLOCKS),
        pytest.param(2, {"layout": "zero=3"}, BLOCKS, marks=pytest.mark.long),
        pytest.param(2, {"layout": "zero=3"} | RECOMPUTED, 2 * BLOCKS, marks=pytest.mark.oldest),
        pytest.param(2, {"layout": "pp=2"} | RECOMPUTED, 3 * BLOCKS, marks=pytest.mark.long),
    ],
    ids=str,
)
@pytest.mark.slow
def test_equal_blocks_share_one_graph_and_the_head_and_the_loss_have_theirs(ranks, settings, block_runs):
    results = on_ranks(ranks, lambda: counted(Deep(), **settings))
    passes = 3 if ranks == 1 or "pp" in settings.get("layout", "") else 1
    assert results[-1][1] == {
        ATTENTION: [block_runs],
        "linear": [block_runs, passes],
        "cross_entropy": [passes],
        "breaks": 0,
    }
    assert results[0][1][ATTENTION] == [block_runs]
    assert difference(results[0][0], plain_weights(Deep())) < 1e-12


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("llama", {"layout": "zero=3"}, marks=pytest.mark.oldest),
        ("llama", {"layout": "pp=2"} | RECOMPUTED),
        pytest.param("gpt2", {"layout": "zero=2"}, marks=pytest.mark.long),
        pytest.param("qwen3", {"layout": "zero=3"} | RECOMPUTED, marks=pytest.mark.long),
    ],
    ids=str,
)
@pytest.mark.slow
def test_hugging_face_layers_share_one_graph(family, settings):
    expected = plain_weights(Deep(family))
    for weights, counts in on_ranks(2, lambda: counted(Deep(family), **settings)):
        assert (len(counts[ATTENTION]), counts["breaks"]) == (1, 0)
        assert counts[ATTENTION][0] >= BLOCKS
        assert difference(weights, expected) < 1e-7


@pytest.mark.oldest
@pytest.mark.slow
def test_eight_lengths_cost_one_more_graph_even_where_forward_and_recomputation_interleave():
    task = Deep(lengths=[length for length in (9, 5, 12, 7, 4, 13, 6, 10) for _ in range(2)])
    weights, counts = on_ranks(2, lambda: counted(task, layout="pp=2", **RECOMPUTED))[-1]
    assert len(counts[ATTENTION]) <= 2 and len(counts["cross_entropy"]) <= 2
    assert sum(counts[ATTENTION]) == 7 * BLOCKS
    assert difference(weights, plain_weights(task)) < 1e-12


class Unequal(Masked):
    """Blocks of one class and shape that must not take each other's graph."""

    def model(self):
        model = nn.Sequential(
            nn.Linear(6, 8), *(Scaled(scale) for scale in (1, 1, 2, 1, 1)), nn.Linear(8, 12)
        )
        model[2].up.register_forward_hook(lambda _, _inputs, output: -output)
        model[4].norm.eps = 0.5
        return model


class Scaled(Block):
    def __init__(self, scale):
        super().__init__(8)
        self.scale = scale

    def forward(self, x):
        return super().forward(x) / self.scale


@pytest.mark.slow
def test_a_block_with_another_hook_or_attribute_keeps_its_own_behaviour():
    def work():
        return [counted(Unequal(16), "eager", layout=layout)[0] for layout in ("dp=2", "zero=3")]

    for weights in on_ranks(2, work)[0]:
        assert difference(weights, plain_weights(Unequal(16))) < 1e-12


class Drawing(nn.Module):
    """Draws in each way that a compiler might do otherwise."""

    def __init__(self, host):
        super().__init__()
        self.linear, self.convolution, self.host = nn.Linear(8, 8), nn.Conv2d(2, 2, 1), host

    def forward(self, x):
        x = x + F.dropout(self.linear(x).t(), 0.3, self.training).t()
        x = x + F.dropout(self.convolution(x.reshape(-1, 2, 2, 2)), 0.3, self.training).flatten(1)
        heads = x.view(-1, 1, 4, 2)
        x = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3 * self.training).flatten(1)
        # Inductor has a pattern for attention that is written out.
        query, key, value = x.view(-1, 1, 4, 2), 2 * x.view(-1, 1, 4, 2), heads
        scores = torch.matmul(query, key.transpose(-2, -1)).div(2.0).softmax(dim=-1)
        x = F.dropout(scores, 0.3, self.training).matmul(value).flatten(1)
        x = x * (torch.rand(len(x), 1) < 0.8) + 0.1 * torch.randn_like(x)
        return x + np.random.rand() - random.random() if self.host else x


class Draws(Masked):
    def __init__(self, shape):
        super().__init__(16)
        self.shape = shape

    def model(self):
        if self.shape == "no blocks":
            return nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.3), nn.Linear(8, 12), nn.Dropout(0.3))
        blocks = [Drawing(host=self.shape == "NumPy") for _ in range(2)]
        return nn.Sequential(nn.Linear(6, 8), *blocks, nn.Dropout(0.3), nn.Linear(8, 12))

    def loss(self, output, batch):
        return super().loss(output + 0.1 * torch.randn_like(output), batch)


@pytest.mark.parametrize(
    ("shape", "backend"),
    [
        ("NumPy", "aot_eager"),
        ("no blocks", "aot_eager"),
        pytest.param("blocks", "inductor", marks=pytest.mark.oldest),
        pytest.param("no blocks", "inductor", marks=pytest.mark.long),
    ],
)
@pytest.mark.slow
def test_compiled_code_draws_the_eager_masks_so_a_resume_changes_nothing(shape, backend, monkeypatch):
    monkeypatch.setattr("oarlock.parallel.compile.BACKEND", backend)

    def work():
        torch._dynamo.utils.counters.clear()
        straight = run_engine(Draws(shape), compile=True, **RECIPE)[0]
        with oarlock.Engine(Draws(shape), compile=True, output_dir="run", steps=2, **RECIPE) as engine:
            for batch in engine.batches():
                engine.step(batch)
            engine.save()
        resumed = run_engine(Draws(shape), compile=True, output_dir="run", resume=True, steps=4, **RECIPE)[0]
        return straight, resumed, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    straight, resumed, graphs = on_ranks(2, work)[0]
    eager = run_engine(Draws(shape), **RECIPE)[0]
    assert graphs and difference(straight, eager) < 1e-12 and difference(resumed, eager) < 1e-12


class Plain(Masked):
    def model(self):
        first, second = (nn.Dropout(each) if each else nn.Tanh() for each in self.dropout)
        return nn.Sequential(nn.Linear(6, 8), first, nn.Linear(8, 8), second, nn.Linear(8, 12))

    def loss(self, output, batch):
        return super().loss(output + 0.1 * torch.randn_like(output), batch)


@pytest.mark.oldest
@pytest.mark.parametrize(("dropout", "parts"), [((0, 0), 1), ((0, 0.3), 1), ((0.3, 0.3), 2)])
@pytest.mark.slow
def test_a_model_without_blocks_is_cut_only_between_dropouts(dropout, parts):
    weights, counts = counted(Plain(8, dropout))
    assert (counts["linear"], counts["breaks"]) == ([3] * parts, 0)
    assert difference(weights, run_engine(Plain(8, dropout), **RECIPE)[0]) < 1e-12


@pytest.mark.slow
def test_a_model_without_blocks_takes_any_number_of_samples():
    task, sizes = Plain(18, (0.3, 0.3)), {"batch_size": 7, "micro_batch_size": 6}
    assert difference(counted(task, **sizes)[0], run_engine(task, **RECIPE | sizes)[0]) < 1e-12


class ReadsTheHead(Language):
    def forward(self, model, batch):
        return model(batch["ids"]), model.head.weight

    def loss(self, output, batch):
        total, count = (mean := super().loss(output[0], batch)).total, mean.count
        return oarlock.Mean(total + output[1].square().sum(), count)

    def metrics(self, output, batch):
        return {}


def test_a_loss_that_reads_a_sharded_weight_gets_all_of_it_and_runs_eagerly(capfd):
    weights = on_ranks(2, lambda: counted(ReadsTheHead(), layout="tp=2")[0])[0]
    assert difference(weights, run_engine(ReadsTheHead(), **RECIPE)[0]) < 1e-5
    assert "--compile is off" in capfd.readouterr().err


def test_a_failing_compiler_is_reported_with_the_way_out(monkeypatch):
    def failing(graph, inputs):
        raise OSError("no space left")

    monkeypatch.setattr("oarlock.parallel.compile.BACKEND", failing)
    with pytest.raises(
        oarlock.TrainingFailed, match=r"(?s)failed on Block.*no space left.*leave out --compile"
    ):
        run_engine(Masked(), compile=True, **RECIPE)


def test_without_a_cpp_compiler_the_run_is_refused_before_it_takes_the_folder(monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("/nonexistent",))
    with pytest.raises(oarlock.BadInput, match="install g"):
        oarlock.train(Masked(), compile=True, output_dir="run")
    assert oarlock.train(Masked(), output_dir="run").steps == 1


class Penalised(Masked):
    """A gradient penalty differentiates the model's backward pass."""

    def forward(self, model, batch):
        output = model(inputs := batch[0].requires_grad_())
        return output, torch.autograd.grad(output.sum(), inputs, create_graph=True)[0]

    def loss(self, output, batch):
        mean = super().loss(output[0], batch)
        return oarlock.Mean(mean.total + output[1].square().sum(), mean.count)

    def metrics(self, output, batch):
        return {}


def test_a_gradient_penalty_trains_eagerly_and_says_so(capsys):
    assert difference(counted(Penalised(8))[0], plain_weights(Penalised(8))) < 1e-12
    assert "--compile is off" in capsys.readouterr().err


def test_a_loop_of_the_users_own_is_compiled_after_its_first_step():
    task = Deep()
    with counting.graphs() as graphs, oarlock.Engine(task, compile=True, **RECIPE | RECOMPUTED) as engine:
        for batch in engine.batches():
            # Both forward passes come first, and each must be recomputed as it ran.
            for loss in [task.loss(engine.model(each["ids"]), each) for each in batch.micro_batches()]:
                engine.backward(loss)
            engine.update()
        weights = weights_of(engine)
    assert graphs.runs_with(ATTENTION) == [2 * 2 * BLOCKS]
    assert difference(weights, plain_weights(task)) < 1e-12


@pytest.mark.slow
def test_decoding_by_hand_between_compiled_steps_gets_its_cache():
    with counting.graphs("eager"), oarlock.Engine(Deep("llama"), compile=True, **RECIPE) as engine:
        engine.step(next(engine.batches()))
        with torch.no_grad():
            assert engine.model(torch.tensor([[3, 4, 5]])).past_key_values.get_seq_length() == 3


class CallsTheModel(Plain):
    def forward(self, model, batch):
        return model

    def loss(self, model, batch):
        return Masked.loss(self, model(batch[0]) + model(batch[0]), batch)

    def metrics(self, output, batch):
        return {}


def test_a_loss_that_calls_the_model_twice_gets_the_eager_masks():
    task = CallsTheModel(8, (0.3, 0.3))
    assert difference(counted(task, "eager")[0], run_engine(task, **RECIPE)[0]) < 1e-12


class ScalarLoss(Masked):
    def loss(self, output, batch):
        return F.cross_entropy(output.view(-1, 3), batch[1].flatten()) / 2


@pytest.mark.oldest
def test_a_scalar_loss_is_one_graph_and_is_weighted_by_its_labels():
    weights, counts = counted(ScalarLoss(8), "eager")
    assert (counts["cross_entropy"], counts["breaks"]) == ([3], 0)
    assert difference(weights, plain_weights(ScalarLoss(8))) < 1e-12


class RandomWeight(Masked):
    def loss(self, output, batch):
        return F.cross_entropy(output, batch[1][:, 0]) * random.uniform(0.5, 1)


def test_a_value_from_pythons_generator_never_reaches_the_compiler():
    weights, counts = counted(RandomWeight(8))
    assert counts["cross_entropy"] == []
    assert difference(weights, run_engine(RandomWeight(8), **RECIPE)[0]) < 1e-12


@pytest.mark.slow
def test_compiling_for_longer_than_the_timeout_is_no_hang(monkeypatch):
    def slow_backend(graph, inputs):
        time.sleep(3 * (oarlock.comm.rank() == 1 and "cross_entropy" in graph.code))
        return graph

    monkeypatch.setattr("oarlock.parallel.compile.BACKEND", slow_backend)
    reports = on_ranks(2, lambda: run_engine(Masked(8), compile=True, timeout=2, **RECIPE)[1])
    assert [len(each) for each in reports] == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [pytest.param("dp=2", marks=pytest.mark.long), "zero=3"])
def test_hugging_faces_own_recomputation_shares_one_graph_too(layout):
    weights, counts = on_ranks(2, lambda: counted(CheckpointsItself("llama"), layout=layout))[0]
    assert (counts[ATTENTION], counts["breaks"]) == ([2 * BLOCKS], 0)
    assert difference(weights, plain_weights(Deep("llama"))) < 1e-7

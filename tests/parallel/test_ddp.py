"""The result depends on the seed, the batch and the micro-batch, and never on the ranks."""

import time

import pytest
import torch
from harness import difference, final_weights, lines, on_ranks, run_engine, weights_of
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from toys import (
    Block,
    Branches,
    Contrastive,
    DenseBranches,
    Masked,
    Noisy,
    Regression,
    plain_loop,
    sgd,
    tensors,
)

import oarlock

EXACT = {"precision": "fp64", "batch_size": 10, "micro_batch_size": 3, "epochs": 2}
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}


@pytest.mark.oldest
def test_one_two_and_three_ranks_agree_with_every_source_of_drift():
    settings = EXACT | {
        "optimizer": "adamw",
        "lr": 0.01,
        "clip_norm": 0.5,
        "schedule": "cosine",
        "print_freq": 1,
    }
    runs = [oarlock.train(Noisy(), nproc=nproc, workers=nproc - 1, **settings) for nproc in (1, 2, 3)]
    for run in runs[1:]:
        assert difference(final_weights(run.output_dir), final_weights(runs[0].output_dir)) < 1e-9
        for ours, theirs in zip(lines(run.output_dir), lines(runs[0].output_dir), strict=True):
            assert (ours["step"], ours["samples"]) == (theirs["step"], theirs["samples"])
            assert (ours["loss"], ours["accuracy"]) == pytest.approx((theirs["loss"], theirs["accuracy"]))
    assert final_weights(runs[0].output_dir)["1.norm.num_batches_tracked"] == 6


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_weights_losses_and_norms_match_a_plain_loop(ranks):
    cases = [
        ({**SGD, "clip_norm": 0.3}, sgd(**SGD)),
        ({**SGD, "shared_memory": False, "nesterov": True}, sgd(**SGD, nesterov=True)),
        ({**SGD, "bucket_mb": 1e-4, "activation_checkpointing": True}, sgd(**SGD)),
        ({**SGD, "precision": "fp32"}, sgd(**SGD)),
        (
            {"optimizer": "adam", "weight_decay": 0.1},
            lambda m: torch.optim.Adam(m.parameters(), weight_decay=0.1),
        ),
        ({"optimizer": "adamw"}, lambda m: torch.optim.AdamW(m.parameters())),
    ]
    results = on_ranks(
        ranks, lambda: [run_engine(Masked(), shuffle=False, **EXACT | case) for case, _ in cases]
    )
    for place, (case, optimizer) in enumerate(cases):
        dtype, bound = (torch.float32, 1e-5) if "precision" in case else (torch.float64, 1e-9)
        expected, steps = plain_loop(Masked(), 10, 2, optimizer, case.get("clip_norm"), dtype)
        weights, reports = results[0][place]
        assert difference(weights, expected) < bound, case
        for report, (loss, norm) in zip(reports, steps, strict=True):
            assert (report["loss"], report["grad_norm"]) == pytest.approx((loss, norm), abs=bound)
        assert all(other[place][1] == reports for other in results)


class Tokens(Masked):
    """Micro-batches with 1, 3, 5 and 11 labelled tokens, then a window of one micro-batch."""

    def model(self):
        return nn.Linear(6, 36)

    def dataset(self, split):
        labels = torch.full((5, 12), -100)
        for row, count in enumerate([1, 3, 5, 11, 2]):
            labels[row, :count] = torch.arange(count) % 3
        return TensorDataset(tensors(5, 0)[0], labels)


def test_accumulation_weighs_each_labelled_token_alike():
    settings = {"batch_size": 4, "micro_batch_size": 1, "lr": 1.0, "precision": "fp64", "shuffle": False}
    weights, _ = on_ranks(2, lambda: run_engine(Tokens(), **settings))[1]
    assert difference(weights, plain_loop(Tokens(), 4, 1, sgd(1.0))[0]) < 1e-12


def test_clipping_uses_the_norm_of_the_full_gradient():
    class Slope(Regression):
        def model(self):
            return nn.Linear(2, 1, bias=False)

        def dataset(self, split):
            return TensorDataset(torch.tensor([[6.0, 0.0], [0.0, 8.0]]))

        def loss(self, output, batch):
            return output.mean()

    def work():
        with oarlock.Engine(Slope(), batch_size=2, clip_norm=1) as engine:
            return engine.step(next(engine.batches())).grad_norm, engine.model.weight.grad.flatten().tolist()

    for norm, gradient in on_ranks(2, work):
        assert (norm, *gradient) == pytest.approx((5, 0.6, 0.8), abs=1e-6)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_unused_frozen_and_twice_delivered_parameters_need_no_flag(shared_memory, capfd):
    settings = EXACT | SGD | {"batch_size": 4, "micro_batch_size": 1, "shuffle": False, "bucket_mb": 1e-5}
    weights, _ = on_ranks(2, lambda: run_engine(Branches(), shared_memory=shared_memory, **settings))[0]
    assert difference(weights, plain_loop(DenseBranches(), 4, 2, sgd(**SGD))[0]) < 1e-9
    assert capfd.readouterr().err.count("never.weight") == 1


def test_buckets_leave_during_backward_and_once_a_step():
    def work():
        events = []
        with oarlock.Engine(Masked(), batch_size=12, micro_batch_size=2, bucket_mb=1e-4, steps=1) as engine:
            group = engine._trainer.mesh.gradients
            start = group.start_all_reduce
            group.start_all_reduce = lambda flat: (events.append(flat.data_ptr()), start(flat))[1]
            engine.model[0].register_forward_hook(
                lambda _, __, output: output.register_hook(lambda _: events.append("first layer")) and None
            )
            engine.step(next(engine.batches()))
        return events

    events = on_ranks(2, work)[0]
    buckets = [event for event in events if event != "first layer"]
    assert events[:2] == ["first layer"] * 2
    assert len(set(buckets)) == len(buckets) > 3
    assert events[2:5] == buckets[:3]


class Normalised(Regression):
    def model(self):
        return nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))

    def dataset(self, split):
        x = torch.tensor([-1.0, 0, 1, 9, 10, 11, 12])[: self.samples, None]
        return TensorDataset(x, x)


def test_batch_norm_statistics_are_averaged_by_sample_count_and_a_lone_sample_joins():
    settings = {"batch_size": 8, "micro_batch_size": 3, "shuffle": False, "precision": "fp64"}

    def work():
        with oarlock.Engine(Normalised(7), **settings) as engine:
            engine.step(next(engine.batches()))
            return weights_of(engine), engine.evaluate().loss, engine.model.state_dict()

    (weights, score, _), (_, _, on_rank_1) = on_ranks(2, work)
    assert difference(weights, on_rank_1) == 0
    assert weights["0.num_batches_tracked"] == 1
    assert weights["0.running_mean"].item() == pytest.approx(0.1 * (3 * 0 + 4 * 10.5) / 7)
    assert weights["0.running_var"].item() == pytest.approx(0.9 + 0.1 * (3 * 1 + 4 * 5 / 3) / 7)
    assert oarlock.evaluate(Normalised(7), "export.safetensors", precision="fp64").loss == pytest.approx(
        score
    )


@pytest.mark.unit
def test_an_epoch_that_would_end_on_one_sample_trains_with_batch_norm():
    _, reports = run_engine(Normalised(7), batch_size=3)
    assert [report["samples"] for report in reports] == [3, 4]


def test_other_buffers_stay_alike_and_constants_stay_exact():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.register_buffer("average", torch.zeros(()))
            self.register_buffer("mask", torch.tensor([-torch.inf, 0.1]))
            self.register_buffer("seen_large", torch.tensor(False))

        def forward(self, x):
            self.average = 0.5 * self.average + 0.5 * x.mean()
            self.seen_large.data.logical_or_(x.max() > 4)
            return super().forward(x)

    class Task(Regression):
        def model(self):
            return Counting()

    weights, _ = on_ranks(3, lambda: run_engine(Task(6), batch_size=6, micro_batch_size=2, shuffle=False))[0]
    assert weights["average"] == 1.25
    assert weights["seen_large"]
    assert torch.equal(weights["mask"], torch.tensor([-torch.inf, 0.1]))


class Twice(nn.Module):
    """Calls one block twice, as a siamese network does."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.last, self.reentrant = nn.Linear(6, 8), nn.Linear(8, 12), reentrant
        self.blocks = nn.ModuleList([Block(8, 0.5, batch_norm=True) for _ in range(2)])

    def through(self, x):
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x

    def forward(self, x):
        self.views = self.through(self.first(x)), self.through(self.first(x))
        return self.last(self.views[0] * self.views[1])


def test_recomputation_repeats_dropout_and_leaves_buffers_alone():
    def trained(reentrant=None, **settings):
        class Task(Masked):
            def model(self):
                self.net = Twice(reentrant)
                return self.net

        task = Task()
        weights, _ = run_engine(task, **EXACT | SGD | settings)
        assert not torch.equal(*task.net.views)
        return weights

    expected = trained()
    assert difference(trained(activation_checkpointing=True), expected) < 1e-12
    assert difference(trained(reentrant=False), expected) < 1e-12
    assert difference(trained(reentrant=True), expected) < 1e-12


@pytest.mark.unit
def test_activation_checkpointing_keeps_fewer_tensors_for_backward():
    def kept(**settings):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.numel()), x)[1], lambda x: x):
            run_engine(Masked(blocks=4), steps=1, **settings)
        return sum(sizes)

    assert kept(activation_checkpointing=True) < kept() / 2


def test_first_weights_are_equal_even_if_the_model_ignores_the_seed():
    class Unseeded(Regression):
        def model(self):
            model, generator = nn.Linear(1, 1), torch.Generator()
            generator.seed()
            nn.init.normal_(model.weight, generator=generator)
            return model

    first, second = on_ranks(2, lambda: oarlock.Engine(Unseeded()).model.state_dict())
    assert difference(first, second) == 0


def test_a_gather_in_the_loss_gives_the_one_process_gradient_with_short_and_idle_ranks(capfd):
    def work():
        settings = {"precision": "fp64", "shuffle": False, "lr": 0.1, "micro_batch_size": 3}
        with oarlock.Engine(Contrastive(14), batch_size=9, **settings) as engine:
            reports = [engine.step(batch).as_dict() for batch in engine.batches()]
            result = weights_of(engine), reports, engine.evaluate().samples
        run_engine(Contrastive(36), batch_size=18, **settings)
        return result

    class Whole(Contrastive):
        def model(self):
            model = super().model()
            model.train = lambda mode=True: model
            return model

    weights, reports, scored = on_ranks(3, work)[0]
    expected, steps = plain_loop(Whole(14), 9, 1, sgd())
    assert difference(weights, expected) < 1e-12
    assert [report["loss"] for report in reports] == pytest.approx([loss for loss, _ in steps])
    assert scored == 14
    assert capfd.readouterr().err.count("spans only the micro-batches") == 1


@pytest.mark.slow
def test_compiled_training_matches_and_keeps_plain_keys(monkeypatch):
    monkeypatch.setattr("oarlock.parallel.compile.BACKEND", "aot_eager")

    class Linear(Masked):
        def model(self):
            return nn.Linear(6, 12)

    def work():
        settings = EXACT | SGD | {"compile": True, "shuffle": False}
        results = [
            run_engine(Masked(), activation_checkpointing=True, **settings),
            run_engine(Linear(), **settings),
        ]
        return results, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    results, graphs = on_ranks(2, work)[0]
    assert graphs >= 2
    for task, (weights, _) in zip((Masked(), Linear()), results, strict=True):
        assert difference(weights, plain_loop(task, 10, 2, sgd(**SGD))[0]) < 1e-9
        task.model().load_state_dict(weights, strict=True)


def test_a_dummy_micro_batch_finds_its_own_rows_in_a_gather():
    class Local(Contrastive):
        def loss(self, output, batch):
            before = sum(oarlock.comm.all_gather_object(len(output))[: oarlock.comm.rank()])
            return F.cross_entropy(
                output @ oarlock.comm.all_gather(output).T, before + torch.arange(len(output))
            )

    settings = {"precision": "fp64", "batch_size": 6, "lr": 0.1}
    weights, _ = on_ranks(2, lambda: run_engine(Local(8), **settings))[0]
    assert difference(weights, run_engine(Local(8), **settings)[0]) < 1e-12


def test_hundreds_of_buckets_do_not_block_while_a_rank_lags():
    class Lagging(Masked):
        def loss(self, output, batch):
            time.sleep(0.5 * (oarlock.comm.rank() == 2))
            return super().loss(output, batch)

    _, reports = on_ranks(3, lambda: run_engine(Lagging(blocks=80), bucket_mb=1e-6, timeout=30))[0]
    assert reports[0]["samples"] == 23


@pytest.mark.unit
def test_a_running_minimum_can_start_at_infinity():
    class Least(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("least", torch.tensor(torch.inf))

        def forward(self, x):
            self.least = self.least.minimum(x.min() + 5)
            return x

    class Task(Regression):
        def model(self):
            return nn.Sequential(Least(), super().model())

    weights, reports = run_engine(Task(), batch_size=4, shuffle=False)
    assert weights["0.least"] == 5 and not any("skipped" in report for report in reports)

"""What ZeRO holds, and what it does with unusual optimizers, models and data."""

import pytest
import torch
from harness import difference, on_ranks, run_engine, weights_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset
from toys import Block, Masked, Recurrent, Regression, Uneven, plain_loop, sgd

import oarlock
from oarlock.config.layout import Layout
from oarlock.parallel import blocks, fsdp

EXACT = {"precision": "fp64", "batch_size": 10, "epochs": 2, "shuffle": False}


def test_each_stage_holds_less_than_the_one_before():
    def held(stage):
        with oarlock.Engine(Masked(), layout=f"zero={stage}", optimizer="adam") as engine:
            unsharded, first_block = [], engine.model[1]
            engine.model[2].up.register_forward_hook(
                lambda *_: unsharded.append(type(first_block.up.weight) is nn.Parameter)
            )
            engine.step(next(engine.batches()))
            state = sum(each["exp_avg"].numel() for each in engine.optimizer.state.values())
            return state, sum(fsdp.local(each).numel() for each in engine.model.parameters()), unsharded[0]

    first, second = on_ranks(2, lambda: [held(stage) for stage in range(4)])
    assert [ours[0] + theirs[0] for ours, theirs in zip(first, second, strict=True)] == [
        2 * 756,
        756,
        756,
        756,
    ]
    assert [each[1:] for each in first] == [(756, True), (756, True), (378, True), (378, False)]


@pytest.mark.parametrize(("ranks", "layout"), [(2, "zero=3"), (4, "zero=3,shard=2"), (4, "zero=1,shard=2")])
def test_a_gradient_in_shards_is_clipped_by_its_full_norm(ranks, layout):
    class Slope(Regression):
        def model(self):
            model = nn.Linear(1, 2, bias=False)
            nn.init.zeros_(model.weight)
            return model

        def dataset(self, split):
            return TensorDataset(torch.ones(4, 1))

        def loss(self, output, batch):
            return (output @ torch.tensor([3.0, 4.0])).mean()

    for weights, (report,) in on_ranks(
        ranks, lambda: run_engine(Slope(), layout=layout, clip_norm=1, lr=1, batch_size=4)
    ):
        assert (report["grad_norm"], *weights["weight"].flatten()) == pytest.approx((5, -0.6, -0.8), abs=1e-6)


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def direction(self, gradient, group):
        return gradient.tanh()

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in (each for each in group["params"] if each.grad is not None):
                each.sub_(self.direction(each.grad, group), alpha=group["lr"])


class PerTensor(Lion):
    def direction(self, gradient, group):
        return gradient / gradient.norm()


class PerModel(Lion):
    def direction(self, gradient, group):
        return gradient / sum(each.grad.norm() for each in group["params"])


@pytest.mark.parametrize(
    ("kind", "refused"),
    [
        (Lion, []),
        (torch.optim.Adagrad, []),
        (PerTensor, []),
        (torch.optim.Adafactor, []),
        (PerModel, ["zero=1", "zero=2", "tp=2", "pp=2"]),
    ],
)
def test_an_optimizer_gives_its_own_result_or_is_refused(kind, refused):
    class Task(Masked):
        def optimizer(self, model):
            return kind(model.named_parameters())

        def splits(self, model):
            return oarlock.Splits(tensor={"*.up": "column", "*.down": "row"})

    def attempt(layout):
        try:
            return run_engine(Task(), layout=layout, **EXACT)[0]
        except oarlock.BadInput as error:
            return str(error)

    layouts = ["dp=2", "zero=1", "zero=2", "tp=2", "pp=2"]
    expected, _ = plain_loop(Task(), 10, 2, Task().optimizer)
    for layout, outcome in zip(layouts, on_ranks(2, lambda: list(map(attempt, layouts)))[0], strict=True):
        assert "is not element-wise" in outcome if layout in refused else difference(outcome, expected) < 1e-9


@pytest.mark.parametrize(("ranks", "layout"), [(2, "zero=1"), (2, "zero=3")])
def test_streams_of_unequal_length_finish_when_sharded(ranks, layout):
    def work():
        for lengths in [(6, 10), (0, 10)]:
            with oarlock.Engine(Uneven(lengths), batch_size=4, layout=layout) as engine:
                assert sum(engine.step(batch).samples for batch in engine.batches()) == sum(lengths)
                assert engine.evaluate().metrics["x"] == pytest.approx((sum(lengths) - 1) / 2)
                assert difference(weights_of(engine), run_engine(Uneven(lengths), batch_size=4)[0]) < 1e-6

    on_ranks(ranks, work)


@pytest.mark.parametrize("layout", ["zero=1", "zero=3"])
def test_a_loop_of_ones_own_and_a_tasks_own_forward_work_when_sharded(layout):
    class OwnForward(Masked):
        def forward(self, model, batch):
            return F.linear(model[:-1](batch[0]), model[-1].weight, model[-1].bias)

    def work():
        with oarlock.Engine(task := Masked(), layout=layout, lr=0.1, **EXACT) as engine:
            for batch in engine.batches():
                engine.backward(task.loss(engine.model(batch[0]), batch))
                engine.update()
            return weights_of(engine), run_engine(OwnForward(), layout=layout, lr=0.1, **EXACT)[0]

    for weights in on_ranks(2, work)[0]:
        assert difference(weights, plain_loop(Masked(), 10, 2, sgd())[0]) < 1e-9


def test_a_save_on_one_sharded_rank_alone_is_an_error():
    def work():
        engine = oarlock.Engine(Masked(), batch_size=4, layout="zero=3", output_dir="run")
        for batch in engine.batches():
            engine.step(batch)
            if engine.rank == 0:
                engine.save()

    with pytest.raises(
        oarlock.TrainingFailed, match=r"(?=.*rank 0 entered save\(\)).*rank 1 entered step\(\)"
    ):
        on_ranks(2, work)


@pytest.mark.oldest
def test_ranks_that_run_different_blocks_are_stopped_before_the_update():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.experts = nn.Linear(6, 12), nn.ModuleList([Block(12), Block(12)])

        def forward(self, x):
            return self.experts[oarlock.comm.rank()](self.first(x))

    class Task(Masked):
        def model(self):
            return Experts()

    class Mended(Task):
        def splits(self, model):
            return oarlock.Splits(blocks=[])

    with pytest.raises(oarlock.TrainingFailed, match="different blocks"):
        oarlock.train(Task(), nproc=2, layout="zero=3")
    sharded, replicated = on_ranks(
        2, lambda: [run_engine(Mended(), layout=name, **EXACT)[0] for name in ("zero=3", "")]
    )[0]
    assert difference(sharded, replicated) < 1e-12


def test_a_constant_loss_on_one_rank_and_a_change_in_place_after_a_unit():
    class Task(Masked):
        def model(self):
            return nn.Sequential(
                nn.Unflatten(1, (3, 2)), nn.Linear(2, 4), nn.ReLU(inplace=True), nn.Flatten()
            )

        def splits(self, model):
            return oarlock.Splits(blocks=["1"])

        def loss(self, output, batch):
            return super().loss(output, batch) if batch[0][0, 0] > 0 else oarlock.Mean(0.0, 0)

    options = EXACT | {"micro_batch_size": 1}
    weights, _ = on_ranks(2, lambda: run_engine(Task(), layout="zero=3", **options))[0]
    assert difference(weights, run_engine(Task(), **options)[0]) < 1e-9


def test_an_lstm_from_the_meta_device_learns_in_shards_though_cudnn_would_move_its_weights(monkeypatch):
    @torch.no_grad()
    def flatten_as_cudnn_does(layer):
        for weight in (each for each in layer.parameters() if type(each) is nn.Parameter and each.is_cpu):
            weight.set_(weight.clone())

    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten_as_cudnn_does)
    expected, _ = run_engine(Recurrent(), **EXACT)
    for weights in on_ranks(
        2, lambda: [run_engine(Recurrent(), layout=f"zero={n}", **EXACT)[0] for n in (1, 3)]
    )[0]:
        assert difference(weights, expected) < 1e-12


def test_half_precision_copies_of_sharded_weights_are_not_kept_for_backward():
    def half_weights_alive(layout):
        casts, alive = [], []

        class Casts(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                result = operation(*args, **kwargs or {})
                if operation is torch.ops.aten._to_copy.default and result.shape == (16, 8):
                    casts.append(StorageWeakRef(result.untyped_storage()))
                return result

        class Task(Masked):
            def loss(self, output, batch):
                alive.append(sum(not cast.expired() for cast in casts))
                return super().loss(output, batch)

        with oarlock.Engine(Task(), layout=layout, precision="bf16") as engine:
            with Casts():
                engine.step(next(engine.batches()))
            return alive[0], weights_of(engine)

    replicated, sharded = on_ranks(2, lambda: list(map(half_weights_alive, ["", "zero=3"])))[0]
    assert (replicated[0], sharded[0]) == (2, 0)
    assert difference(replicated[1], sharded[1]) < 1e-7


@pytest.mark.unit
def test_units_are_the_repeated_blocks_or_else_chosen_by_size():
    from torchvision.models import resnet18

    with torch.device("meta"):
        resnet, wide = (
            resnet18(),
            nn.Sequential(nn.Embedding(999, 600), nn.Linear(600, 600), nn.ReLU(), nn.Linear(600, 2)),
        )
    assert blocks.find_blocks(resnet, None) == [
        f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)
    ]
    assert fsdp.find_units(wide, blocks.find_blocks(wide, None), explicit=False) == ["1"]
    nested = nn.ModuleDict({"h": nn.ModuleList([Block(4), Block(4)]), "choice": Block(4)})
    assert fsdp.find_units(nested, blocks.find_blocks(nested, None), explicit=False) == ["h.0", "h.1"]


@pytest.mark.unit
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))
def test_each_axis_partitions_the_ranks_and_a_layout_reads_back(replicas, shards, tp, pp, zero):
    ranks = replicas * shards * tp * pp
    layout = Layout.parse(f"tp = {tp}, pp={pp} zero={zero},shard={shards}").over(ranks)
    assert Layout.parse(str(layout)) == layout and layout.dp == replicas * shards
    for axis, size in layout.sizes.items():
        rank_groups = layout.rank_groups(axis)
        assert {len(group) for group in rank_groups} == {size}
        assert sorted(rank for group in rank_groups for rank in group) == list(range(ranks))
    assert all(group == list(range(group[0], group[0] + tp)) for group in layout.rank_groups("tp"))

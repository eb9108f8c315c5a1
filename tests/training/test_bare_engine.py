"""Engine over a bare model and optimizer, in a loop with its own loader."""

import copy
import difflib
import pickle
from pathlib import Path

import pytest
import torch
from harness import difference, lines, on_ranks, weights_of
from manual import blocks
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import oarlock


def net(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3)).double()


def samples(count=22):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 4, generator=generator, dtype=torch.float64)
    return TensorDataset(inputs, torch.randint(3, (count,), generator=generator))


def trained(ported, loss=F.cross_entropy, middle=tuple, every=1, clip=None, loading=(), **settings):
    """One loop, in its plain form or ported."""
    torch.manual_seed(0)
    model = net(*middle())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)
    loader = DataLoader(samples(), batch_size=10, shuffle=True, **dict(loading))
    engine = ported and oarlock.Engine(model, optimizer, **settings)
    for _ in range(2):
        for number, (x, y) in enumerate(engine.batches(loader) if ported else loader, 1):
            value = loss(model(x), y, model) if loss is not F.cross_entropy else loss(model(x), y)
            if ported:
                engine.backward(value)
            else:
                (value.total / value.count if isinstance(value, oarlock.Mean) else value).backward()
            if number % every and number < len(loader):
                continue
            if ported:
                engine.update(clip_norm=clip)
            else:
                nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
                optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    if not ported:
        return model.state_dict()
    with engine:
        return weights_of(engine)


def the_manuals_loops():
    before, after, *_ = blocks("migration.md")
    return before, after, {"torch": torch, "F": F, "DataLoader": DataLoader, "Net": net, "data": samples(21)}


@pytest.mark.unit
def test_porting_the_manuals_loop_changes_five_lines():
    before, after = (
        [code for line in block.text.splitlines() if (code := line.partition("#")[0].rstrip())]
        for block in the_manuals_loops()[:2]
    )
    changes = difflib.SequenceMatcher(None, before, after).get_opcodes()
    assert sum(max(i2 - i1, j2 - j1) for tag, i1, i2, j1, j2 in changes if tag != "equal") == 5


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_manuals_loop_gives_the_plain_loops_weights_and_a_log(ranks):
    before, after, context = the_manuals_loops()
    for weights in on_ranks(ranks, lambda: after.run(**context)["model"].state_dict()):
        assert difference(weights, before.run(**context)["model"].state_dict()) < 1e-12
    logged = [(line["epoch"], line["step"], line["samples"]) for line in lines("runs/sequential")]
    assert all(line["samples_per_second"] > 0 for line in lines("runs/sequential"))
    assert logged == [(1, 3, 21), (2, 6, 21), (3, 9, 21)]


@pytest.mark.unit
def test_on_one_process_dropout_draws_what_the_plain_loop_draws():
    def middle():
        return [nn.Dropout(0.5)]

    assert difference(trained(True, middle=middle), trained(False, middle=middle)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "zero=1", "zero=3"])
def test_batch_norm_accumulation_and_clipping_are_the_plain_loops_when_a_rank_has_no_samples(layout):
    habits = {"middle": lambda: [nn.BatchNorm1d(6)], "every": 2, "clip": 0.5}
    ours = on_ranks(3, lambda: trained(True, layout=layout, **habits))[0]
    assert difference(ours, trained(False, **habits)) < 1e-10


def penalty(model):
    return sum(each.square().sum() for each in model.parameters())


LOSSES = {
    "masked": lambda out, y, _: F.cross_entropy(out, y, ignore_index=0),
    "weighted": lambda out, y, _: F.cross_entropy(out, y, out.new_tensor([1, 2, 9])) / 2,
    "smoothed": lambda out, y, _: F.cross_entropy(out, y, ignore_index=0, label_smoothing=0.1),
    "soft": lambda out, y, _: F.cross_entropy(out, F.one_hot(y, 3).double()),
    "selected": lambda out, y, _: out[y > 0].square().mean(),
    "summed": lambda out, y, _: F.cross_entropy(out, y, reduction="sum") + 0.1 * out.square().sum(),
    "divided": lambda out, y, _: F.cross_entropy(out, y, reduction="sum") / len(y),
    "mixed": lambda out, y, model: F.cross_entropy(out, y) + 0.1 * out.abs().sum() + 0.1 * penalty(model),
    "counted": lambda out, y, _: oarlock.Mean((out.square().sum(1) * y).sum(), y.sum() + len(y)),
}


@pytest.mark.slow
def test_each_kind_of_loss_becomes_the_whole_batchs():
    ours = on_ranks(3, lambda: {name: trained(True, loss) for name, loss in LOSSES.items()})[0]
    apart = {name: difference(ours[name], trained(False, loss)) for name, loss in LOSSES.items()}
    assert {name: each for name, each in apart.items() if each > 1e-10} == {}


@pytest.mark.slow
def test_a_loss_that_shares_cannot_give_is_refused():
    def work():
        model = net()
        with oarlock.Engine(model) as engine:
            for loss, named in [
                (lambda out: out.square().mean().sqrt(), "sqrt of a mean"),
                (lambda out: out.sum() / out.abs().sum(), "ratio of sums"),
                (lambda out: out.sum() / 7, r"Mean\(total, count\)"),
            ]:
                with pytest.raises(oarlock.BadInput, match=named):
                    engine.backward(loss(model(samples(4)[:][0])))
            with pytest.raises(oarlock.BadInput, match="this list has none"):
                next(engine.batches([samples()[:]]))
            with torch.no_grad(), pytest.raises(oarlock.BadInput, match="to validate"):
                next(engine.batches(DataLoader(samples())))

    on_ranks(2, work)


@pytest.mark.long
def test_persistent_workers_keep_the_plain_loops_order():
    loading = {"num_workers": 1, "persistent_workers": True}
    ours = on_ranks(2, lambda: trained(True, loading=loading))[0]
    assert difference(ours, trained(False, loading=loading)) < 1e-12


@pytest.mark.slow
def test_ranks_that_load_their_own_uneven_shares_give_the_whole_batchs_step():
    def work(rank=None):
        torch.manual_seed(0)
        model, data = net(), samples(5)
        with oarlock.Engine(model, lr=0.1) as engine:
            x, y = data[engine.rank :: engine.world_size]
            engine.backward(F.cross_entropy(model(x), y))
            assert engine.update().samples == 5
            sampler = DistributedSampler(samples(8), engine.world_size, engine.rank, shuffle=False)
            for x, y in engine.batches(DataLoader(samples(8), 4 // engine.world_size, sampler=sampler)):
                engine.backward(F.cross_entropy(model(x), y))
                engine.update()
        return model.state_dict()

    assert difference(on_ranks(2, work)[1], work()) < 1e-12


@pytest.mark.unit
def test_a_run_is_logged_saved_resumed_and_not_overwritten():
    def run(epochs, **settings):
        torch.manual_seed(0)
        model = net()
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with oarlock.Engine(model, optimizer, print_freq=2, **settings) as engine:
            for _ in range(engine.epochs_done, epochs):
                for x, y in engine.batches(DataLoader(samples(), batch_size=10)):
                    engine.backward(F.cross_entropy(model(x), y))
                    engine.update()
                scheduler.step()
                engine.log({"accuracy": torch.tensor(0.5)})
            engine.save()
        return model.state_dict()

    run(1, output_dir="run")
    with pytest.raises(oarlock.BadInput, match="resume=True"):
        run(1, output_dir="run")
    assert difference(run(2, output_dir="run", resume=True), run(2, output_dir="unbroken")) == 0
    assert [line["step"] for line in lines("run", "train")] == [2, 3, 4, 6]
    assert all(line["samples_per_second"] > 0 for line in lines("run", "train"))
    assert lines("run", "val")[1] == {"split": "val", "step": 6, "epoch": 2, "accuracy": 0.5}


@pytest.mark.unit
def test_the_model_keeps_its_modes_and_can_be_copied_and_the_optimizer_comes_back():
    model = net(nn.Dropout()).eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with oarlock.Engine(model, optimizer):
        assert not any(each.training for each in model.modules())
        assert difference(pickle.loads(pickle.dumps(model)).state_dict(), model.state_dict()) == 0
    before = copy.deepcopy(model.state_dict())
    model(samples()[:][0]).sum().backward()
    optimizer.step()
    assert difference(model.state_dict(), before) > 1


@pytest.mark.unit
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"layout": "pp=2"}, "pp orders"),
        ({"layout": "tp=2"}, "tp must"),
        ({"batch_size": 4}, "batch_size: your DataLoader"),
        ({"sample_noise": 1}, "sample_noise"),
        ({"warmup_steps": 3}, "has a scheduler"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_anything_is_written(settings, named):
    with pytest.raises(oarlock.BadInput, match=named):
        trained(True, **settings)
    assert not Path("runs").exists()


@pytest.mark.unit
def test_an_optimizer_over_other_tensors_is_refused():
    with pytest.raises(oarlock.BadInput, match="not the model's parameters"):
        oarlock.Engine(net(), torch.optim.SGD(net().parameters()))

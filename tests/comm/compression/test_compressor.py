import math

import pytest
import torch
from harness import difference, final_weights, lines, on_ranks, run_engine, weights_of
from language_models import Language
from safetensors.torch import load_file
from torch import nn
from toys import Branches, Masked, plain_loop, sgd

import oarlock
from oarlock import cli
from oarlock.comm.compression import powersgd

RECIPE = {
    "precision": "fp64",
    "batch_size": 8,
    "micro_batch_size": 2,
    "lr": 0.1,
    "shuffle": False,
    "epochs": 2,
}
MANY_BUCKETS = {"bucket_mb": 0.001}
POWERSGD = {"compress": "powersgd", "powersgd_rank": 2, "powersgd_start": 1}


def plain_powersgd(task):
    """The algorithm is linear in the ranks' gradients, so one process can run it on their sum."""
    owed, bases, steps = {}, {}, []

    def optimizer(model):
        def compress(*_):
            steps.append(None)
            for name, weight in model.named_parameters():
                if len(steps) > 1 and weight.ndim == 2 and 4 * sum(weight.shape) <= weight.numel():
                    matrix = weight.grad + owed.get(name, 0)
                    left = torch.linalg.qr(
                        matrix @ bases.get(name, powersgd.first_basis(name, matrix, 2, 0))
                    ).Q
                    bases[name] = matrix.T @ left
                    weight.grad = left @ bases[name].T
                    owed[name] = matrix - weight.grad

        (made := torch.optim.SGD(model.parameters(), 0.1)).register_step_pre_hook(compress)
        return made

    return plain_loop(task, 8, 2, optimizer)[0]


class Unmasked(Masked):
    def loss(self, output, batch):
        return nn.functional.cross_entropy(output[:, :3], batch[1][:, 0])


class Spoilt(Masked):
    calls = 0

    def loss(self, output, batch):
        self.calls += 1
        return super().loss(output * math.nan if self.calls == 3 and oarlock.comm.rank() else output, batch)


@pytest.mark.slow
def test_each_method_follows_plain_pytorch_over_many_buckets_and_sends_less():
    halves = {name: {"compress": name} for name in ("fp16", "bf16", "int8")}
    methods = {"plain": {}, "ring": {"all_reduce": "ring"}, **halves}

    def run(task, **settings):
        with oarlock.Engine(task, **RECIPE | MANY_BUCKETS | settings) as engine:
            reports = [engine.step(batch) for batch in engine.batches()]
            copies = oarlock.comm.all_gather(nn.utils.parameters_to_vector(engine.model.parameters())[None])
            assert all(torch.equal(each, copies[0]) for each in copies)
            return weights_of(engine), reports[-1].bytes_sent, [report.skipped for report in reports]

    def work():
        found = {name: run(Masked(), **settings) for name, settings in methods.items()}
        found["powersgd"] = run(Unmasked(24), **POWERSGD)
        found["branches"] = [run(Branches(), **each)[0] for each in ({}, {"compress": "int8"})]
        return found | {"spoilt": [run(Spoilt(), **each) for each in (POWERSGD, {"compress": "int8"})]}

    found, expected = on_ranks(3, work)[0], plain_loop(Masked(), 8, 2, sgd())[0]
    for name, bound in {"plain": 1e-12, "ring": 1e-12, "fp16": 1e-4, "bf16": 1e-3, "int8": 1e-3}.items():
        assert bound > difference(found[name][0], expected) > (1e-9 if name in halves else -1)
    assert difference(found["powersgd"][0], plain_powersgd(Unmasked(24))) < 1e-9
    assert difference(*found["branches"]) < 2e-3
    size = sum(each.numel() for each in expected.values())
    assert (
        found["plain"][1]
        == found["ring"][1]
        == round(size * 8 * 4 / 3)
        == pytest.approx(4 * found["bf16"][1], abs=4)
    )
    assert found["int8"][1] < 0.6 * found["fp16"][1] and found["powersgd"][1] < 0.6 * found["plain"][1]
    for weights, _, skipped in found["spoilt"]:
        assert list(map(bool, skipped)).count(True) == 1 and all(
            each.isfinite().all() for each in weights.values()
        )


class OnceUsed(Unmasked):
    def forward(self, model, batch):
        self.passes = getattr(self, "passes", 0) + 1
        return model(batch[0]) if self.passes == 1 else model[-1](model[0](batch[0]))


def test_what_is_owed_to_an_unused_parameter_stays_owed(tmp_path):
    def work():
        with oarlock.Engine(
            OnceUsed(), **RECIPE | POWERSGD | {"powersgd_start": 0, "batch_size": 4}
        ) as engine:
            for _, batch in zip(range(3), engine.batches(), strict=False):
                engine.save(str(engine.step(batch).step))

    on_ranks(2, work)
    first, last = (owed_in(tmp_path / step)["1.up.weight"] for step in "13")
    assert first.abs().max() > 1e-3 and (last - first).abs().max() < 1e-12


def test_verify_shows_what_powersgd_loses(capfd):
    assert cli.run(["verify", "digits", "--nproc=2", "--compress=powersgd", "--steps=1"]) == 1
    assert "Compression is lossy" in capfd.readouterr().err


def owed_in(checkpoint):
    sums = {}
    for file in (checkpoint / "compression").iterdir():
        for key, tensor in load_file(file).items():
            if "residual" in key:
                sums[key.partition("/")[0]] = sums.get(key.partition("/")[0], 0) + tensor
    return sums


def test_a_resume_keeps_what_is_still_owed_on_any_number_of_ranks(tmp_path, capfd):
    def stopped_and_unbroken(name, settings):
        with oarlock.Engine(Masked(), **RECIPE | settings) as engine:
            for batch in engine.batches():
                if engine.step(batch).step == 4:
                    engine.save(name)
            return weights_of(engine), run_engine(Masked(), resume=name, **RECIPE | settings)[0]

    methods = {"int8": {"compress": "int8"}, "powersgd": POWERSGD}
    found = on_ranks(3, lambda: {name: stopped_and_unbroken(name, each) for name, each in methods.items()})[0]
    assert [difference(*pair) for pair in found.values()] == [0, 0]

    def on_fewer():
        with oarlock.Engine(Masked(), resume="int8", compress="int8", **RECIPE) as engine:
            engine.save("again")
        return run_engine(Masked(), resume="powersgd", **RECIPE | POWERSGD)[0]

    assert difference(on_ranks(2, on_fewer)[0], found["powersgd"][0]) < 1e-9
    owed = owed_in(tmp_path / "int8")
    assert (
        difference(owed_in(tmp_path / "again"), owed)
        < 1e-15
        < max(each.abs().max() for each in owed.values())
    )
    run_engine(Masked(), resume="int8", **RECIPE)
    assert "was trained with --compress int8, and this run is not" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.long
def test_hybrid_tensor_and_pipeline_layouts_compress_between_their_copies_and_resume_exactly():
    layouts = ["zero=1,shard=2", "zero=3,shard=2", "dp=2,tp=2", "dp=2,pp=2"]
    recipe = RECIPE | MANY_BUCKETS | {"epochs": 1}

    def run(layout, settings):
        with oarlock.Engine(Language(), layout=layout, **recipe | settings) as engine:
            for batch in engine.batches():
                if (report := engine.step(batch)).step == 2:
                    engine.save("saved")
            norm = engine.model.norm.weight.detach()
            held = norm.to_local() if layout == layouts[1] else norm.clone()
            weights = weights_of(engine)
            engine.load("saved")
            engine.step(next(engine.batches()))
            return weights, difference(weights, weights_of(engine)), report.bytes_sent, held

    methods = [{"compress": "int8"}, POWERSGD]
    found = on_ranks(4, lambda: {layout: [run(layout, each) for each in methods] for layout in layouts})
    expected = plain_loop(Language(), 8, 1, sgd())[0]
    size = sum(each.numel() for each in Language().model().parameters())
    for layout in layouts:
        (int8, *_), (low_rank, *_) = found[0][layout]
        assert 1e-9 < difference(int8, expected) < 2e-3 < difference(low_rank, expected) < 0.1
        for method, (_, drift_after_resume, sent, _) in enumerate(found[0][layout]):
            assert drift_after_resume == 0 and 0 < sent < size * 8 / 2 / 2
            copies = {"zero=3,shard=2": [0, 2], "dp=2,pp=2": [2, 3]}.get(layout, range(4))
            assert all(
                torch.equal(found[rank][layout][method][3], found[copies[0]][layout][method][3])
                for rank in copies
            )


def test_the_command_reports_the_bytes_and_learns():
    assert cli.run(["train", "--nproc=2", "--compress=powersgd", "--epochs=2", "--output-dir=run"]) == 0
    training = lines("run", "train")
    assert training[-1]["bytes_sent"] < training[0]["bytes_sent"] / 5 and final_weights("run")
    assert lines("run", "val")[-1]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--compress int8", "between data-parallel ranks, and there is one"),
        ("--all-reduce ring --towers cpu,cpu", "between data-parallel ranks, and there is one"),
        ("--compress fp16 --layout dp=2,zero=3", "add shard=N"),
        ("--powersgd-rank 2", "--powersgd-rank needs --compress powersgd"),
    ],
)
def test_compression_is_refused_where_it_cannot_apply(words, message, capfd):
    assert cli.run(["train", *words.split()]) == 2
    assert message in capfd.readouterr().err

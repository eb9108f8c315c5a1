"""Unequal shares on real ranks. Auto's clock is simulated: a sample takes as long as the task says."""

import json
from functools import partial
from pathlib import Path

import cells
import pytest
import torch
from harness import difference, final_weights, lines, on_ranks, run_engine, weights_of
from language_models import Language
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from toys import Augmented, Contrastive, Masked, Stream, Uneven, plain_loop, sgd, tensors

import oarlock
from oarlock import cli, secret_random
from oarlock.config import resolve
from oarlock.config.training import Settings
from oarlock.data import auto_shares
from oarlock.data.order import Batching
from oarlock.errors import BadInput
from oarlock.parallel import mesh
from oarlock.training import rank_shares

RECIPE = {"batch_size": 16, "micro_batch_size": 2, "precision": "fp64", "lr": 0.1, "momentum": 0.9}
CLOCK = [0.0]


@pytest.fixture(autouse=True)
def simulated_clock(monkeypatch):
    monkeypatch.setattr(auto_shares, "host_seconds", lambda: CLOCK[0])


class Paced(Masked):
    """Rank 1 is three times slower in the steps `slow_from` to `slow_to`, which a test counts in `passes`."""

    def __init__(
        self, samples: int = 39, noisy: bool = True, streams: bool = False, slow_from=1, slow_to=1000
    ):
        super().__init__(samples, dropout=0.3 * noisy, batch_norm=noisy, blocks=1)
        self.streams, self.slow = streams, range(slow_from, slow_to + 1)
        self.passes, self.scored = [0], []
        """How many this rank has run in each step; and the sizes of those of scoring."""

    def dataset(self, split):
        data = TensorDataset(*tensors(self.samples if split == "train" else 21, len(split)))
        data = Augmented(data) if self.batch_norm else data
        return Stream(lambda: (data[index] for index in range(len(data)))) if self.streams else data

    def forward(self, model, batch):
        CLOCK[0] += len(batch[0]) * (3 if oarlock.comm.rank() == 1 and len(self.passes) in self.slow else 1)
        if torch.is_grad_enabled():
            self.passes[-1] += 1
        else:
            self.scored.append(len(batch[0]))
        return super().forward(model, batch)


def trained(task, own_passes=False, **settings):
    """The weights with all figures of training, validation and prediction; and this rank's passes."""
    with oarlock.Engine(task, **RECIPE | settings) as engine:
        losses = []
        for batch in engine.batches():
            for micro in batch.micro_batches() if own_passes else ():
                engine.backward(task.loss(task.forward(engine.model, micro), micro))
            losses.append((engine.update() if own_passes else engine.step(batch)).loss)
            task.passes.append(0)
        report = engine.evaluate()
        figures = torch.tensor(
            [*losses, report.loss, report.samples, report.metrics["accuracy"]], dtype=float
        )
        scored = len(task.scored)
        results = weights_of(engine) | {"figures": figures, "predictions": engine.predict()}
    return {"results": results, "passes": task.passes[:-1], "scored": scored}


def assert_as_one_process(found, task, **settings):
    alone = trained(task, **settings)["results"]
    assert all(difference(each["results"], alone) < 1e-9 for each in found)


def test_fixed_shares_give_the_model_of_one_process_and_of_a_plain_loop(capfd):
    in_order = {"shuffle": False, "epochs": 2, "rank_shares": [3, 1]}

    def work():
        return [
            trained(Paced(), epochs=2, rank_shares="3,1"),
            trained(Paced(), epochs=2, rank_shares="0,1", layout="zero=1"),
            trained(Paced(streams=True), epochs=2, rank_shares="1,4.5"),
            trained(Paced(noisy=False), **in_order, micro_batch_size=None),
            trained(Paced(noisy=False), **in_order, own_passes=True),
        ]

    noisy, idle, stream, plain, own = zip(*on_ranks(2, work), strict=True)
    # The short last batch has 7 samples. BatchNorm's lone one joins the micro-batch before it.
    assert [each["passes"] for each in noisy] == [[6, 6, 3] * 2, [2, 2, 0] * 2]
    assert [each["passes"] for each in idle] == [[0] * 6, [8, 8, 3] * 2]
    assert [each["passes"] for each in stream] == [[1, 1, 0] * 2, [7, 7, 3] * 2]
    assert [each["scored"] for each in noisy] == [8, 2]
    assert_as_one_process([*noisy, *idle], Paced(), epochs=2)
    assert_as_one_process(stream, Paced(streams=True), epochs=2)
    weights, _ = plain_loop(Paced(noisy=False), 16, 2, sgd(momentum=0.9))
    for found in (plain, own):
        assert [each["passes"] for each in found] == [[6, 6, 3] * 2, [2, 2, 1] * 2]
        assert difference({key: found[0]["results"][key] for key in weights}, weights) < 1e-9
    said = capfd.readouterr().err
    assert (
        said.count("to get the same dropout and batch statistics elsewhere, give --micro-batch-size 2") == 1
    )
    assert "too few" not in said


def turning_slow(**options):
    return Paced(16 * 20, slow_from=1, slow_to=8, **options)


@pytest.mark.parametrize(
    ("streams", "settings"),
    [
        (False, {"workers": 1}),
        pytest.param(True, {"workers": 1}, marks=pytest.mark.slow),
        pytest.param(True, {}, marks=pytest.mark.long),
        pytest.param(False, {"layout": "zero=1", "own_passes": True}, marks=pytest.mark.long),
    ],
)
def test_auto_relieves_a_slow_rank_and_gives_the_work_back_with_the_same_model(streams, settings, capfd):
    found = on_ranks(
        2, lambda: trained(turning_slow(streams=streams), steps=16, rank_shares="auto", **settings)
    )
    # A stream's worker has read two steps ahead.
    lag = 2 * streams
    assert found[1]["passes"] == [4] * (4 + lag) + [2] * 8 + [4] * (4 - lag)
    assert_as_one_process(found, turning_slow(streams=streams), steps=16)
    said = capfd.readouterr().err
    assert "after step 4, --rank-shares auto divides the micro-batches 6,2: rank 1 takes 3.0 times" in said
    assert "after step 12, --rank-shares auto divides the micro-batches 4,4" in said


@pytest.mark.slow
def test_auto_gives_the_same_model_with_the_choices_of_gpus_on_three_ranks(monkeypatch):
    settings = {"steps": 10, "batch_size": 28, "optimizer": "adamw", "lr": 0.01, "momentum": None}
    alone = trained(Paced(100, noisy=False), **settings)["results"]
    monkeypatch.setattr(mesh, "CPU_POLICY", mesh.GPU_POLICY)
    shared = {"layout": "zero=1", "rank_shares": "auto", "workers": 0, "shared_memory": False}
    found = on_ranks(3, lambda: trained(Paced(100, noisy=False), **settings, **shared))
    assert [each["passes"][-1] for each in found] == [6, 2, 6]
    assert difference(found[0]["results"], alone) < 1e-9


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (Language("llama", attention_dropout=0.2), {"layout": "zero=1", "recompute": "full"}),
        (Language("mixtral", num_local_experts=4), {}),
        (Language(dropout=0.2, layers=1), {"compile": True}),
    ],
    ids=["llama", "mixtral", "compiled"],
)
def test_language_models_end_as_on_one_process(task, settings):
    recipe = RECIPE | {"epochs": 2}
    dealt = on_ranks(2, lambda: run_engine(task, **recipe, **settings, rank_shares="1,3"))[0]
    alone = run_engine(task, **recipe)
    assert difference(dealt[0], alone[0]) < 1e-9
    assert [each["loss"] for each in dealt[1]] == pytest.approx([each["loss"] for each in alone[1]], abs=1e-9)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class Decaying(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.mul_(0.9)
        return super().forward(x)


class Around(Masked):
    def __init__(self, make):
        super().__init__(64)
        self.make = make

    def model(self):
        return nn.Sequential(self.make(), nn.Linear(6, 12))


def refusals(*calls):
    messages = []
    for call in calls:
        with pytest.raises(BadInput) as caught:
            call()
        messages.append(str(caught.value))
    return messages


def test_what_would_depend_on_who_runs_which_micro_batch_is_refused_by_name():
    def run(task, shares="3,1", **settings):
        return lambda: run_engine(task, **RECIPE, rank_shares=shares, **settings)

    def work():
        return refusals(
            run(Around(lambda: Counting(6, 6)), "auto"),
            run(Around(lambda: Decaying(6, 6))),
            run(Uneven()),
            run(Contrastive()),
        )

    counter, written, streams, collective = on_ranks(2, work)[0]
    assert "each pass changes 0.calls for the next one" in counter
    assert "each pass changes 0.weight" in written
    assert 'each rank reads its own "train" stream' in streams
    assert "a collective in the task spans" in collective and "leave out --rank-shares" in collective


@pytest.mark.slow
def test_a_synchronised_batch_norm_is_refused_also_if_a_rank_gets_nothing():
    with pytest.raises(BadInput, match="a synchronised BatchNorm spans"):
        oarlock.train(Paced(), nproc=2, rank_shares="0,1", sync_batch_norm=True, output_dir="run")


@pytest.mark.slow
def test_a_direct_call_of_torch_distributed_is_refused_before_it_can_hang():
    class Direct(Masked):
        def loss(self, output, batch):
            torch.distributed.all_reduce(torch.ones(1))
            return super().loss(output, batch)

    with pytest.raises(BadInput, match="a collective in the task spans"):
        oarlock.train(Direct(), nproc=2, rank_shares="3,1", output_dir="run")


@pytest.mark.long
def test_habits_that_do_not_depend_on_the_order_of_passes_give_the_plain_loops_model(monkeypatch):
    monkeypatch.setitem(cells.COLUMNS, "shares", (2, {"rank_shares": "3,1", "micro_batch_size": 2}))
    found, _ = cells.outcomes("shares")
    assert set(found.values()) == {cells.EQUAL, cells.REFUSED}
    on_equal_ranks = cells.documented()["dp"]
    assert {name for name in found if found[name] != on_equal_ranks[name]} == {
        *("Teacher", "TeacherByData", "MaxNorm", "GatheredQueue", "ReducedCounter", "PlainCounter")
    }


@pytest.mark.slow
def test_a_loop_that_needs_equally_many_passes_on_all_ranks_is_refused():
    def looping(body):
        def call():
            with oarlock.Engine(Masked(), **RECIPE, rank_shares="3,1") as engine:
                body(engine, next(engine.batches()))

        return call

    def work():
        return refusals(
            looping(lambda _, batch: list(batch)),
            looping(lambda _, batch: [oarlock.comm.all_gather(x) for x, _ in batch.micro_batches()]),
            looping(lambda engine, batch: [engine.update() for _ in batch.micro_batches()]),
            looping(lambda engine, _: engine.backward(engine.model(tensors(2, 0)[0]).sum())),
        )

    unpacked, collective, updated, foreign = on_ranks(2, work)[1]
    assert "loop over batch.micro_batches()" in unpacked and "a collective in the task" in collective
    assert "call update() after the loop" in updated and "this loss is of none of them" in foreign


@pytest.mark.unit
@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        *(
            ({"layout": each}, 2, f"cannot go with {each}")
            for each in ("zero=2", "zero=3", "tp=2", "pp=2", "cp=2", "ep=2")
        ),
        ({"layout": "auto"}, 2, "plans for equal devices"),
        ({"towers": "cpu,cpu"}, 1, "cannot go with --towers"),
        ({}, 3, "is for 2 ranks, and there are 3"),
        ({}, 1, "or --nproc 2"),
        ({"nnodes": "1:2"}, 2, "give --rank-shares auto"),
        ({"rank_shares": "auto"}, 1, "there is one"),
        ({"rank_shares": "auto", "compress": "int8"}, 2, "the model would depend on timing"),
        ({"rank_shares": "auto", "deterministic": True}, 2, "cannot be --deterministic"),
        *(
            ({"rank_shares": each}, 2, "should be auto, none, or a number")
            for each in ("3:1", "0,0", "-1,2", "nan,1")
        ),
        *(({"rank_shares": each}, 2, "should be") for each in ("", [], "inf,1", True, [[3], 1], "3,,1")),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(settings, ranks, message):
    with pytest.raises(BadInput, match=message):
        rank_shares.check(Settings(**resolve.checked({"rank_shares": [3, 1]} | settings)), ranks)


@pytest.mark.unit
def test_auto_rests_while_an_elastic_job_has_one_rank():
    rank_shares.check(Settings(rank_shares="auto", nnodes="1:2"), 1)
    assert resolve.checked({"rank_shares": " 1.50, 1"}) == resolve.checked({"rank_shares": (1.5, 1)})


@pytest.mark.unit
@pytest.mark.parametrize(
    ("shares", "batching", "samples", "remark"),
    [
        ("3,1", Batching(32, 16), 100, "they go 2,0; give --micro-batch-size 8"),
        ("auto", Batching(32, 16), None, "give --micro-batch-size 8"),
        ("auto", Batching(32, 4), 6, "give --micro-batch-size 1"),
        ("auto", Batching(4, 2, join_lone_sample=True), 100, "raise --batch-size"),
        ("2,1", Batching(32, 4), 100, None),
    ],
)
def test_too_few_micro_batches_get_a_remark_with_a_size_that_works(shares, batching, samples, remark):
    said, weights = [], (1, 1) if shares == "auto" else tuple(map(int, shares.split(",")))
    dealer = rank_shares.Dealer(rank_shares.Shares(weights))
    rank_shares.warn_if_coarse(dealer, shares, batching, samples, said.append)
    assert [remark in each for each in said] == [True] * bool(remark)


@pytest.mark.long
def test_dp_sgd_clips_the_same_samples_whoever_runs_them(monkeypatch):
    monkeypatch.setattr(secret_random, "normal", lambda count, _: torch.zeros(count))
    monkeypatch.setattr(secret_random, "new_key", lambda: bytes(32))
    settings = {"sample_noise": 1, "sample_clip": 0.7, "steps": 8}
    found = on_ranks(2, lambda: trained(Paced(160, noisy=False), rank_shares="auto", workers=1, **settings))
    assert sum(found[0]["passes"][4:]) > 2 * sum(found[1]["passes"][4:]) > 0
    assert_as_one_process(found, Paced(160, noisy=False), **settings)


@pytest.mark.slow
def test_a_bare_model_gets_unequal_slices_of_its_loaders_batches():
    task = Masked(batch_norm=True)
    loader = DataLoader(task.dataset("train"), 8)

    def engine_of(shares):
        torch.manual_seed(0)
        model = task.model().double()
        return oarlock.Engine(model, sgd()(model), rank_shares=shares, output_dir="run", overwrite=True)

    def work():
        sizes = []
        with engine_of([3, 1]) as engine:
            for batch in engine.batches(loader):
                engine.backward(task.loss(engine.model(batch[0]), batch))
                engine.update()
                sizes.append(len(batch[0]))
            divided = DataLoader(loader.dataset, 4, sampler=DistributedSampler(loader.dataset))
            messages = refusals(
                lambda: next(engine.batches(divided)),
                lambda: engine.backward(engine.model.eval()(batch[0]).sum()),
                lambda: engine_of("auto"),
            )
            return weights_of(engine), sizes, messages

    (weights, fast, messages), (_, slow, _) = on_ranks(2, work)
    assert (fast, slow) == ([6, 6, 6], [2, 2, 1])
    assert difference(weights, plain_loop(task, 8, 1, sgd())[0]) < 1e-9
    for message, cause in zip(
        messages, ["DistributedSampler", "of none of them", "fixed shares"], strict=True
    ):
        assert cause in message


class Gappy(Augmented):
    def __getitem__(self, index):
        if index % 5 < 2:
            raise oarlock.BadSample(f"sample {index} is unreadable")
        return super().__getitem__(index)


class WithBadSamples(Paced):
    def dataset(self, split):
        return Gappy(super().dataset(split))


@pytest.mark.long
def test_micro_batches_of_only_unreadable_samples_are_left_out_on_whichever_rank():
    settings = {"skip_bad_samples": True, "shuffle": False, "steps": 9}
    for shares in ("7,1", "auto"):
        work = partial(trained_without_predictions, rank_shares=shares, **settings)
        assert difference(on_ranks(2, work)[0], trained_without_predictions(**settings)) < 1e-9


def trained_without_predictions(**settings):
    return run_engine(WithBadSamples(96, noisy=False), **RECIPE, **settings)[0]


def command(*words):
    try:
        cli.main([str(word) for word in words])
    except SystemExit as end:
        assert not end.code


TASK = f"{__name__}:Paced"
FLAGS = [
    "--batch-size=16",
    "--micro-batch-size=2",
    "--precision=fp64",
    "--print-freq=1",
    "--set",
    "samples=103",
]


@pytest.mark.slow
def test_a_run_says_and_logs_its_shares_and_resumes_with_other_shares_and_ranks(capfd):
    Path("run.yaml").write_text(f"task: {TASK}\nnproc: 3\nrank_shares: [1, 2, 5]\n")
    command("train", TASK, *FLAGS, "--steps=11", "--output-dir=alone")
    command("train", TASK, *FLAGS, "--steps=6", "--output-dir=run", "--nproc=2", "--rank-shares=auto")
    printed = capfd.readouterr().out
    assert "Rank shares auto; micro-batches a step at first: 4,4" in printed and "Shares:     6,2" in printed
    assert [each.get("rank_shares") for each in lines("run", "train")] == [None] * 3 + [[6, 2]] * 3
    command("train", "run.yaml", "--steps=11", "--output-dir=run", "--resume")
    printed = capfd.readouterr()
    assert "micro-batches a step: 1,2,5" in printed.out and "--rank-shares 1,2,5 (was auto)" in printed.err
    assert difference(final_weights("run"), final_weights("alone")) < 1e-9


@pytest.mark.long
def test_replay_eval_and_predict_take_any_shares_and_compression_keeps_the_runs(capfd):
    def replayed(run, *flags):
        capfd.readouterr()
        command("replay", run, "--step=3", "--json", f"--task={TASK}", *flags)
        printed = capfd.readouterr()
        return json.loads(printed.out), printed.err

    shares = ["--nproc=2", "--rank-shares=3,1"]
    command("train", TASK, *FLAGS, "--steps=4", "--output-dir=run", "--nproc=2", "--rank-shares=auto")
    (alone, _), (dealt, _) = replayed("run"), replayed("run", *shares)
    assert alone["matches"] and dealt["matches"] and len(alone["samples"]) == 16
    assert dealt["samples"] == [pytest.approx(each) for each in alone["samples"]]
    scores = [
        oarlock.evaluate(Paced(), "run", batch_size=4, micro_batch_size=2, **each).loss
        for each in ({}, {"nproc": 2, "rank_shares": [1, 3]}, {"nproc": 2, "rank_shares": "auto"})
    ]
    assert scores == pytest.approx(scores[:1] * 3, abs=1e-12)
    rows = [oarlock.predict(Paced(), "run", **each) for each in ({}, {"nproc": 2, "rank_shares": [1, 3]})]
    assert torch.allclose(*rows, rtol=0, atol=1e-12)
    command("train", TASK, *FLAGS, "--steps=4", "--output-dir=lossy", "--compress=int8", *shares)
    assert "so the result depends on --rank-shares" in capfd.readouterr().err
    assert replayed("lossy")[0]["matches"]
    assert "the run had --rank-shares 3,1" in replayed("lossy", "--nproc=2")[1]


@pytest.mark.long
def test_verify_passes_and_an_automatic_micro_batch_size_leaves_several_to_deal(capfd):
    command("verify", TASK, "--nproc=2", "--layout=zero=1", "--rank-shares=3,1", "--batch-size=16")
    command("train", TASK, "--nproc=2", "--rank-shares=3,1", "--micro-batch-size=auto", "--output-dir=run")
    assert "micro-batches a step: 6,2" in capfd.readouterr().out

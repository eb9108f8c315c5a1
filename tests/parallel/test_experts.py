"""Mixtures of experts against a plain loop: expert parallelism, the balancing loss under pp, and the experts' load."""

import importlib
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import counting
import pytest
import torch
import torch.distributed as dist
from harness import difference, lines, on_ranks, run_engine, weights_of
from language_models import Deep, Language, hugging_face
from mixtures import FAMILIES, RECIPE, Mixture, check, plain_loop
from torch import nn
from torch.nn.utils import prune as pruning
from torch.testing._internal.distributed.fake_pg import FakeStore

import oarlock
from oarlock import torch_private
from oarlock.comm.group import Group
from oarlock.parallel import mesh
from oarlock.parallel.expert.layers import ExpertParallel
from oarlock.parallel.pipeline import p2p

transformers = pytest.importorskip("transformers")

FULL, SELECTIVE, GLOO = {"recompute": "full"}, {"recompute": "selective"}, {"shared_memory": False}
SEQUENCE, INTERLEAVED = {"sequence_parallel": True}, {"pipeline_schedule": "interleaved"}
ON_EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
SMALL_BUCKETS = {"bucket_mb": 1e-3}


class Lopsided(Mixture):
    """Its routers send every token to the first two experts, so the second of two ranks gets none."""

    def __init__(self, **changes):
        super().__init__("gpt_oss", **changes)

    def model(self):
        model = super().model()
        for layer in model.model.layers:
            layer.mlp.router.bias.data[2:] -= 30
        return model


class Partly(Mixture):
    def __init__(self, trains, **changes):
        super().__init__(**changes)
        self.trains = trains

    def model(self):
        model = super().model()
        for name, weight in model.named_parameters():
            weight.requires_grad_(self.trains(name))
        return model


class Adapted(Mixture):
    def __init__(self, **targets):
        super().__init__("qwen3_moe")
        self.targets = targets

    def model(self):
        import peft

        config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **self.targets)
        return peft.get_peft_model(super().model(), config)


def test_an_uneven_count_of_experts_and_the_balancing_loss_match_a_plain_loop():
    # Of five micro-batches, the last leaves one rank with a dummy.
    check(Mixture(), 2, [("ep=2", {}), ("ep=2,zero=3", FULL), ("pp=2", {})])


@pytest.mark.slow
def test_a_rank_whose_experts_get_no_token_joins_in_and_decays_them():
    (steps,) = check(Lopsided(), 2, [("ep=2", {}), ("ep=2,zero=1", GLOO | SELECTIVE)])
    assert [(step["expert_load"], step["idle_experts"]) for step in steps] == [(2, 0.5)] * 2


@pytest.mark.slow
def test_a_rank_without_samples_still_trains_its_experts():
    layouts = [("ep=2", {}), ("ep=2,zero=1", {}), ("ep=2,zero=2", FULL)]
    check(Mixture("qwen3_moe", samples=4), 2, layouts, batch_size=2)


@pytest.mark.slow
def test_experts_are_sharded_again_and_pass_through_a_pipeline():
    check(Mixture(samples=9), 4, [("ep=2,zero=3", {}), ("ep=2,pp=2,zero=1", {})])


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("policy", ["CPU_POLICY", "GPU_POLICY"])
@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (1, [("dp=1", {}), ("dp=1", FULL), ("dp=1", {"towers": "cpu,cpu"})]),
        (2, [(f"ep=2,zero={stage}", extra) for stage in range(4) for extra in (GLOO, FULL, SELECTIVE)]),
        (2, [("dp=2", {}), ("zero=3", {}), ("tp=2", SEQUENCE), ("pp=2", INTERLEAVED | FULL)]),
        (2, [("ep=2,zero=1", {"offload": "optimizer"}), ("ep=2,zero=3", {"offload": "parameters"})]),
        (3, [("ep=3", {}), ("ep=3,zero=3", {}), ("pp=3", {"pipeline_schedule": "gpipe"})]),
        (4, [*((f"ep=2,zero={stage}", {}) for stage in range(4)), ("ep=4", {}), ("ep=2,zero=3", FULL)]),
        (4, [(f"ep=2,shard=2,zero={stage}", {}) for stage in (1, 2, 3)]),
        (4, [("ep=2,tp=2", {}), ("ep=2,tp=2,zero=3", SEQUENCE | FULL), ("tp=2,pp=2", SEQUENCE)]),
        (4, [("ep=2,pp=2", INTERLEAVED), ("ep=2,pp=2,zero=2", {}), ("ep=2,pp=2,zero=3", FULL)]),
        (4, [("ep=2", SMALL_BUCKETS), ("ep=2,zero=1", SMALL_BUCKETS | FULL), ("ep=4", SMALL_BUCKETS)]),
        (4, [("ep=2,cp=2", {}), ("ep=2,cp=2,zero=3", FULL), ("cp=2,pp=2", {})]),
        (8, [("ep=2,tp=2,pp=2,zero=3", SEQUENCE), ("ep=2,pp=2,zero=3", {})]),
    ],
)
def test_every_layout_matches_a_plain_loop(ranks, layouts, policy, monkeypatch):
    monkeypatch.setattr(mesh, "CPU_POLICY", getattr(mesh, policy))
    check(
        Mixture(num_hidden_layers=4 if "pp=3" in str(layouts) or "interleaved" in str(layouts) else 2),
        ranks,
        layouts,
        shared_memory=policy == "CPU_POLICY",
    )


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"mixtral", "phimoe"}))
def test_transformers_mixtures_match_a_plain_loop(family):
    check(Mixture(family), 2, [("ep=2", {}), ("ep=2,zero=3", FULL), ("pp=2", {})])


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("task", [Mixture("phimoe"), Mixture(router_jitter_noise=0.1, attention_dropout=0.1)])
def test_a_router_that_draws_gives_the_result_of_one_process(task):
    expected = run_engine(task, **RECIPE)[0]
    for weights in on_ranks(
        2, lambda: [run_engine(task, layout=each, **RECIPE)[0] for each in ("ep=2", "pp=2")]
    )[0]:
        assert difference(weights, expected) < 2e-7


@pytest.mark.slow
@pytest.mark.long
def test_frozen_experts_frozen_routers_and_adapters_match_a_plain_loop():
    tasks = [
        Partly(lambda name: "experts" not in name),
        Partly(lambda name: "experts" in name),
        Partly(lambda name: "layers.1.mlp.experts.down" in name),
        Adapted(target_modules=["q_proj", "v_proj"]),
    ]
    check(tasks, 2, [("ep=2", {}), ("ep=2,zero=3", FULL), ("pp=2", {})])


@pytest.mark.slow
@pytest.mark.long
def test_a_header_with_many_router_logits_is_sent_in_two_parts(monkeypatch):
    monkeypatch.setattr(p2p, "_HEADER_BYTES", 48)
    check(Mixture(), 2, [("pp=2", {})])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "bound"), [pytest.param("fp32", 1e-5, marks=pytest.mark.long), ("bf16", 3e-3)]
)
def test_experts_run_as_grouped_products(precision, bound):
    # Of the first rank's three experts, one gets no token.
    task = Lopsided(samples=4, num_local_experts=6)

    def work():
        with counting.Products() as products:
            weights, _ = run_engine(task, layout="ep=2", **RECIPE | {"precision": precision})
        return weights, [
            [dtype, count] for (name, dtype), count in products.counts.items() if name == "_grouped_mm"
        ]

    (weights, products), (_, of_idle_rank) = on_ranks(2, work)
    # Two layers of two products, each once forward and twice backward.
    assert (products, of_idle_rank) == ([[{"fp32": "float32", "bf16": "bfloat16"}[precision], 12]], [])
    assert difference(weights, plain_loop(task)[0]) < bound


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("layout", "ranks"), [("ep=2,zero=2", 2), ("ep=2,zero=3", 4), ("ep=2,pp=2", 4)])
def test_half_precision_stays_near_a_plain_loop(layout, ranks):
    task, recipe = Mixture("gpt_oss", num_experts_per_tok=4), RECIPE | {"precision": "bf16"}
    weights, _ = on_ranks(ranks, lambda: run_engine(task, layout=layout, **recipe))[0]
    assert 1e-6 < difference(weights, plain_loop(task)[0]) < 3e-3


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "extra", "balanced"),
    [("ep=2", {}, False), ("ep=2,zero=3", FULL, True), ("pp=2", {}, True)],
    ids=str,
)
def test_compiled_blocks_match_a_plain_loop(layout, extra, balanced):
    class Even(Mixture):
        """Each new length would cost more graphs."""

        def dataset(self, split):
            return [each[:3].repeat(2) for each in super().dataset(split)[: 8 if split == "train" else 2]]

    with counting.graphs():
        check(Even(balanced=balanced), 2, [(layout, extra | {"compile": True})])


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("layout", "ranks"), [("dp=1", 1), ("ep=2", 2)])
def test_compiled_layers_share_their_graphs(layout, ranks):
    def work():
        task = Deep("mixtral", lengths=(9,) * 4 * ranks, experts="grouped_mm", num_local_experts=4)
        with counting.graphs("eager") as graphs:
            _, reports = run_engine(task, layout=layout, compile=True, **RECIPE | {"precision": "bf16"})
        assert reports[0]["expert_load"] > 1
        return [graphs.runs_with(name) for name in ("scaled_dot_product_attention", "topk")]

    # Of a rank's two micro-batches, the first is eager.
    assert on_ranks(ranks, work)[0] == [[12], [12]]


def test_the_load_is_logged_and_costs_no_read_of_the_device(monkeypatch, capsys):
    monkeypatch.setattr(mesh, "CPU_POLICY", mesh.GPU_POLICY)

    def reads(task):
        with oarlock.Engine(task, **RECIPE | {"precision": "fp32"}) as engine:
            first, second = engine.batches()
            engine.step(first)
            with counting.HostReads() as seen:
                engine.step(second)
        return Counter(seen.names)

    assert reads(Mixture(experts="grouped_mm")) == reads(Language("mistral", samples=12, num_hidden_layers=2))
    # transformers' grouped products have no float64.
    oarlock.train(Mixture(experts="grouped_mm"), output_dir="run", print_freq=1, workers=0, **RECIPE)
    for line, step in zip(lines("run", "train"), plain_loop(Mixture())[1], strict=True):
        assert {key: line[key] for key in step} == pytest.approx(step, rel=1e-6)
    assert "expert_load 1." in capsys.readouterr().out and "expert_load" not in lines("run", "val")[0]


@pytest.mark.slow
@pytest.mark.long
def test_predictions_are_those_of_one_process():
    class Predicting(Mixture):
        def predictions(self, output, batch):
            return output.logits[:, 0]

    def predicted(**settings):
        with oarlock.Engine(Predicting(), **RECIPE | settings) as engine:
            return engine.predict("val")

    expected = predicted()
    assert len(expected) == 5
    for each in on_ranks(2, lambda: predicted(layout="ep=2")):
        assert (each - expected).abs().max() < 1e-9


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("meta", [False, True])
def test_checkpoints_move_between_ep_and_other_layouts(meta):
    task = Mixture(meta=meta)
    recipe = RECIPE | {
        "optimizer": "adamw",
        "momentum": None,
        "lr": 1e-3,
        "batch_size": 2,
        "micro_batch_size": 1,
    }
    recipe = {key: value for key, value in recipe.items() if value is not None}
    legs = [("ep=2", 2), ("zero=3", 2), ("ep=2,zero=3", 4), ("ep=3,zero=1", 3), ("ep=2,pp=2", 4), ("dp=1", 1)]

    def step(layout, resume):
        with oarlock.Engine(task, layout=layout, output_dir="run", resume=resume, **recipe) as engine:
            engine.step(next(iter(engine.batches())))
            engine.save()
            return weights_of(engine)

    for number, (layout, ranks) in enumerate(legs):
        weights = on_ranks(ranks, lambda layout=layout, number=number: step(layout, number > 0))[0]
    assert difference(weights, run_engine(task, **recipe)[0]) < 1e-6


@pytest.mark.slow
@pytest.mark.long
def test_every_rank_has_the_whole_model_after_closing():
    def work():
        with oarlock.Engine(Mixture(), layout="ep=2", **RECIPE) as engine:
            for batch in engine.batches():
                engine.step(batch)
        return engine.model.state_dict(), engine.model(torch.arange(1, 6)[None]).logits.detach()

    (weights, logits), (others, other_logits) = on_ranks(2, work)
    assert difference(weights, plain_loop(Mixture())[0]) < 2e-7 and difference(weights, others) == 0
    assert torch.equal(logits, other_logits)


def ranks_of(size, rank=0):
    return SimpleNamespace(experts=SimpleNamespace(size=size, rank=rank))


def test_what_cannot_be_split_is_refused_by_name():
    def mixtral(change=lambda experts: None):
        model = hugging_face("mixtral", num_hidden_layers=1, num_local_experts=3)
        change(model.model.layers[0].mlp.experts)
        return model

    def subclass(experts):
        experts.__class__ = type("Capped", (type(experts),), {"forward": lambda *arguments: arguments[1]})

    def prune(experts):
        pruning.identity(experts, "down_proj")

    for model, ranks, words in [
        (nn.Linear(2, 2), 2, "finds no experts in this Linear; leave ep out"),
        (mixtral(), 4, r"more than the number of experts in model.layers.0.mlp.experts, 3; use ep=3 or less"),
        (mixtral(subclass), 2, "cannot split model.layers.0.mlp.experts, a Capped"),
        (mixtral(prune), 2, "cannot split model.layers.0.mlp.experts.down_proj_orig"),
        (mixtral(lambda experts: setattr(experts, "forward", print)), 2, "has a forward of its own"),
    ]:
        with pytest.raises(oarlock.BadInput, match=words):
            ExpertParallel(model, ranks_of(ranks))


@pytest.mark.slow
@pytest.mark.long
def test_merged_adapters_and_other_kinds_of_experts_are_refused():
    (merged := Adapted(**ON_EXPERTS).model()).merge_adapter()
    for model, words in [
        (merged, "the adapter on the experts of base_model.model.model.layers.0.mlp.experts"),
        (hugging_face("jetmoe", kv_channels=4), "a JetMoeParallelExperts|a JetMoeMoA"),
    ]:
        with pytest.raises(oarlock.BadInput, match=words):
            ExpertParallel(model, ranks_of(2))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [(2, [("ep=2", {}), ("ep=2,zero=3", FULL)]), (4, [("ep=2,zero=3", {}), ("ep=2,pp=2", {})])],
)
def test_adapters_on_the_experts_match_a_plain_loop(ranks, layouts):
    check(Adapted(**ON_EXPERTS), ranks, layouts)


class HalfBase(Adapted):
    def model(self):
        for weight in (model := super().model()).parameters():
            weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
        return model


@pytest.mark.long
def test_adapters_on_experts_that_are_stored_in_half_precision():
    task, recipe = HalfBase(**ON_EXPERTS), RECIPE | {"precision": "bf16"}
    split, alone = (
        on_ranks(2, lambda: run_engine(task, layout="ep=2,zero=3", **recipe))[0],
        run_engine(task, **recipe),
    )
    for ours, theirs in zip(split[1], alone[1], strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx(
            (theirs["loss"], theirs["grad_norm"]), rel=0.05
        )


@pytest.mark.slow
@pytest.mark.long
def test_fake_tensors_get_an_even_load():
    dist.init_process_group("fake", rank=3, world_size=4, store=FakeStore())
    try:
        with torch_private.fake_tensors():
            model = hugging_face("mixtral", num_hidden_layers=1, num_local_experts=8)
            split = ExpertParallel(model, SimpleNamespace(experts=Group(dist.group.WORLD)))
            split.apply()
            mlp, seen = model.model.layers[0].mlp, []
            for name, weight in list(mlp.experts.named_parameters()):
                setattr(mlp.experts, name, nn.Parameter(weight[6:]))
            mlp.experts.act_fn.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
            mlp(torch.randn(2, 12, 16)).sum().backward()
    finally:
        dist.destroy_process_group()
    assert split.regions["model.layers.0.mlp.experts.down_proj"].spans[0] == ((6, 8),)
    # A quarter of four ranks' 24 tokens, each of which goes to two experts.
    assert seen == [48] and mlp.experts.down_proj.grad.shape == (2, 16, 24)


class Penalised(Mixture):
    def model(self):
        self.built = super().model()
        return self.built

    def loss(self, output, batch):
        loss = super().loss(output, batch)
        penalty = sum(each.norm() / each.shape[0] for each in self.built.parameters())
        return oarlock.Mean(loss.total + 0.1 * penalty * loss.count, loss.count)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [("ep=2", {}), ("ep=2,zero=3", {}), ("ep=2", {"compile": True})]),
        (4, [("ep=2,zero=3", {}), ("ep=2,tp=2", {}), ("ep=2,pp=2", {})]),
    ],
)
def test_a_loss_that_reads_the_experts_gets_all_of_them(ranks, layouts):
    with counting.graphs():
        check(Penalised(), ranks, layouts)


@pytest.mark.slow
@pytest.mark.long
def test_a_model_or_a_callback_that_takes_some_experts_for_all_is_refused():
    class Peeking(Mixture):
        def model(self):
            mlp = (model := super().model()).model.layers[1].mlp
            mlp.register_forward_hook(lambda module, _, output: output + module.experts.down_proj.mean())
            return model

    @torch.no_grad()
    def normalise(engine, _):
        (weight := engine.model.model.layers[1].mlp.experts.down_proj).div_(weight.norm())

    with pytest.raises(oarlock.BadInput, match=r"reads model.layers.1.mlp.experts.down_proj outside its own"):
        on_ranks(2, lambda: run_engine(Peeking(), layout="ep=2", **RECIPE))
    with pytest.raises(oarlock.BadInput, match=r"reduces model.layers.1.mlp.experts.down_proj .* under ep"):
        oarlock.train(Mixture(), nproc=2, layout="ep=2", callbacks=[normalise], output_dir="run", **RECIPE)


def classes_of_experts():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(
            r"^@use_experts_implementation.*\nclass (\w+)", path.read_text(), re.MULTILINE
        ):
            yield getattr(
                importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name
            )


class AnyConfig:
    _experts_implementation, moe_latent_size = "eager", None

    def __getattr__(self, name):
        if "act" in name and "after" not in name:
            return "silu"
        return 1e-5 if "eps" in name else 0.7 if "limit" in name or "alpha" in name else 6


@pytest.mark.slow
@pytest.mark.long
def test_every_class_of_transformers_experts_computes_as_its_own_loop_or_is_refused():
    agreeing, unbuilt = [], []
    for kind in classes_of_experts():
        try:
            model = nn.ModuleDict({"experts": kind(AnyConfig())}).double()
        except TypeError:
            unbuilt.append(kind.__name__)
            continue
        inputs = [torch.randn(7, 6, dtype=torch.float64), torch.rand(7, 2, dtype=torch.float64)]
        leaves = [*(each.requires_grad_() for each in inputs), *map(nn.init.normal_, model.parameters())]
        choices, results = torch.rand(7, 5).argsort()[:, :2], []
        try:
            split = ExpertParallel(model, SimpleNamespace(experts=Group()))
        except oarlock.BadInput as error:
            assert "post_expert_norm.weight" in str(error)
            continue
        for _ in range(2):
            output = model.experts(inputs[0], choices, inputs[1])
            results.append([output, *torch.autograd.grad(output.sin().sum(), leaves)])
            split.apply()
        # Some compute a part in float32.
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, msg=kind.__name__)
        agreeing.append(kind.__name__)
    assert len(agreeing) > 10 * len(unbuilt) and "GptOssExperts" in agreeing

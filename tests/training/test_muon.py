"""`--optimizer muon`, against torch's own Muon and AdamW in a plain loop.

Muon rounds each matrix's momentum to bfloat16. Float64 gradients that differ in the order of their sums almost always
round alike, and then the updates have the same bits. Where a model has float32 parts they may not, so such a model is
compared with that rounding switched off on both sides.
"""

import pytest
import torch
from harness import difference, final_weights, on_ranks, run_engine, weights_of
from language_models import Language, hugging_face
from torch import nn
from toys import Masked, Regression
from whole_optimizers import plain_loop

import oarlock
from oarlock import cli
from oarlock.training.optim import hidden_matrices

RECIPE = {"batch_size": 6, "micro_batch_size": 2, "shuffle": False, "clip_norm": 0.5, "precision": "fp64"}
RECIPE |= {"optimizer": "muon", "steps": 3}


class ByMatrix:
    """torch's Muon on views of the weights, which `view` gives."""

    def __init__(self, weights, view, lr, **options):
        self.param_groups, self.view = [{"params": weights}], view
        self.matrices = [each for weight in weights for each in view(weight.detach())]
        self.muon = torch.optim.Muon(self.matrices, lr, adjust_lr_fn="match_rms_adamw", **options)

    def step(self):
        gradients = [each for weight in self.param_groups[0]["params"] for each in self.view(weight.grad)]
        for matrix, gradient in zip(self.matrices, gradients, strict=True):
            matrix.grad = gradient
        self.muon.step()


def by_hand(is_hidden, view=lambda each: [each], lr=1e-3, muon=None, adamw=None):
    def make(model):
        named = dict(model.named_parameters())
        hidden = [named.pop(name) for name in list(named) if is_hidden(name, named[name])]
        return [
            ByMatrix(hidden, view, lr, **{"weight_decay": 0.01} | (muon or {})),
            torch.optim.AdamW(named.values(), lr, **adamw or {}),
        ]

    return make


def of_masked(name, _):
    return name.endswith(("up.weight", "down.weight"))


def gap(found, task, make):
    wanted = plain_loop(task, make, 3)[0].state_dict()
    return difference(found, {key: wanted[key] for key in found})


@pytest.mark.oldest
def test_a_gpt_is_trained_as_by_torchs_muon_and_adamw_in_each_layout():
    task, layouts = Language(layers=2), ["zero=3", "tp=2"]
    # Adam would blow up the rounding noise that is the gradient of the keys' bias.
    make = by_hand(lambda name, each: "blocks" in name and each.ndim == 2, lr=0.02, adamw={"eps": 1e-4})
    options = RECIPE | {"lr": 0.02, "adam_epsilon": 1e-4}
    for found in on_ranks(2, lambda: [run_engine(task, layout=each, **options)[0] for each in layouts])[0]:
        assert gap(found, task, make) < 1e-9


@pytest.mark.unit
@pytest.mark.parametrize(
    ("settings", "muon", "adamw"),
    [
        ({}, {}, {}),
        ({"momentum": 0.7, "beta2": 0.9}, {"momentum": 0.7}, {"betas": (0.7, 0.9)}),
        ({"nesterov": False, "amsgrad": True}, {"nesterov": False}, {"amsgrad": True}),
        ({"nesterov": True, "weight_decay": 0.5}, {"weight_decay": 0.5}, {"weight_decay": 0.5}),
        (
            {"weight_decay": 0.5, "no_decay": "up.weight,down.weight"},
            {"weight_decay": 0},
            {"weight_decay": 0.5},
        ),
    ],
)
def test_each_setting_reaches_the_half_that_has_it(settings, muon, adamw):
    found = run_engine(Masked(), **RECIPE, **settings)[0]
    assert gap(found, Masked(), by_hand(of_masked, muon=muon, adamw=adamw)) < 1e-12


@pytest.mark.unit
def test_the_schedule_and_the_tasks_factors_act_on_both_halves():
    class Task(Masked):
        def lr_factors(self, model):
            return {"1.up.weight": 0.5, "0.weight": 0.25}

    with oarlock.Engine(Task(), **RECIPE, lr=0.8, warmup_steps=4) as engine:
        engine.step(next(engine.batches()))
        rates = [[group["lr"] for group in each.param_groups] for each in engine.optimizer]
    assert rates == [[0.4, 0.2], [0.4, 0.1]]


class Convolutional(Masked):
    def model(self):
        layers = [nn.Conv2d(1, 4, 1), nn.Conv2d(4, 6, 3, padding=1), nn.Conv2d(6, 6, 3, padding=1, groups=6)]
        layers = [each for layer in layers for each in (layer, nn.Tanh())]
        return nn.Sequential(nn.Unflatten(1, (1, 2, 3)), *layers, nn.Flatten(), nn.Linear(36, 12))


class ChannelsLast(Convolutional):
    def model(self):
        return super().model().to(memory_format=torch.channels_last)


@pytest.mark.unit
@pytest.mark.parametrize("task", [Convolutional(), ChannelsLast()])
def test_a_convolution_is_a_matrix_with_a_row_for_each_filter(task):
    make = by_hand(lambda name, _: name == "3.weight", lambda each: [each.flatten(1)])
    assert gap(run_engine(task, **RECIPE)[0], Convolutional(), make) < 1e-12


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        pytest.param(2, ["ep=2,zero=3"], marks=pytest.mark.slow),
        pytest.param(2, ["zero=1", "zero=3", "tp=2", "pp=2", "ep=2"], marks=pytest.mark.long),
        pytest.param(4, ["tp=2,zero=1", "tp=2,zero=3", "ep=2,zero=1", "ep=2,zero=3"], marks=pytest.mark.long),
    ],
)
def test_each_expert_is_a_matrix_and_stays_where_it_is(ranks, layouts, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    task = Language("mixtral", num_hidden_layers=2, num_local_experts=4)
    make = by_hand(lambda name, _: "_proj" in name, lambda each: list(each) if each.ndim == 3 else [each])

    def work(layout):
        with oarlock.Engine(task, layout=layout, **RECIPE) as engine:
            owners = engine._trainer.optimizers.shards.owners
            assert not (owners and any("experts" in name for name in owners.owner))
            for batch in engine.batches():
                engine.step(batch)
            return weights_of(engine)

    for found in on_ranks(ranks, lambda: list(map(work, layouts)))[0]:
        assert gap(found, task, make) < 1e-7


def layers_of(model, **options):
    hidden = set.union(*hidden_matrices.find(model, **options))
    return [name.removesuffix(".weight") for name, each in model.named_parameters() if each in hidden]


def chain(*names):
    return nn.ModuleDict({name: nn.Linear(4, 4) for name in names})


@pytest.mark.unit
def test_without_blocks_all_layers_are_hidden_but_the_first_the_last_and_the_heads():
    assert layers_of(chain("a", "b", "policy_head", "c", "d")) == ["b", "c"]
    assert layers_of(chain("a", "b", "c", "d"), heads=["b"]) == ["c"]
    nested = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(4)))
    assert layers_of(nested) == ["1.0", "2.0"]
    tied = chain("a", "b", "c", "d")
    tied.c.weight = tied.d.weight
    assert layers_of(tied) == ["b"]


@pytest.mark.unit
def test_recurrent_attention_and_normalised_weights_are_matrices():
    normalised = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    parts = [nn.Embedding(4, 4), nn.GRU(4, 4), nn.MultiheadAttention(4, 2), normalised, nn.Linear(4, 2)]
    model = nn.Module()
    model.a, model.b, model.c, model.d, model.e = parts
    model.positions = nn.Parameter(torch.zeros(4, 4))
    wanted = "b.weight_ih_l0 b.weight_hh_l0 c.in_proj_weight c.out_proj d.parametrizations.weight.original1"
    assert layers_of(model) == wanted.split()


@pytest.mark.slow
def test_routers_and_heads_are_not_hidden_and_adapters_follow_their_layers():
    import peft

    model = hugging_face("qwen2_moe", num_hidden_layers=1, num_experts=4, moe_intermediate_size=8)
    wanted = [f"self_attn.{each}_proj" for each in "qkvo"] + [
        "mlp.experts.gate_up_proj",
        "mlp.experts.down_proj",
    ]
    wanted += [f"mlp.shared_expert.{each}_proj" for each in ("gate", "up", "down")]
    assert sorted(layers_of(model)) == sorted(f"model.layers.0.{each}" for each in wanted)
    model = hugging_face("llama", num_hidden_layers=1)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"]))
    adapters = [name.partition("self_attn.")[2] for name in layers_of(adapted) if "lora" in name]
    assert adapters == ["q_proj.lora_A.default", "q_proj.lora_B.default"]


@pytest.mark.unit
def test_a_half_that_has_no_parameters_is_refused_where_a_setting_names_it():
    class OnlyMatrices(Masked):
        def model(self):
            (model := super().model().requires_grad_(False))[1].up.weight.requires_grad_()
            return model

    with pytest.raises(oarlock.BadInput, match="finds no hidden matrix"):
        oarlock.Engine(Regression(), **RECIPE)
    with pytest.raises(oarlock.BadInput, match="--beta2 applies to AdamW, and Muon has all"):
        oarlock.Engine(OnlyMatrices(), beta2=0.9, **RECIPE)
    with oarlock.Engine(OnlyMatrices(), **RECIPE) as engine:
        assert isinstance(engine.optimizer, torch.optim.Muon)


def test_the_banner_says_which_parameters_went_where_and_a_resume_is_exact(capfd):
    def stop(engine, report):
        if report.step == 2:
            engine.stop()

    oarlock.train(Masked(), output_dir="run", callbacks=[stop], **RECIPE)
    printed = capfd.readouterr().out
    assert (
        "Muon+AdamW at learning rate 0.001\nMuon has 67.7% of the trained values: *.up, *.down\n" in printed
    )
    assert "AdamW has 32.3% of the trained values: 0.weight, 4.weight; 10 vectors\n" in printed
    oarlock.train(Masked(), output_dir="run", resume=True, layout="zero=3", nproc=2)
    assert gap(final_weights("run"), Masked(), by_hand(of_masked)) < 1e-9


@pytest.mark.long
def test_verify_accepts_muon_on_a_model_with_float32_parts(capfd):
    words = "language_models:Language --set family=llama --optimizer muon --layout tp=2 --micro-batch-size 3"
    assert cli.run(["verify", *words.split(), "--batch-size", "6", "--schedule", "cosine"]) == 0
    assert "Muon orthogonalises in the weights' precision" in "".join(capfd.readouterr())

"""Models on the meta device, filled by seed or from files."""

import pytest
import torch
from harness import difference, on_ranks, run_engine, weights_of
from language_models import Language
from safetensors.torch import save_file
from torch import nn
from toys import Masked, plain_loop, sgd

import oarlock
from oarlock.parallel import meta_init

LAYOUTS = ["zero=1", "zero=3", "tp=2,zero=3", "pp=2,zero=2", "tp=2,pp=2"]
EXACT = {"precision": "fp64", "batch_size": 8, "micro_batch_size": 2, "shuffle": False, "lr": 0.1}


def first(task, **settings):
    with oarlock.Engine(task, **settings) as engine:
        return weights_of(engine)


@pytest.mark.parametrize("family", ["gpt", "gpt2", "llama"])
@pytest.mark.slow
def test_seeded_first_weights_are_the_same_in_every_layout(family):
    task = Language(family, meta=True)
    expected = first(task)
    for layout, weights in zip(
        LAYOUTS, on_ranks(4, lambda: [first(task, layout=name) for name in LAYOUTS])[0], strict=True
    ):
        assert difference(weights, expected) == 0, layout
    assert difference(first(task, seed=1), expected) > 0


def test_the_models_own_initialiser_is_used_and_ties_are_kept():
    weights = first(Language("gpt2", meta=True, hidden_size=128))
    assert torch.equal(weights["lm_head.weight"], weights["transformer.wte.weight"])
    assert weights["transformer.h.0.mlp.c_fc.weight"].std() == pytest.approx(0.02, rel=0.05)
    # GPT-2's parent modules scale this one down by the depth.
    assert weights["transformer.h.0.mlp.c_proj.weight"].std() == pytest.approx(0.02 / 8**0.5, rel=0.05)
    assert (weights["transformer.ln_f.weight"] == 1).all()
    assert not torch.equal(
        weights["transformer.h.0.mlp.c_fc.weight"], weights["transformer.h.1.mlp.c_fc.weight"]
    )


@pytest.mark.parametrize("source", ["file", "folder", pytest.param("shards", marks=pytest.mark.slow)])
def test_a_meta_model_filled_from_files_trains_as_the_plain_one(source):
    torch.manual_seed(0)
    model = Language("llama").model()
    if source == "file":
        save_file(model.state_dict(), path := "weights.safetensors")
    else:
        model.save_pretrained(path := "pretrained", max_shard_size="8KB" if source == "shards" else "1GB")
    layouts, task = LAYOUTS[1:] if source == "shards" else LAYOUTS[2:3], Language("llama", meta=True)
    results = on_ranks(
        4, lambda: [run_engine(task, layout=name, init_from=path, **EXACT)[0] for name in layouts]
    )[0]
    # This holds only if the rotary frequencies, which no file has, were rebuilt.
    expected, _ = plain_loop(Language("llama"), 8, 1, sgd())
    assert all(difference(weights, expected) < 1e-7 for weights in results)


def test_no_rank_ever_holds_more_than_its_shards_and_one_block(monkeypatch):
    def work():
        task, peaks = Language(meta=True), []
        model, make = task.model(), meta_init.MetaInit._make

        def watched(self, path, names):
            made = make(self, path, names)
            real = [getattr(each, "_local_tensor", each) for each in model.parameters() if not each.is_meta]
            peaks.append(sum(each.numel() for each in (*real, *made.values())))
            return made

        monkeypatch.setattr(meta_init.MetaInit, "_make", watched)
        task.model, full = lambda: model, sum(each.numel() for each in model.parameters())
        oarlock.Engine(task, layout="zero=3").close()
        return max(peaks) / full

    assert max(on_ranks(4, work)) < 0.45


class Gate(nn.Module):
    def __init__(self, kind):
        super().__init__()
        if kind == "parameter":
            self.gate = nn.Parameter(torch.ones(12))
        else:
            self.register_buffer("gate", torch.ones(12, dtype=torch.bool), persistent=False)


@pytest.mark.parametrize("kind", ["parameter", "buffer"])
def test_a_tensor_that_nothing_fills_is_refused(kind):
    class Task(Masked):
        def model(self):
            with torch.device("meta"):
                return nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), Gate(kind))

    with pytest.raises(
        oarlock.BadInput, match=r"2\.gate is on the meta device.*give Gate a reset_parameters"
    ):
        oarlock.train(Task(), nproc=2, layout="zero=3")


def test_adapters_on_a_meta_model_start_as_peft_starts_them(capfd):
    import peft

    class Adapted(Language):
        def model(self):
            with torch.device("meta"):
                return peft.get_peft_model(super().model(), peft.LoraConfig(r=2, target_modules=["q_proj"]))

    Language("llama", num_hidden_layers=5).model().save_pretrained("pretrained")
    weights = first(Adapted("llama", meta=True), init_from="pretrained")
    adapters = [(".lora_A." in key, bool(value.any())) for key, value in weights.items() if ".lora_" in key]
    assert set(adapters) == {(True, True), (False, False)}
    assert "also holds model.layers.4." in capfd.readouterr().err

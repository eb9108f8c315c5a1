"""Frozen weights are named by digest, or stored once for a run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from chat_models import save
from harness import difference, final_weights
from language_models import Language
from safetensors.torch import load_file, save_file
from torch import nn
from toys import Masked, plain_loop, sgd

import oarlock
from oarlock import cli
from oarlock.checkpoint import export

RECIPE = {"batch_size": 8, "lr": 0.1, "shuffle": False, "precision": "fp64", "output_dir": "run"}
FROZEN = {"0.weight", "0.bias"}


class Probe(Masked):
    def model(self):
        return nn.Sequential(nn.Linear(6, 12000).requires_grad_(False), nn.Linear(12000, 12)).double()


def keys_in(checkpoint):
    return {key for path in Path(checkpoint).glob("model/*") for key in load_file(path)}


@pytest.fixture
def expected():
    torch.manual_seed(0)
    save_file(Probe().model().state_dict(), "base.safetensors")
    return plain_loop(Probe(), 8, 2, sgd())[0]


@pytest.mark.unit
def test_weights_from_a_file_are_not_copied_and_a_resume_checks_that_file(expected, capfd):
    oarlock.train(Probe(), init_from="base.safetensors", epochs=1, **RECIPE)
    assert not keys_in("run/checkpoints/step-3") & FROZEN and not list(
        Path("run/checkpoints").glob("frozen*")
    )
    Path("base.safetensors").rename("moved.safetensors")
    with pytest.raises(oarlock.BadInput, match=r"came from .*base.safetensors .* gone.*--init-from"):
        oarlock.train(Probe(), resume=True, epochs=2, **RECIPE)
    save_file(Probe().model().state_dict(), "base.safetensors")
    with pytest.raises(oarlock.BadInput, match="has another digest"):
        oarlock.train(Probe(), resume=True, epochs=2, **RECIPE)
    assert cli.run(["export", "run", "a.safetensors"]) == 2 and "--base" in capfd.readouterr().err
    assert cli.run(["export", "run", "a.safetensors", "--base", "moved.safetensors"]) == 0
    oarlock.train(Probe(), resume=True, epochs=2, init_from="moved.safetensors", **RECIPE)
    assert (
        difference(final_weights("run"), expected) < 1e-9 and not keys_in("run/checkpoints/step-6") & FROZEN
    )


def test_others_are_stored_once_and_move_with_their_run(expected):
    oarlock.train(Probe(), epochs=1, save_steps=1, nproc=2, layout="zero=3", **RECIPE)
    oarlock.train(Probe(), resume="run/checkpoints/step-2", epochs=1, **RECIPE | {"output_dir": "branch"})
    shutil.rmtree("run")
    Path("branch").rename("run")
    oarlock.train(Probe(), resume=True, epochs=2, save_steps=1, **RECIPE)
    assert difference(final_weights("run"), expected) < 1e-9
    assert (
        len(list(Path("run/checkpoints").glob("frozen*"))) == 1
        and not keys_in("run/checkpoints/step-6") & FROZEN
    )


@pytest.mark.unit
def test_what_has_changed_or_may_be_replaced_is_not_named(expected):
    def change(engine, report):
        if (report.step, report.split) == (1, "train"):
            engine.model[0].bias.data[[0, 1021]] = engine.model[0].bias.data[[1021, 0]]

    oarlock.train(Probe(), init_from="base.safetensors", callbacks=[change], **RECIPE)
    assert keys_in("run/checkpoints/step-3") & FROZEN == {"0.bias"}
    oarlock.train(Probe(), init_from="run/best.safetensors", **RECIPE | {"output_dir": "next"})
    shutil.rmtree("run")
    assert cli.run(["export", "next", "a.safetensors"]) == 0
    assert difference(load_file("a.safetensors"), final_weights("next")) == 0


@pytest.mark.unit
def test_an_export_over_the_first_weights_leaves_the_checkpoints_whole(expected):
    with oarlock.Engine(Probe(), init_from="base.safetensors") as engine:
        engine.step(next(engine.batches()))
        engine.save("saved")
        engine.export("base.safetensors")
    assert cli.run(["export", "saved", "a.safetensors"]) == 0
    assert difference(load_file("a.safetensors"), load_file("base.safetensors")) == 0


@pytest.mark.filterwarnings("ignore:Model has `tie_word")
@pytest.mark.parametrize("kind", ["experts", "dora", "head"])
def test_merging_gives_pefts_model_under_the_hubs_keys_and_in_shards(kind, monkeypatch):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    save(*(["mixtral"] if kind == "experts" else []), tie_word_embeddings=kind == "head")
    options = {"dora": {"use_dora": True, "use_rslora": True}, "head": {"modules_to_save": ["lm_head"]}}.get(
        kind, {}
    )

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained("tiny")

    class Adapted(Language):
        def model(self):
            return peft.get_peft_model(base(), peft.LoraConfig(r=2, target_modules=["q_proj"], **options))

    oarlock.train(Adapted("llama", samples=4), init_from="tiny", lr=0.5, output_dir="run")
    monkeypatch.setattr(export, "SHARD_BYTES", 20_000)
    assert cli.run(["export", "run", "merged", "--merge"]) == 0
    assert not any("experts" in key for key in keys_in("run/checkpoints/step-1"))
    ids, theirs = torch.tensor([[3, 1, 4]]), peft.PeftModel.from_pretrained(base(), "run/model")
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained("merged")(ids).logits, theirs(ids).logits
    )
    files = json.loads(Path("merged/model.safetensors.index.json").read_text())["weight_map"]
    assert files.keys() - {"lm_head.weight"} == load_file("tiny/model.safetensors").keys() - {
        "lm_head.weight"
    }
    assert len(set(files.values())) > 1

"""Hugging Face folders, against what transformers and peft themselves write and read."""

from pathlib import Path

import pytest
import torch
from harness import difference, final_weights, on_ranks, weights_of
from language_models import VOCABULARY, Language, hugging_face
from safetensors.torch import load_file, save_file

import oarlock
from oarlock import cli
from oarlock.checkpoint import rearrangement

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

WEIGHTS = "model.safetensors"
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
IDS = torch.tensor([[3, 1, 4, VOCABULARY - 1]])


def tiny(family):
    if family == "vit":
        return transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
    if family == "gemma3":
        text = hugging_face("gemma3_text", num_hidden_layers=1).config
        config = transformers.Gemma3Config(text_config=text, vision_config=VISION, mm_tokens_per_image=4)
        return transformers.Gemma3ForConditionalGeneration(config)
    # More than ten experts show whether they are sorted as numbers.
    changes = {"mixtral": {"num_local_experts": 11}, "qwen3_moe": EXPERTS}.get(family, {})
    return hugging_face(family, num_hidden_layers=2, **changes)


class Of(Language):
    def __init__(self, build, meta=False):
        super().__init__("any", meta, samples=4)
        self.build = build

    def model(self):
        with torch.device("meta" if self.meta else "cpu"):
            return self.build()


def check_round_trip(families, ranks, layout):
    def work():
        for family in families:
            task = Of(lambda family=family: tiny(family), meta=True)
            with oarlock.Engine(task, init_from=family, layout=layout) as engine:
                engine.export(f"{family}.safetensors")
                engine.export(f"{family}-live")
                engine.save(f"{family}-saved")

    models = {family: tiny(family) for family in families}
    for family, model in models.items():
        model.save_pretrained(family)
    on_ranks(ranks, work)
    for family, model in models.items():
        theirs = load_file(f"{family}/{WEIGHTS}")
        assert theirs.keys() - model.state_dict().keys()
        assert difference(load_file(f"{family}.safetensors"), model.state_dict()) == 0
        assert cli.run(["export", f"{family}-saved", "--output", f"{family}-later"]) == 0
        for folder in ("live", "later"):
            assert difference(load_file(f"{family}-{folder}/{WEIGHTS}"), theirs) == 0


def test_models_that_transformers_converts_are_loaded_and_exported_under_its_keys():
    check_round_trip(["gemma3", "vit", "qwen3_moe", "gpt_neox"], 1, "dp=1")


def test_shards_of_stacked_experts_are_loaded_and_exported():
    check_round_trip(["mixtral"], 2, "zero=3")


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("layout", ["ep=4", "ep=2,zero=3", "ep=2,pp=2"])
def test_each_ranks_experts_are_loaded_and_exported(layout):
    check_round_trip(["mixtral", *["qwen3_moe"] * (layout != "ep=4")], 4, layout)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("layout", ["zero=3", "tp=2,zero=3", "pp=2,zero=2"])
def test_converted_models_are_loaded_and_exported_in_any_layout(layout):
    check_round_trip(["mixtral", "qwen3_moe", "gpt_neox"], 4, layout)


def test_a_recorded_rearrangement_repeats_it_and_arithmetic_is_refused():
    def rearrange(state):
        left, right = state["a"].chunk(2, dim=1)
        permuted = state["b"].view(2, 2, 3).transpose(0, 1).reshape(4, 3)
        return {"row": right.contiguous()[2], "fused": torch.cat([left, permuted], -1)[1:], "b": state["b"].T}

    state = {"a": torch.randn(5, 6)[1:], "b": torch.randn(3, 4).T.contiguous()}
    meta = {key: torch.empty(value.shape, device="meta") for key, value in state.items()}
    recorded = rearrangement.record(rearrange, meta)
    results = rearrangement.evaluate(list(recorded.values()), state)
    assert difference(dict(zip(recorded, results, strict=True)), rearrange(state)) == 0
    with pytest.raises(rearrangement.NotRearranged):
        rearrangement.record(lambda state: {"a": state["a"] * 2}, meta)


def test_weights_that_only_the_task_ties_are_exported_under_both_keys():
    def tied():
        model = tiny("llama")
        model.lm_head.weight = model.model.embed_tokens.weight
        return model

    with oarlock.Engine(Of(tied)) as engine:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(engine.export("folder"))
        assert difference(loaded.state_dict(), weights_of(engine)) == 0


def test_different_values_for_tied_weights_are_refused():
    save_file(
        {key: torch.randn_like(each) for key, each in tiny("gpt2").state_dict().items()}, "untied.safetensors"
    )
    with pytest.raises(
        oarlock.BadInput, match=r"wte.weight and lm_head.weight differ there.*tie_word_embeddings"
    ):
        oarlock.Engine(Of(lambda: tiny("gpt2")), init_from="untied.safetensors")


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("kind", ["resized", "embeddings", "head", "norm", "dora", "prompt"])
def test_an_adapters_folder_gives_the_trained_model(kind):
    hugging_face(
        "llama", num_hidden_layers=1, vocab_size=VOCABULARY - 2 * (kind == "resized")
    ).save_pretrained("base")

    def base():
        model = transformers.AutoModelForCausalLM.from_pretrained(Path("base").absolute())
        model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
        return model

    def adapted():
        config = {
            "embeddings": lora(target_modules=["embed_tokens"]),
            "head": lora(modules_to_save=["lm_head"]),
            "dora": lora(use_dora=True),
            "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        }.get(kind, lora())
        model = peft.get_peft_model(base(), config)
        model.get_base_model().model.norm.requires_grad_(kind == "norm")
        return model

    class Task(Of):
        def logits(self, output):
            return output.logits[:, 2 * (kind == "prompt") :].flatten(0, 1)

    with oarlock.Engine(Task(adapted), lr=0.1, steps=2) as engine:
        for batch in engine.batches():
            engine.step(batch)
        engine.export("ours")
        (trained := adapted()).load_state_dict(weights_of(engine))
    trained.save_pretrained("theirs")
    ours, theirs = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("ours", "theirs"))
    assert ours.keys() ^ theirs.keys() == (
        {"base_model.model.model.norm.weight"} if kind == "norm" else set()
    )
    assert torch.equal(peft.PeftModel.from_pretrained(base(), "ours")(IDS).logits, trained(IDS).logits)
    with oarlock.Engine(Task(adapted), init_from="ours", seed=1) as engine:
        assert difference(weights_of(engine), trained.state_dict()) == 0


def test_a_frozen_base_that_no_file_fills_is_refused():
    def adapted():
        return peft.get_peft_model(tiny("llama"), lora())

    adapted().save_pretrained("adapter")
    for settings in ({}, {"init_from": "adapter"}, {"init_from": "adapter", "init_partial": True}):
        with pytest.raises(oarlock.BadInput, match=r"embed_tokens.* meta device"):
            oarlock.Engine(Of(adapted, meta=True), **settings)


def test_what_the_task_holds_is_saved_or_the_summary_says_that_nothing_was(capfd):
    class Late(Of):
        def dataset(self, split):
            tokenizer = transformers.BertTokenizer({"[UNK]": 0, "row": 1, "on": 2})
            self.collator = transformers.DataCollatorWithPadding(tokenizer)
            self.parts = {"audio": transformers.Wav2Vec2FeatureExtractor(sampling_rate=123)}
            return super().dataset(split)

    for kind in (Of, Late):
        run = oarlock.train(kind(lambda: tiny("gpt_neox"))).output_dir
        assert ("no tokenizer or processor was saved" in capfd.readouterr().out) == (kind is Of)
        assert cli.run(["export", str(run), "--output", kind.__name__]) == 0
        assert ("no tokenizer or processor was saved" in capfd.readouterr().err) == (kind is Of)
    for folder in (run / "model", "Late"):
        assert transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("on") == 2
        assert transformers.AutoFeatureExtractor.from_pretrained(folder).sampling_rate == 123
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert difference(loaded.state_dict(), final_weights(run)) == 0

import fnmatch
import json
import shutil
import socket
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from harness import difference, weights_of
from language_models import hugging_face
from safetensors.torch import save_file

import oarlock
from oarlock.tasks.text import tokens as text_tokens
from oarlock.tasks.text.task import Text

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
peft = pytest.importorskip("peft")

PROSE = "The café's oars dip and rise.\n\nOn we row,  past the mill.\n" * 20
WEIGHTS = "model.safetensors"


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: pytest.fail("a host was contacted"))


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.GPT2Tokenizer().train_new_from_iterator([PROSE], 280, show_progress=False)


@pytest.fixture
def saved(tmp_path, tokenizer):
    """A tiny GPT-2, which is also in the folder `tiny`, beside `prose.txt`."""
    config = transformers.GPT2Config(
        vocab_size=280, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    model.generation_config.max_new_tokens = 7
    model.save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    Path("prose.txt").write_text(PROSE)
    return model


@pytest.fixture
def hub(saved, monkeypatch):
    """Serves `tiny` as crew/tiny, into the folder that this returns."""
    snapshot = Path("snapshot").absolute()
    snapshot.mkdir()

    def download(name, allow_patterns, **options):
        if name != "crew/tiny":
            raise OSError("404 Client Error.\n\nRepository Not Found")
        for file in Path("tiny").iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return snapshot


def text(**options):
    return Text(**{"data_dir": "prose.txt", "model": "tiny", **options})


def remove(*patterns):
    for pattern in patterns:
        for file in Path("tiny").glob(pattern):
            file.unlink()


def edit(name="config.json", **changes):
    file = Path("tiny", name)
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def pickle_only(state):
    remove(WEIGHTS)
    torch.save(state, "tiny/pytorch_model.bin")


def shard(model):
    remove(WEIGHTS)
    model.save_pretrained("tiny", max_shard_size="10KB")


def strip_prefix(model):
    save_file({**model.transformer.state_dict(), "h.0.attn.bias": torch.ones(1)}, f"tiny/{WEIGHTS}")


@pytest.mark.parametrize("store", [lambda model: None, shard, strip_prefix])
def test_weights_that_fit_are_left_for_init_from(saved, store):
    store(saved)
    task = text()
    assert task.defaults()["init_from"] == Path("tiny").absolute()
    model = task.model()
    assert all(weight.is_meta for weight in model.parameters())
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.generation_config.max_new_tokens == 7


def test_pickled_weights_are_loaded_at_once_and_quietly(saved, capfd):
    pickle_only(saved.state_dict())
    capfd.readouterr()
    task = text()
    assert "init_from" not in task.defaults()
    model = task.model()
    torch.testing.assert_close(model.state_dict(), saved.state_dict())
    assert model.training
    assert capfd.readouterr() == ("", "")
    assert transformers.utils.logging.is_progress_bar_enabled()


def first_weights(task, **settings):
    with oarlock.Engine(task, **settings) as engine:
        return weights_of(engine)


@pytest.mark.parametrize("store", [lambda state: save_file(state, f"tiny/{WEIGHTS}"), pickle_only])
def test_a_stored_head_is_tied_only_if_it_equals_the_embeddings(saved, store, caplog):
    state = {key: value.clone() for key, value in saved.state_dict().items()}
    store(state)
    assert (model := text().model()).lm_head.weight is model.transformer.wte.weight
    assert "untied" not in caplog.text
    state["lm_head.weight"][-1, -1] += 1
    store(state)
    with oarlock.Engine(text()) as engine:
        exported = transformers.AutoModelForCausalLM.from_pretrained(engine.export("exported"))
    assert difference(exported.state_dict(), state) == 0
    assert "ties lm_head.weight to transformer.wte.weight" in caplog.text


@pytest.mark.parametrize("pickled", [False, True])
def test_an_adapter_is_loaded_over_its_base(saved, pickled):
    if pickled:
        pickle_only(saved.state_dict())
    config = peft.LoraConfig(r=2, lora_alpha=4, init_lora_weights=False, fan_in_fan_out=True)
    (theirs := peft.get_peft_model(saved, config)).save_pretrained("adapter")
    for settings in ({}, {"init_partial": True}, {"init_from": "adapter/adapter_model.safetensors"}):
        assert (
            difference(
                first_weights(text(lora=2), **{"init_from": "adapter"} | settings), theirs.state_dict()
            )
            == 0
        )
    ids, labels = text().collate(list(text().dataset("val")))
    loss = torch.nn.functional.cross_entropy(theirs(ids).logits.flatten(0, 1), labels.flatten())
    assert oarlock.evaluate(text(lora=2), "adapter").loss == pytest.approx(loss.item())
    for options, message in [
        ({}, "holds only an adapter, .* --set lora=RANK"),
        ({"lora": 3}, "has r=2, .* --set lora=2"),
        ({"lora": 2, "lora_alpha": 2}, "--set lora_alpha=4"),
        ({"lora": 2, "lora_targets": "c_attn,c_fc"}, "it lacks .*c_fc.lora_A.* --init-partial"),
    ]:
        with pytest.raises(oarlock.BadInput, match=message):
            oarlock.Engine(text(**options), init_from="adapter")


def test_what_a_partial_file_lacks_comes_from_the_pretrained_model(saved):
    save_file(part := {"transformer.ln_f.bias": torch.ones(16)}, "part.safetensors")
    weights = first_weights(text(), init_from="part.safetensors", init_partial=True)
    assert difference(weights, saved.state_dict() | part) == 0


def test_lora_leaves_out_a_router_that_is_a_linear_layer_only_by_class(saved):
    sizes = {"num_hidden_layers": 1, "num_local_experts": 2, "intermediate_size_mlp": 8}
    (base := hugging_face("llama4_text", vocab_size=280, **sizes)).save_pretrained("tiny")
    ids = torch.tensor([[3, 1, 4]])
    with oarlock.Engine(text(lora=2, logits_on_demand=False)) as engine:
        torch.testing.assert_close(engine.model(ids).logits, base(ids).logits)
        assert "q_proj" in adapted(engine.model)
    with pytest.raises(oarlock.BadInput, match="names router, which does more than a linear layer"):
        text(lora=2, lora_targets="q_proj,router").model()


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A <|endoftext|>"])
def test_documents_and_samples_have_the_tokenizers_special_tokens(saved, tokenizer, template, monkeypatch):
    own = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    own.add_special_tokens(["<s>"])
    start, end = own.token_to_id("<s>"), tokenizer.eos_token_id
    own.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("<s>", start), (tokenizer.eos_token, end)]
    )
    transformers.TokenizersBackend(tokenizer_object=own, eos_token=tokenizer.eos_token).save_pretrained(
        "tiny"
    )
    edit(vocab_size=281)
    monkeypatch.setattr(text_tokens, "CHUNK", 40)
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in ["row", "<s>row", PROSE]))
    assert text(val_fraction=0).dataset("train").tokens.tolist() == own.encode(PROSE).ids
    expected = [token for each in ("row", "row", PROSE) for token in (start, *tokenizer.encode(each), end)]
    for context in (len(tokenizer.encode("row")) + 1, 16):
        task = text(data_dir="a.jsonl", val_fraction=0, context=context)
        assert task.dataset("train").tokens.tolist() == expected
        ids, labels = task.collate(list(task.dataset("train")))
        assert (ids[:, 0] == start).all() and (ids[:, 1] != start).all()
        assert labels[(labels >= 0) & (labels != start)].tolist() == [
            each for each in expected if each != start
        ]
        assert torch.equal(ids[:, 1:][labels[:, 1:] >= 0], labels[:, :-1][labels[:, 1:] >= 0])


def test_the_loss_is_the_one_that_transformers_computes(saved):
    task = text(context=8)
    ids, labels = batch = task.collate([task.dataset("train")[0], task.dataset("train")[1]])
    loss = task.loss(task.forward(saved, batch), batch)
    whole = torch.cat([ids, labels[:, -1:]], dim=1)
    torch.testing.assert_close(loss.total / loss.count, saved(whole, labels=whole).loss)


def test_a_loaded_model_learns_repeated_text(saved, fit):
    pickle_only(saved.state_dict())
    assert fit(text(dropout=0), epochs=15, batch_size=8, lr=0.02) > 0.7


def test_a_folder_without_weights_trains_from_scratch_only_when_asked(saved):
    remove(WEIGHTS)
    with pytest.raises(oarlock.BadInput, match=r"has no weights .* pretrained=false"):
        text().defaults()
    task = text(pretrained=False)
    assert "init_from" not in task.defaults()
    assert all(weight.is_meta for weight in task.model().parameters())


@pytest.mark.parametrize(("dropout", "expected"), [(None, 0.1), (0, 0), (0.3, 0.3)])
def test_dropout_is_the_models_own_unless_it_is_given(saved, dropout, expected):
    modules = text(dropout=dropout).model().modules()
    assert {module.p for module in modules if isinstance(module, torch.nn.Dropout)} == {expected}


def test_only_a_frozen_base_stays_in_half_precision(saved):
    saved.bfloat16().save_pretrained("tiny")
    assert {weight.dtype for weight in text().model().parameters()} == {torch.float32}
    kinds = {(weight.requires_grad, weight.dtype) for weight in text(lora=2).model().parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}


def test_chunks_give_the_tokens_of_the_whole_text_in_two_bytes_each(saved, tokenizer, monkeypatch):
    monkeypatch.setattr(text_tokens, "CHUNK", 40)
    data = text(val_fraction=0).dataset("train")
    assert data.tokens.tolist() == tokenizer.encode(PROSE)
    assert data.tokens.itemsize == 2
    assert data[0][0].shape == (16,)


def test_each_document_ends_in_one_end_of_text_token(saved, tokenizer, monkeypatch):
    monkeypatch.setattr(text_tokens, "CHUNK", 40)
    documents = ["On we row", PROSE, "划" * 100]
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in documents))
    tokens = text(data_dir="a.jsonl", val_fraction=0).dataset("train").tokens.tolist()
    assert tokenizer.decode(tokens) == "".join(each + tokenizer.eos_token for each in documents)


def test_the_tokenizer_is_saved_beside_an_export(saved, tokenizer):
    Path("export").mkdir()
    Text().save_assets(Path("export"))
    assert not list(Path("export").iterdir())
    text().save_assets(Path("export"))
    assert transformers.AutoTokenizer.from_pretrained("export").encode(PROSE) == tokenizer.encode(PROSE)


@pytest.mark.filterwarnings("error")
def test_adapters_are_real_and_the_same_on_a_meta_base_as_on_a_loaded_one(saved):
    def adapters(seed):
        torch.manual_seed(seed)
        model = text(lora=2).model()
        assert isinstance(model, peft.PeftModel)
        assert model.active_peft_config.base_model_name_or_path == str(Path("tiny").absolute())
        return [weight for weight in model.parameters() if weight.requires_grad]

    assert all(weight.is_meta != weight.requires_grad for weight in text(lora=2).model().parameters())
    down, up = adapters(0)
    assert down.shape == (2, 16)
    assert 0 < down.abs().max() <= 16**-0.5
    assert not up.any()
    assert not torch.equal(adapters(1)[0], down)
    pickle_only(saved.state_dict())
    torch.testing.assert_close(adapters(0), [down, up])


def adapted(model):
    return {name.rpartition(".")[2] for name in model.targeted_module_names}


def test_lora_takes_its_alpha_and_targets(saved):
    model = text(lora=2, lora_alpha=3, lora_targets="c_fc, attn.c_proj").model()
    assert adapted(model) == {"c_fc", "c_proj"}
    assert model.transformer.h[0].mlp.c_fc.scaling == {"default": 1.5}


def test_lora_adapts_all_linear_layers_of_a_model_that_peft_does_not_know(saved, monkeypatch):
    monkeypatch.delitem(peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING, "gpt2")
    assert adapted(text(lora=2).model()) == {"c_attn", "c_fc", "c_proj"}


def test_a_name_fetches_one_format_of_weights_and_stays_the_adapters_base(saved, hub):
    shard(saved)
    for unneeded in ("pytorch_model.bin", "consolidated.safetensors", "modeling_tiny.py"):
        Path("tiny", unneeded).touch()
    text(model="crew/tiny", pretrained=False).model()
    assert not list(hub.glob("model*"))
    task = text(model="crew/tiny", lora=2)
    assert task.defaults()["init_from"] == hub
    assert task.model().active_peft_config.base_model_name_or_path == "crew/tiny"
    left = {file.name for file in Path("tiny").iterdir() if not (hub / file.name).exists()}
    assert left == {"pytorch_model.bin", "consolidated.safetensors", "modeling_tiny.py"}


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (None, {"model": "crew/typo"}, r"cannot be fetched .*\(404 Client Error\)"),
        (None, {"model": "./typo"}, "is not a folder; give the folder"),
        (None, {"model": f"tiny/{WEIGHTS}"}, "is not a folder; give the folder"),
        (None, {"layers": 2}, "layers=2 has no use as tiny has its own size"),
        (None, {"context": 17}, "context=17 is more than the 16 tokens"),
        (None, {"lora": 0}, "lora=0 is too small"),
        (None, {"lora": 2, "pretrained": False}, "lora=2 has no use with pretrained=false"),
        (None, {"lora": 2, "lora_targets": "c_fc,q_proj"}, "names q_proj, .* choose from c_attn"),
        (None, {"lora": 2, "lora_targets": "ln_1"}, "cannot add LoRA"),
        (lambda: remove("config.json"), {}, "has no config.json"),
        (lambda: remove("tokenizer*"), {}, "has no tokenizer"),
        (lambda: Path("tiny/config.json").write_text("{"), {}, "cannot read the config.json"),
        (lambda: Path("tiny/adapter_config.json").touch(), {}, "holds a peft adapter"),
        (lambda: Path("tiny", WEIGHTS).write_text("cut"), {}, "cannot read .*model.safetensors"),
        (lambda: pickle_only({"a": Fraction(1, 2)}), {}, "cannot load the weights"),
        (lambda: edit(model_type="own", auto_map={"AutoConfig": "own.Config"}), {}, "code is never run"),
        (lambda: edit(n_layer=2), {}, r"do not fit its config.json: transformer\.h\.1"),
        (lambda: edit(n_positions=8), {}, "wpe.weight is missing or has another shape"),
        (lambda: edit(vocab_size=99), {"pretrained": False}, "the model has only 99 tokens"),
        (lambda: edit(quantization_config={"quant_method": "fp8"}), {}, "is quantised"),
        (lambda: transformers.BertConfig().save_pretrained("tiny"), {}, "bert model, not a causal"),
        (lambda: transformers.BartConfig().save_pretrained("tiny"), {}, "bart model, not a causal"),
        (lambda: transformers.ViTConfig().save_pretrained("tiny"), {}, "vit model, not a causal"),
        (lambda: transformers.MambaConfig().save_pretrained("tiny"), {"dropout": 0.1}, "has no dropout"),
    ],
)
def test_bad_input_names_its_cause_in_one_line(hub, spoil, options, message):
    if spoil:
        spoil()
    with pytest.raises(oarlock.BadInput, match=message) as caught:
        task = text(**options)
        task.model()
        task.dataset("train")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("package", ["transformers", "peft"])
def test_a_missing_package_names_the_install_command(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(oarlock.BadInput, match=rf"needs {package}, .* pip install '\.\[huggingface\]'"):
        text(lora=2).defaults()


@pytest.mark.long
def test_the_byte_level_gpt_does_not_import_transformers():
    script = "import sys; from oarlock.tasks.text import Text; Text().model(); Text().defaults(); "
    subprocess.run([sys.executable, "-c", script + "assert 'transformers' not in sys.modules"], check=True)

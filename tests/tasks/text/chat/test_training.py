"""`chat` against plain loops that run one conversation at a time."""

import copy
from pathlib import Path

import pytest
import torch
from chat_models import conversations, log_likelihood, save, turns, write
from harness import difference, final_weights, lines, on_ranks, run_engine, weights_of
from safetensors.torch import load_file

import oarlock
from oarlock import cli, fed
from oarlock.federation.silo.downloads import Downloads
from oarlock.tasks.text.chat.task import Chat
from oarlock.tasks.text.huggingface import packing

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

RECIPE = {"batch_size": 6, "micro_batch_size": 2, "shuffle": False, "precision": "fp64", "epochs": 1}
RECIPE |= {"optimizer": "sgd", "lr": 0.1, "schedule": "constant"}
TALKS = conversations(11)
PAIRS = [(each, [*each[:-1], *turns("", "dip dip")[1:]]) for each in TALKS]


def chat(**options):
    return Chat("a.jsonl", "tiny", val_fraction=0, **options)


@pytest.fixture(autouse=True)
def _data():
    write("a.jsonl", [{"messages": each} for each in TALKS])


def of_answer(model, messages):
    return log_likelihood(model, messages)[0] - log_likelihood(model, messages[:-1])[0]


def plain(model, data=TALKS, reference=None):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    for batch in (data[:6], data[6:]):
        if reference:
            gains = [[of_answer(model, each) - of_answer(reference, each) for each in pair] for pair in batch]
            loss = -sum(torch.nn.functional.logsigmoid(0.5 * (a - b)) for a, b in gains) / len(batch)
        else:
            totals, counts = zip(*(log_likelihood(model, each) for each in batch), strict=True)
            loss = -sum(totals) / sum(counts)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


def with_first_adapters(base, **options):
    """peft's model, with the adapters that `chat` starts from."""
    with oarlock.Engine(chat(lora=2, **options), **RECIPE) as engine:
        engine.export("first")
    return peft.PeftModel.from_pretrained(base, "first", is_trainable=True)


def adapters(state):
    return {key: each for key, each in state.items() if "lora_" in key}


def test_packing_and_padding_give_a_plain_loops_model_in_every_layout():
    expected = plain(save().double())
    assert difference(run_engine(chat(packing=False), **RECIPE)[0], expected) < 1e-6
    layouts = [
        {"layout": "zero=3", "recompute": "full"},
        {"layout": "pp=2"},
        {"layout": "tp=2", "sequence_parallel": True},
    ]
    for weights in on_ranks(2, lambda: [run_engine(chat(), **RECIPE | each)[0] for each in layouts])[0]:
        # Llama computes its norms and rotations in float32.
        assert difference(weights, expected) < 1e-6
    batch = (task := chat()).collate([task.dataset("train")[index] for index in range(3)])
    assert len(batch["input_ids"]) == 1 and (batch["position_ids"] == 0).sum() == 3


@pytest.mark.parametrize(
    ("family", "changes", "packs"),
    [
        ("mistral", {"sliding_window": 7}, True),
        ("lfm2", {"layer_types": ["full_attention", "conv"]}, False),
        *(
            pytest.param(*each, marks=pytest.mark.long)
            for each in [
                ("gpt2", {}, True),
                ("gemma2", {"sliding_window": 7}, True),
                ("gemma3_text", {"sliding_window": 7}, True),
                ("qwen3", {}, True),
                ("phi3", {}, True),
                ("gpt_neox", {}, True),
                ("mixtral", {"num_local_experts": 3}, True),
                ("bloom", {}, False),
                ("mamba", {}, False),
            ]
        ),
    ],
)
def test_a_model_that_would_mix_conversations_is_padded(family, changes, packs, caplog):
    expected = plain(save(family, **changes))
    weights, _ = run_engine(chat(), **RECIPE | {"precision": "fp32"})
    assert difference(weights, expected) < 1e-5 and ("are padded" not in caplog.text) == packs


@pytest.mark.parametrize("fault", [None, "wrong", "absent"])
def test_the_gpus_kernel_is_used_only_if_it_agrees(fault, monkeypatch, caplog):
    varlen, calls = pytest.importorskip("torch.nn.attention.varlen"), []

    def kernel(query, key, value, ends, _, longest, __, *, scale, window_size):
        calls.append(window_size)
        if fault == "absent":
            raise RuntimeError("no such kernel")
        pieces = zip(
            *(each.transpose(0, 1).tensor_split(ends[1:-1].long(), 1) for each in (query, key, value)),
            strict=True,
        )
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*each, scale=scale, is_causal=not fault) for each in pieces], 1).transpose(
            0, 1
        )

    model, ids = save(), [torch.arange(3, 3 + length) for length in (9, 4)]
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    monkeypatch.setattr(packing, "_suits_kernel", lambda *_: True)
    with torch.autocast("cpu"):
        right = torch.cat([model(each[None]).logits for each in ids], 1)
        packing.switch_on(model, 9)
        torch.testing.assert_close(
            model(**packing.packed(ids), use_cache=False).logits, right, atol=0.1, rtol=0
        )
    assert len(calls) == (1 if fault else 3) and ("sequence by sequence" in caplog.text) == bool(fault)


@pytest.mark.slow
def test_dpo_follows_its_formula_with_the_base_as_the_reference():
    write("a.jsonl", [{"chosen": chosen, "rejected": rejected} for chosen, rejected in PAIRS])
    base = save().double().requires_grad_(False)

    whole = plain(copy.deepcopy(base).requires_grad_(), PAIRS, base)
    adapted = adapters(plain(with_first_adapters(copy.deepcopy(base)).double(), PAIRS, base))

    def work():
        cases = [({}, "pp=2"), ({"lora": 2}, "zero=3"), ({"lora": 2, "packing": False}, "tp=2")]
        return [run_engine(chat(beta=0.5, **options), layout=layout, **RECIPE) for options, layout in cases]

    for (weights, reports), expected in zip(on_ranks(2, work)[0], (whole, adapted, adapted), strict=True):
        assert difference(weights, expected) < 1e-5
        assert (reports[0]["loss"], reports[0]["margin"]) == pytest.approx((0.693147, 0), abs=1e-5)


@pytest.mark.slow
def test_qlora_is_bitsandbytes_own_and_resumes_and_merges():
    pytest.importorskip("bitsandbytes")
    base = save(hidden_size=64, intermediate_size=64, head_dim=16)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained("tiny", quantization_config=config)
    expected = adapters(plain(with_first_adapters(theirs, quantize="nf4").train()))
    task, recipe = chat(lora=2, quantize="nf4"), RECIPE | {"precision": "fp32", "output_dir": "run"}
    oarlock.train(
        task,
        layout="zero=1",
        nproc=2,
        callbacks=[lambda engine, _: (Path("tiny/model.safetensors").chmod(0o600), engine.stop())],
        **recipe,
    )
    oarlock.train(chat(lora=2, quantize="nf4"), resume=True, **recipe)
    assert difference(final_weights("run"), expected) < 1e-5
    options = {"silos": 1, "rounds": 1, "nproc": 1, "data_dir": "a.jsonl", "partition": "iid"}
    arguments = {"model": "tiny", "lora": 2, "quantize": "nf4", "val_fraction": 0}
    fed.simulate(
        "chat",
        set=arguments,
        **options,
        **{key: recipe[key] for key in recipe if key != "epochs"} | {"output_dir": "silo"},
    )
    assert difference(final_weights("silo"), expected) < 1e-5
    assert cli.run(["plan", "chat", "--data-dir", "a.jsonl", "--set", "model=tiny", "--set", "lora=2"]) == 0
    assert cli.run(["export", "run", "merged", "--merge"]) == 0
    merged = peft.PeftModel.from_pretrained(base, "run/model").merge_and_unload()
    assert difference(load_file("merged/model.safetensors"), merged.state_dict()) < 1e-6


@pytest.mark.slow
def test_a_lora_run_keeps_only_adapters_and_can_be_scored_merged_and_asked(capfd):
    base = save(tie_word_embeddings=True)
    write("data/train.jsonl", [{"messages": turns(word, "dip the oars")} for word in ("row", "boat") * 4])
    write("data/val.jsonl", [{"messages": turns("row", "dip the oars")}])
    train = "train chat --data-dir data --set model=tiny --set lora=4 --set lora_targets=all-linear"
    assert cli.run(f"{train} --lr 0.05 --steps 40 --save-freq 20 --output-dir run".split()) == 0
    assert "of them trainable" in capfd.readouterr().out
    stored = {key for path in Path("run").rglob("*.safetensors") for key in load_file(path)}
    assert all("lora_" in key for key in stored)
    last, best = lines("run", "train")[-1], min(each["loss"] for each in lines("run", "val"))
    assert last["tokens_seen"] % 40 == 0 and last["perplexity"] == pytest.approx(torch.e ** last["loss"])
    assert oarlock.evaluate("chat", "run/best.safetensors").loss == pytest.approx(best)
    assert cli.run(["export", "run", "merged", "--best", "--merge", "--dtype", "bf16"]) == 0
    assert cli.run(["export", "run", "whole", "--merge"]) == 0
    merged = peft.PeftModel.from_pretrained(base, "run/model").merge_and_unload()
    assert (
        difference(
            transformers.AutoModelForCausalLM.from_pretrained("whole").state_dict(), merged.state_dict()
        )
        < 1e-6
    )
    assert transformers.AutoModelForCausalLM.from_pretrained("merged").dtype == torch.bfloat16
    assert f"| loss | {best:.6g} |" in Path("merged/README.md").read_text()
    for model in ("run", "merged"):
        capfd.readouterr()
        assert cli.run(["generate", model, "--prompt", "row"]) == 0
        assert capfd.readouterr().out == "dip the oars\n"
    assert cli.run(["predict", "run", "--output", "guesses.jsonl"]) == 0


def test_a_federation_of_adapters_can_be_merged_and_its_silos_use_their_own_base(monkeypatch):
    base, own, found = save(), Downloads._own_frozen, Path("found")
    monkeypatch.setattr(
        Downloads, "_own_frozen", lambda *given: (held := own(*given)) and (found.touch() or held)
    )
    arguments = {"data_dir": "a.jsonl", "set": {"model": "tiny", "lora": 2}}
    fed.simulate("chat", silos=2, rounds=1, nproc=1, lr=0.01, output_dir="run", **arguments)
    assert all("lora_" in key for key in final_weights("run")) and found.exists()
    assert (
        cli.run(["export", "run", "merged", "--merge"])
        == cli.run(["generate", "run", "--prompt", "row", "--max-new-tokens", "2"])
        == 0
    )
    merged = peft.PeftModel.from_pretrained(base, "run/model").merge_and_unload()
    assert difference(load_file("merged/model.safetensors"), merged.state_dict()) < 1e-6


def test_dp_sgd_trains_adapters_on_padded_conversations():
    save()
    weights, _ = run_engine(chat(lora=2, packing=False), sample_noise=1, steps=1, batch_size=8)
    assert all(each.any() for each in weights.values())


def test_an_adapter_that_was_trained_elsewhere_goes_on():
    theirs = peft.get_peft_model(save(), peft.LoraConfig(r=2, lora_alpha=4, init_lora_weights=False))
    theirs.save_pretrained("adapter")
    with oarlock.Engine(chat(lora=2), init_from="adapter", **RECIPE) as engine:
        for batch in engine.batches():
            engine.step(batch)
        assert difference(weights_of(engine), adapters(plain(theirs.double()))) < 1e-6

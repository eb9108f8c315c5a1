"""Context parallelism against a plain PyTorch loop."""

from functools import partial

import pytest
import torch
from harness import difference, on_ranks, run_engine, weights_of
from language_models import VOCABULARY, CheckpointsItself, Deep, Language
from layouts import GLOO, INTERLEAVED, RECIPE, RECOMPUTED, SEQUENCE, SGD, check, trained
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from toys import plain_loop, sgd

import oarlock
from oarlock.parallel import callback_check
from oarlock.parallel import compile as compiling
from oarlock.parallel.context.sequence import Gather

WIDTH = 8


class Block(nn.Module):
    def __init__(self, extra=nn.Identity):
        super().__init__()
        self.qkv, self.extra, self.out = nn.Linear(WIDTH, 3 * WIDTH), extra(), nn.Linear(WIDTH, WIDTH)

    def attend(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    def forward(self, hidden):
        states = self.qkv(hidden).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return hidden + self.out(self.extra(self.attend(*states).transpose(1, 2).flatten(2)))


class Net(nn.Module):
    def __init__(self, block, run):
        super().__init__()
        self.tokens, self.head, self.run = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY), run
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def forward(self, ids):
        hidden = first = self.tokens(ids)
        for block in self.blocks:
            hidden = self.run(block, hidden, first)
        return self.head(hidden)


class Own(Language):
    def __init__(self, block=Block, run=lambda block, hidden, first: block(hidden), change=None):
        super().__init__(samples=12)
        self.block, self.run, self.change = block, run, change

    def model(self):
        model = Net(self.block, self.run)
        if self.change:
            self.change(model)
        return model


@pytest.mark.oldest
def test_two_ranks_train_as_a_plain_loop_on_lengths_that_do_not_divide():
    check(Language(layers=2, samples=12), 2, [("cp=2", {})])


@pytest.mark.slow
def test_zero_shards_over_the_ranks_of_cp():
    check(Language(layers=2, width=48, samples=12), 2, [("cp=2,zero=1", GLOO), ("cp=2,zero=3", RECOMPUTED)])


@pytest.mark.long
def test_cp_combines_with_dp_zero_tp_and_pp():
    layouts = [
        ("cp=4", {}),
        ("cp=2,zero=2", {}),
        ("cp=2", {}),
        ("cp=2,tp=2,zero=3", SEQUENCE),
        ("cp=2,pp=2", INTERLEAVED | RECOMPUTED),
    ]
    check(Language("llama"), 4, layouts, 1e-7)


@pytest.mark.long
@pytest.mark.parametrize("family", ["gpt", "gpt2"])
def test_cp_with_all_axes_at_once(family):
    layouts = [("cp=2,tp=2,pp=2,zero=3", {}), ("dp=4,cp=2,zero=3,shard=2", {}), ("cp=2,pp=2,zero=1", {})]
    check(Language(family), 8, layouts)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"num_key_value_heads": 1}),
        ("llama", {"lora": True}),
        ("qwen2", {"num_attention_heads": 14, "hidden_size": 56}),
        ("qwen3", {}),
        ("phi3", {}),
        ("mistral", {"sliding_window": 4}),
        ("gemma2", {"sliding_window": 11}),
        ("gemma3_text", {"sliding_window": 5}),
        ("gpt_neox", {}),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}),
        ("mixtral", {"num_local_experts": 3}),
    ],
)
def test_hugging_face_decoders_with_heads_that_do_not_divide(family, changes):
    check(Language(family, **changes), 3, [("cp=3", {})], 1e-6)


class Packed(Language):
    def model(self):
        from oarlock.tasks.text.huggingface import packing

        packing.switch_on(model := super().model(), 16)
        return model

    def collate(self, samples):
        from oarlock.tasks.text.huggingface import packing

        return packing.packed([each[:-1] for each in samples]) | {
            "labels": torch.cat([each[1:] for each in samples])[None]
        }


class PackedByPositions(Language):
    """transformers finds the samples' ends from positions that start again."""

    def collate(self, samples):
        return {"use_cache": False} | {
            key: value for key, value in Packed.collate(self, samples).items() if key != "packed_lengths"
        }


class Balanced(Language):
    """It uses what transformers records inside the blocks."""

    def inputs(self, batch):
        recorded = {"output_router_logits": True, "output_hidden_states": True}
        return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]} | recorded

    def loss(self, output, batch):
        mean = super().loss(output, batch)
        others = output.aux_loss + sum(each[:, 0].square().mean() for each in output.hidden_states)
        return oarlock.Mean(mean.total + mean.count * others, mean.count)


@pytest.mark.slow
def test_packed_samples_recorded_outputs_and_a_models_own_checkpointing():
    for task in (Packed("llama", num_hidden_layers=2), PackedByPositions("llama", num_hidden_layers=2)):
        check(task, 2, [("cp=2", {})], 1e-7, reference=PackedByPositions("llama", num_hidden_layers=2))
    check(
        Balanced("mixtral", num_hidden_layers=2, num_local_experts=3),
        2,
        [("cp=2", {})],
        1e-6,
        micro_batch_size=9,
    )
    (task := CheckpointsItself("llama")).changes["num_hidden_layers"] = 2
    check(task, 2, [("cp=2,zero=3", {})], 1e-7)


class Crossing(Block):
    def forward(self, hidden, memory):
        query, _, _ = self.qkv(hidden).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        _, key, value = self.qkv(memory).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return super().forward(hidden) + F.scaled_dot_product_attention(query, key, value).transpose(
            1, 2
        ).flatten(2)


class Nested(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = Block(), reentrant

    def forward(self, hidden):
        return checkpoint(lambda each: self.inner(each.tanh()), hidden, use_reentrant=self.reentrant)


class RecomputesAttention(Block):
    def attend(self, *states):
        return checkpoint(super().attend, *states, use_reentrant=True)


def _encoder_layer():
    return nn.TransformerEncoderLayer(WIDTH, 2, 12, dropout=0.0, batch_first=True)


def _causally(block, hidden, _):
    return block(hidden, torch.ones(2 * [hidden.shape[1]], dtype=torch.bool).triu(1), is_causal=True)


def _hook(model):
    model.blocks[0].register_forward_hook(lambda _, _args, output: output + output[:, :1])
    model.blocks[1].register_forward_pre_hook(lambda _, args: args[0] + args[0].cumsum(1) / 9)


@pytest.mark.slow
def test_code_between_blocks_sees_whole_sequences():
    tasks = [
        Own(run=lambda block, hidden, first: block(hidden + first.cumsum(1) / 9).mul_(0.5)),
        Own(run=lambda block, hidden, _: checkpoint(block, hidden, use_reentrant=True)),
        Own(run=lambda block, hidden, _: checkpoint(block, hidden, use_reentrant=False)),
        Own(change=_hook),
        *(Own(partial(Nested, reentrant)) for reentrant in (False, True)),
        Own(Crossing, lambda block, hidden, first: block(hidden, first[:, : (hidden.shape[1] + 1) // 2])),
        Own(_encoder_layer, _causally),
    ]
    recipe = RECIPE | {"micro_batch_size": 9}
    found = on_ranks(2, lambda: [trained(task, layout="cp=2", **recipe)[0] for task in tasks])[0]

    for place, task in enumerate(tasks):
        assert difference(found[place], plain_loop(task, 9, 1, sgd(**SGD), 1.0)[0]) < 1e-9, place


def test_a_pass_gathers_the_sequence_once_and_each_block_gets_its_part(monkeypatch):
    def counted():
        gathers, lengths, gather = [], [], Gather.forward
        monkeypatch.setattr(Gather, "forward", lambda *args: gathers.append(not args[-1]) or gather(*args))
        with oarlock.Engine(Own(), layout="cp=2", batch_size=6, shuffle=False) as engine:
            first, second = engine.batches()
            engine.step(first)
            for block in engine.model.blocks:
                block.qkv.register_forward_hook(lambda _, args, _output: lengths.append(args[0].shape[1]))
            gathers.clear()
            engine.step(second)
        return sum(gathers), lengths

    length = max(map(len, Own().dataset("train")[6:])) - 1
    assert on_ranks(2, counted) == [(1, [(length + 1) // 2] * 3), (1, [length // 2] * 3)]


class Shift(nn.Module):
    def forward(self, hidden):
        return F.pad(hidden, (0, 0, 1, -1))


class Counts(nn.Module):
    def forward(self, hidden):
        return hidden + torch.arange(hidden.shape[1])[:, None]


class CountsLate(nn.Module):
    def forward(self, hidden):
        return hidden * (1 + ((torch.arange(hidden.shape[1]) + 1).float() / 99).floor()[:, None])


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, hidden):
        if self.training:
            self.largest.copy_(hidden.detach().max())
        return hidden


class BySoftmax(Block):
    def attend(self, query, key, value):
        return (query @ key.mT).softmax(-1) @ value


class Leaks(Own):
    def model(self):
        (model := super().model()).blocks[1].qkv.register_forward_hook(
            lambda _, _args, output: setattr(self, "inner", output)
        )
        return model

    def loss(self, output, batch):
        return self.inner.square().mean()


class Differentiates(Own):
    def forward(self, model, batch):
        output = model(batch["ids"])
        torch.autograd.grad(output.sum(), model.tokens.weight, retain_graph=True)
        return output


def _zero_outputs(model):
    for block in model.blocks:
        nn.init.zeros_(block.out.weight)


@pytest.mark.slow
def test_a_model_that_mixes_positions_outside_attention_is_refused_by_name():
    refusals = {
        r"blocks.0.extra \(Shift\) mixes": Own(lambda: Block(Shift), change=_zero_outputs),
        r"blocks.0.extra \(Counts\) mixes or counts": Own(lambda: Block(Counts)),
        r"blocks.0.extra \(CountsLate\) mixes or counts": Own(lambda: Block(CountsLate)),
        r"blocks.0.extra \(GRU\) mixes": Own(lambda: Block(lambda: nn.GRU(WIDTH, WIDTH))),
        r"blocks.0 \(BySoftmax\) mixes": Own(BySoftmax),
        "blocks.0.extra fails on a part": Own(lambda: Block(lambda: nn.Unflatten(1, (-1, 99)))),
        "changes blocks.0.extra.largest": Own(lambda: Block(Remembers)),
        "blocks.0 calls attention inside a checkpoint": Own(RecomputesAttention),
        "takes out of blocks.1": Leaks(),
        "takes a gradient through": Differentiates(),
    }
    for pattern, task in refusals.items():
        with pytest.raises(oarlock.BadInput, match=pattern):
            on_ranks(2, partial(trained, task, layout="cp=2", batch_size=6))


def _with_lengths(task, *lengths, samples=3):
    """One batch of each length."""
    generator = torch.Generator().manual_seed(0)
    data = [
        torch.randint(1, VOCABULARY, (length + 1,), generator=generator)
        for length in lengths
        for _ in range(samples)
    ]
    task.dataset = lambda split: data
    return task


def _error(task, weights, batch_size=3):
    return difference(weights, plain_loop(task, batch_size, 1, sgd(**SGD), 1.0)[0])


THREE = RECIPE | {"batch_size": 3, "micro_batch_size": 3}


@pytest.mark.long
@pytest.mark.parametrize("compiled", [False, True])
def test_the_checks_wait_for_a_sequence_that_is_long_enough_to_split(compiled, monkeypatch):
    monkeypatch.setattr(compiling, "BACKEND", "eager")

    def run(task):
        return on_ranks(2, lambda: run_engine(task, layout="cp=2", compile=compiled, **THREE))[0][0]

    task = _with_lengths(Own(), 2, 9, 8)
    assert _error(task, run(task)) < 1e-9
    with pytest.raises(oarlock.BadInput, match=r"takes out of blocks\.1"):
        run(_with_lengths(Leaks(), 2, 9))


class Conditioned(Block):
    def forward(self, hidden, condition, labels):
        return super().forward(hidden + condition[:, None] + labels[:, None, None])


class Prompted(Crossing):
    def forward(self, hidden, context):
        return super().forward(hidden, context)


@pytest.mark.long
def test_a_batch_a_width_or_a_prompt_may_have_the_sequences_length():
    tasks = [
        Own(Conditioned, lambda block, hidden, first: block(hidden, first.mean(1), first[:, 0].argmax(1))),
        Own(Prompted, lambda block, hidden, first: block(hidden, first[:, :WIDTH])),
    ]
    tasks = [_with_lengths(task, WIDTH, WIDTH + 1, samples=WIDTH) for task in tasks]
    recipe = RECIPE | {"batch_size": WIDTH, "micro_batch_size": WIDTH}
    found = on_ranks(2, lambda: [run_engine(task, layout="cp=2", **recipe)[0] for task in tasks])[0]
    assert max(_error(task, weights, WIDTH) for task, weights in zip(tasks, found, strict=True)) < 1e-9


@pytest.mark.long
def test_hooks_that_are_added_later_see_whole_sequences_and_one_rank_may_read_what_they_keep():
    def run(layout):
        kept = []
        with oarlock.Engine(_with_lengths(Own(), 9, 8), layout=layout, **THREE) as engine:
            first, second = engine.batches()
            engine.step(first)
            engine.model.blocks[0].register_forward_pre_hook(lambda _, args: args[0].cumsum(1))
            engine.model.blocks[1].register_forward_hook(lambda _, _args, output: kept.append(output))
            engine.step(second)
            return weights_of(engine) | (
                {"kept": kept[0].detach()} if engine._trainer.world.rank == 0 else {}
            )

    assert difference(on_ranks(2, partial(run, "cp=2"))[0], run("dp=1")) < 1e-9


@pytest.mark.long
def test_a_callback_that_changes_a_shard_on_one_rank_is_refused():
    def run():
        with oarlock.Engine(Language(layers=2, width=64), layout="cp=2,zero=3", **THREE) as engine:
            model = engine._trainer.model
            with callback_check.checked(model, is_early=True), torch.no_grad():
                if model.mesh.world.rank == 0:
                    model.module.blocks[0].mlp.up.weight.mul_(0.5)

    with pytest.raises(oarlock.BadInput, match="on some ranks only"):
        on_ranks(2, run)


@pytest.mark.long
def test_ranks_with_other_samples_may_skip_other_blocks():
    task = Own(
        run=lambda block, hidden, first: block(hidden) if first.shape[1] % 2 else hidden,
        change=lambda model: setattr(model, "layerdrop", 0.5),
    )
    task, recipe = (
        _with_lengths(task, 9, 8, 8, 9, samples=1),
        RECIPE | {"batch_size": 2, "micro_batch_size": 1},
    )
    weights = on_ranks(4, lambda: run_engine(task, layout="cp=2,zero=3", **recipe)[0])[0]
    assert difference(weights, run_engine(task, **recipe)[0]) < 1e-9


@pytest.mark.long
@pytest.mark.oldest
def test_the_check_leaves_autocast_no_weights_without_gradients():
    task, recipe = _with_lengths(Own(), 9), THREE | {"precision": "bf16"}
    weights = on_ranks(2, lambda: run_engine(task, layout="cp=2", **recipe)[0])[0]
    assert _error(task, weights) < 3e-4


class DropPath(nn.Module):
    def forward(self, hidden):
        self.kept = torch.rand(len(hidden), 1, 1) < 0.5
        return hidden * self.kept


class OnSomeSamples(Block):
    """DINOv2's stochastic depth, and a LayerDrop of its own."""

    def forward(self, hidden):
        if not self.training:
            return super().forward(hidden)
        chosen, skips = torch.randperm(len(hidden))[:3], torch.rand(()) < 0.3
        self.drawn = [*chosen.tolist(), bool(skips)]
        return hidden if skips else hidden.index_copy(0, chosen, super().forward(hidden[chosen]))


@pytest.mark.long
def test_ranks_agree_on_a_blocks_own_draws_for_whole_samples():
    def run():
        task = _with_lengths(Own(OnSomeSamples), 8, 8, samples=6)
        with oarlock.Engine(task, layout="cp=2", batch_size=6) as engine:
            return [
                [each.drawn for each in engine.model.blocks]
                for batch in engine.batches()
                if engine.step(batch)
            ]

    ours, theirs = on_ranks(2, run)
    assert ours == theirs and ours[0] != ours[1]


@pytest.mark.long
def test_a_graph_break_in_a_compiled_block_changes_nothing(monkeypatch):
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
    tasks = [Own(OnSomeSamples), Own(lambda: Block(DropPath)), Own(_encoder_layer, _causally)]

    def errors():
        return [
            difference(*(run_engine(task, layout="cp=2", compile=on, **THREE)[0] for on in (False, True)))
            for task in (_with_lengths(each, 8, 8, 9) for each in tasks)
        ]

    assert on_ranks(2, errors)[0] == pytest.approx([0] * len(tasks), abs=1e-9)


def test_ranks_drop_other_positions_and_the_same_samples_also_when_recomputed():
    def run(**settings):
        masks = []

        def watch(model):
            extra = model.blocks[0].extra
            extra[0].register_forward_hook(lambda _, _args, output: masks.append(output[:, :2] == 0))
            extra[1].register_forward_hook(lambda module, *_: masks.append(module.kept))
            extra[2].register_forward_hook(lambda _, _args, output: masks.append(output[:, :2] == 0))

        task = Own(lambda: Block(lambda: nn.Sequential(nn.Dropout(), DropPath(), nn.Dropout())), change=watch)
        return run_engine(task, layout="cp=2", batch_size=12, precision="fp64", **settings)[0], masks[-3:]

    ((weights, ours), (recomputed, _)), ((_, theirs), _) = on_ranks(2, lambda: [run(), run(recompute="full")])
    assert [torch.equal(*pair) for pair in zip(ours, theirs, strict=True)] == [False, True, False]
    assert difference(weights, recomputed) < 1e-12


@pytest.mark.slow
@pytest.mark.parametrize("family", [pytest.param("gpt", marks=pytest.mark.long), "llama"])
def test_a_compiled_block_is_one_graph_with_its_all_to_alls(family, monkeypatch):

    graphs = []

    def backend(*_):
        return lambda graph, inputs: graphs.append(graph.code) or graph.forward

    monkeypatch.setattr(compiling, "BACKEND", "eager")
    monkeypatch.setattr(compiling.torch_private, "compiler_backend", backend)
    task, recipe = Deep(family, lengths=(10,) * 8), RECIPE | {"batch_size": 4}
    task.changes |= {"layers" if family == "gpt" else "num_hidden_layers": 3}
    weights, codes = on_ranks(
        2, lambda: (run_engine(task, layout="cp=2", compile=True, **recipe)[0], graphs)
    )[0]
    assert difference(weights, run_engine(task, **recipe)[0]) < 1e-7
    assert [code.count("autograd_function_apply(") for code in codes if "scaled_dot_product" in code] == [2]

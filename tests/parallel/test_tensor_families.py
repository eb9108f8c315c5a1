"""The built-in plans for T5, BERT and vision transformers, and what models do under sequence parallelism."""

from unittest import mock

import pytest
import torch
from counting import graphs
from harness import difference, on_ranks, run_engine
from language_models import VOCABULARY, Language
from layouts import GLOO, RECIPE, RECOMPUTED, SEQUENCE, check
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import oarlock
from oarlock.comm.shm.group import SharedMemoryGroup
from oarlock.parallel.tensor.rules import find_rules

BOTH, LONG = [("tp=2", {}), ("tp=2", SEQUENCE)], pytest.mark.long

ENCODER_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}


def perturbed(model):
    """Zero biases and unit norms would hide a bias added twice."""
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    return model


class Encoder(Language):
    def model(self):
        import transformers

        if "t5" in self.family:
            sizes = {
                "d_model": 16,
                "d_kv": 4,
                "d_ff": 24,
                "num_layers": 2,
                "num_heads": 4,
                "dropout_rate": 0.0,
            }
            kind = transformers.AutoModelForSeq2SeqLM
        else:
            sizes = dict(ENCODER_SIZES)
            sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
            sizes |= (
                {"dropout": 0.0, "attention_dropout": 0.0, "hidden_dim": 24}
                if self.family == "distilbert"
                else {}
            )
            kind = transformers.AutoModelForMaskedLM
        config = transformers.AutoConfig.for_model(self.family, vocab_size=VOCABULARY, **sizes | self.changes)
        return perturbed(kind.from_config(config))

    def collate(self, samples):
        batch = super().collate(samples)
        if "t5" in self.family:
            batch |= {"decoder_input_ids": batch["input_ids"][:, 1:], "labels": batch["labels"][:, 1:]}
        return batch


class Vision(oarlock.Task):
    """Four patches and a class token."""

    def __init__(self, library, **changes):
        self.library, self.changes = library, changes

    def model(self):
        if self.library == "timm":
            from timm.models.vision_transformer import VisionTransformer

            model = VisionTransformer(8, 4, num_classes=3, embed_dim=16, depth=2, num_heads=4, **self.changes)
        elif self.library == "torchvision":
            from torchvision.models import VisionTransformer

            model = VisionTransformer(
                8, 4, num_layers=2, num_heads=4, hidden_dim=16, mlp_dim=24, num_classes=3
            )
        else:
            import transformers

            sizes = dict(ENCODER_SIZES)
            config = transformers.AutoConfig.for_model(
                self.library, image_size=8, patch_size=4, num_labels=3, **sizes
            )
            name = type(config).__name__.replace("Config", "ForImageClassification")
            model = getattr(transformers, name)(config)
        return perturbed(model)

    def dataset(self, split):
        generator = torch.Generator().manual_seed(0)
        return torch.utils.data.TensorDataset(
            torch.randn(12, 3, 8, 8, generator=generator), torch.arange(12) % 3
        )

    def loss(self, output, batch):
        return F.cross_entropy(getattr(output, "logits", output), batch[1])


def few(family, **changes):
    return Encoder(family, samples=12, **changes)


@pytest.mark.parametrize(
    ("task", "split_layers", "bound"),
    [
        # T5 computes its norms in float32.
        pytest.param(
            few("t5", feed_forward_proj="gated-gelu"), 41, 1e-6, marks=pytest.mark.slow, id="gated t5"
        ),
        pytest.param(few("t5"), 37, 1e-6, marks=LONG, id="t5"),
        pytest.param(few("mt5"), 41, 1e-6, marks=LONG, id="mt5"),
        pytest.param(few("umt5"), 43, 1e-6, marks=LONG, id="umt5"),
        pytest.param(few("bert"), 14, 1e-9, marks=LONG, id="bert"),
        *(
            pytest.param(few(each), 14, 1e-9, marks=LONG, id=each)
            for each in ("roberta", "xlm-roberta", "camembert")
        ),
        pytest.param(few("distilbert"), 12, 1e-9, marks=LONG, id="distilbert"),
        pytest.param(few("electra"), 13, 1e-9, marks=LONG, id="electra"),
        pytest.param(Vision("vit"), 12, 1e-9, marks=LONG, id="vit"),
        pytest.param(Vision("deit"), 12, 1e-9, marks=LONG, id="deit"),
        pytest.param(Vision("timm", qk_norm=True, init_values=0.5), 12, 1e-9, marks=LONG, id="timm"),
        pytest.param(Vision("timm", scale_attn_norm=True), 4, 1e-9, marks=LONG, id="timm with a wide norm"),
        pytest.param(Vision("torchvision"), 4, 1e-9, marks=LONG, id="torchvision"),
    ],
)
def test_each_family_trains_as_in_a_plain_loop(task, split_layers, bound):
    check(task, 2, BOTH, bound, micro_batch_size=5)
    assert len(find_rules(task.model(), None, 2)) == split_layers


@LONG
@pytest.mark.parametrize("family", ["t5", "bert"])
def test_encoders_combine_with_sharding_recomputation_and_the_chunked_loss(family):
    (task := few(family)).logits_on_demand = True
    check(task, 4, [("tp=2,zero=3", SEQUENCE | RECOMPUTED), ("tp=4", GLOO)], 1e-6)


@LONG
@pytest.mark.parametrize("family", ["t5", "bert"])
def test_encoders_and_their_chunked_loss_compile_without_a_break(family):
    (task := few(family)).logits_on_demand = True
    settings = RECIPE | SEQUENCE | {"layout": "tp=2", "micro_batch_size": 9}

    def work():
        with graphs() as made:
            return *(run_engine(task, compile=each, **settings)[0] for each in (False, True)), made.breaks

    eager, weights, breaks = on_ranks(2, work)[0]
    assert difference(weights, eager) < 1e-6 and breaks == 0


@LONG
@pytest.mark.parametrize(
    ("task", "settings", "complaint"),
    [
        (few("bert", chunk_size_feed_forward=1), SEQUENCE, r"layer\.0 cuts its sequence into chunks"),
        (few("t5", num_heads=3), {}, "tp=2 does not divide the 3 heads of encoder"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(task, settings, complaint):
    with pytest.raises(oarlock.BadInput, match=complaint):
        oarlock.train(task, layout="tp=2", **settings)


@LONG
def test_stochastic_depth_drops_all_slices_of_a_sample_together():
    def work():
        kept = []
        with oarlock.Engine(Vision("timm", drop_path_rate=0.5), layout="tp=2", **RECIPE | SEQUENCE) as engine:
            engine.model.blocks[1].drop_path2.register_forward_hook(
                lambda _, _args, output: kept.extend(output.flatten(1).any(1).tolist())
            )
            for batch in engine.batches():
                engine.step(batch)
        return kept

    first, second = on_ranks(2, work)
    assert first == second and set(first) == {False, True}


class ReadsHiddenStates(Language):
    def forward(self, model, batch):
        output = model(**self.inputs(batch), output_hidden_states=True)
        output.logits = output.logits * sum(
            each.sin().mean(-1, keepdim=True) for each in output.hidden_states
        )
        return output


@LONG
def test_recorded_hidden_states_are_whole():
    check(ReadsHiddenStates("gpt2", samples=12), 2, [("tp=2", SEQUENCE)])


class Recomputed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, hidden):
        return checkpoint(self.inner, hidden, use_reentrant=self.reentrant)


class TwoLengths(Language):
    """It recomputes in its own way, after a second call has left another length behind."""

    def __init__(self, what):
        super().__init__(samples=4, layers=2)
        self.what = what

    def model(self):
        model = super().model()
        if self.what == "blocks":
            model.blocks = nn.ModuleList(Recomputed(each, reentrant=True) for each in model.blocks)
        for block in model.blocks if self.what == "sections" else ():
            block.forward = lambda hidden, block=block: (
                hidden
                + checkpoint(
                    block.mlp, block.norm2(hidden + block.attention(block.norm1(hidden))), use_reentrant=False
                )
            )
        return model

    def splits(self, model):
        inside = "blocks.*.inner" if self.what == "blocks" else "blocks.*"
        rules = {name.replace("blocks.*", inside): rule for name, rule in model.tensor_plan.items()}
        return oarlock.Splits(blocks=[inside], tensor=rules)

    def forward(self, model, batch):
        return model(batch["ids"]) * model(batch["ids"][:, :1]).tanh()


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("what", ["blocks", pytest.param("sections", marks=LONG)])
def test_ranks_never_exchange_lengths_even_where_the_model_recomputes(what):
    task = TwoLengths(what)

    def work():
        with oarlock.Engine(task, layout="tp=2", **RECIPE | SEQUENCE) as engine:
            batch = task.collate(task.dataset("train"))
            with mock.patch.object(SharedMemoryGroup, "announce", side_effect=AssertionError):
                task.forward(engine.model, batch).sum().backward()

    on_ranks(2, work)
    check(task, 2, [("tp=2", SEQUENCE)])


@pytest.mark.parametrize(
    ("settings", "loss"), [({}, 3.6187798670345455), (SEQUENCE, 3.6581633041114965)], ids=str
)
def test_dropout_draws_the_masks_of_the_released_version(settings, loss):
    task = Language(samples=4, layers=2, dropout=0.3)
    reports = on_ranks(2, lambda: run_engine(task, layout="tp=2", **RECIPE | settings)[1])[0]
    assert reports[0]["loss"] == pytest.approx(loss, abs=1e-9)

"""Logits on demand, against the same code on whole logits in plain PyTorch."""

import copy
import re

import pytest
import torch
from counting import Largest, Products, graphs, saved_for_backward
from harness import difference, on_ranks, run_engine, weights_of
from hypothesis import given
from hypothesis import strategies as st
from language_models import Language
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from toys import plain_loop, sgd

import oarlock
from oarlock.comm import world
from oarlock.comm.group import Group
from oarlock.config.layout import Layout
from oarlock.parallel.logits import chunks
from oarlock.parallel.logits.call import Shared
from oarlock.parallel.logits.head import Head, find_head
from oarlock.parallel.logits.host_copies import HostCopies
from oarlock.parallel.logits.vocabulary import Vocabulary
from oarlock.parallel.mesh import Mesh
from oarlock.parallel.tensor.layers import TensorParallel
from oarlock.parallel.tensor.rules import Rule
from oarlock.tasks.text import Text

RECIPE = {"lr": 0.1, "batch_size": 6, "micro_batch_size": 3, "precision": "fp64", "shuffle": False}
WORDS = 23


@pytest.fixture(autouse=True)
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_LEAST_TOKENS", 4)
    monkeypatch.setattr(chunks, "_LEAST_LOGITS", 1)


class OnDemand(Language):
    logits_on_demand = True


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 5), nn.Linear(5, WORDS)
        self.head.weight, self.temperature = self.embedding.weight, nn.Parameter(torch.tensor(1.5))

    def forward(self, ids):
        self.seen = self.embedding(ids)
        return self.head(torch.tanh(self.seen))


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.flatten(), **options)


def picked(logits, labels):
    return logits.log_softmax(-1).gather(2, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)


def penalised(logits, labels, model):
    loss = flat_loss(logits, labels)
    return loss + torch.autograd.grad(loss, model.head.weight, create_graph=True)[0].square().sum()


def differentiated_before(logits, labels, model):
    loss = flat_loss(logits, labels)
    return loss / torch.autograd.grad(loss, model.head.bias, retain_graph=True)[0].norm()


def masked_in_place(logits, labels, _):
    view, copy = logits.view(-1, WORDS), logits * 2
    logits[..., 0] = -3.0
    return F.cross_entropy(view, labels.flatten()) + flat_loss(copy, labels)


def under_no_grad_first(logits, labels, _):
    with torch.no_grad():
        spread = logits.std()
    return flat_loss(logits, labels) * spread


def in_inference_mode_first(logits, labels, _):
    with torch.inference_mode():
        spread = float(logits.std())
    return flat_loss(logits, labels) * spread


def with_a_running_prior(logits, labels, _):
    centred = logits - (prior := SHARES.clone())
    prior.square_()
    return flat_loss(centred, labels)


SHARES = torch.linspace(0.5, 2, WORDS, dtype=torch.float64)
IN_CHUNKS = {
    "mean": lambda x, y, _: flat_loss(x, y),
    "sum": lambda x, y, _: flat_loss(x.double(), y, reduction="sum"),
    "none": lambda x, y, _: flat_loss(x, y, reduction="none").square(),
    "smoothing": lambda x, y, _: flat_loss(x, y, label_smoothing=0.2),
    "class weights": lambda x, y, _: flat_loss(x, y, weight=SHARES, label_smoothing=0.1),
    "a padding id": lambda x, y, _: flat_loss(x, y.clamp(min=0), ignore_index=0),
    "a module": lambda x, y, _: nn.CrossEntropyLoss()(x.view(-1, x.size(-1)), y.view(-1)),
    "shifted": lambda x, y, _: flat_loss(x[..., :-1, :].contiguous(), y[:, 1:]),
    "transposed": lambda x, y, _: F.cross_entropy(x.transpose(1, 2), y, reduction="none"),
    "permuted": lambda x, y, _: F.cross_entropy(x.permute(1, 2, 0).double(), y.T),
    "by a mask": lambda x, y, _: F.cross_entropy(x[y >= 0], y[y >= 0]),
    "the last token": lambda x, y, _: F.cross_entropy(x[:, -1], y[:, -1].clamp(min=0)),
    "tokens twice": lambda x, y, _: flat_loss(x[torch.tensor([0, 0, 2])], y),
    "soft-capped": lambda x, y, _: flat_loss(torch.tanh(x / 0.7) * 0.7, y),
    "capped last": lambda x, y, _: flat_loss((2 - x).tanh(), y),
    "a bias after": lambda x, y, _: flat_loss(SHARES[None] + x, y),
    "padded words": lambda x, y, _: flat_loss(x[..., :20], y.clamp(max=19)),
    "a learnt temperature": lambda x, y, model: flat_loss(x / model.temperature, y),
    "calibration": lambda x, y, model: flat_loss(x.detach() / model.temperature, y),
    "nll": lambda x, y, _: F.nll_loss(F.log_softmax(x, dim=-1).flatten(0, 1), y.flatten()),
    "log-probabilities": lambda x, y, _: picked(x, y),
    "z-loss": lambda x, y, _: flat_loss(x, y) + torch.logsumexp(x, dim=-1).square().mean(),
    "confidence": lambda x, y, _: x.softmax(-1).max(-1).values + x.topk(3).values.sum(-1),
    "accuracy": lambda x, y, _: flat_loss(x, y) * (1 + (y == x.detach().argmax(-1)).sum()),
    "every guess": lambda x, y, _: flat_loss(x, y) * (1 + torch.argmax(x, dim=2).sum()),
    "a running prior": with_a_running_prior,
    "a gradient penalty": penalised,
    "two backward passes": differentiated_before,
}
WHOLE = {
    "in place": masked_in_place,
    "without gradients first": under_no_grad_first,
    "in inference mode first": in_inference_mode_first,
    "NumPy's keywords": lambda x, y, _: flat_loss(x, y) * x.argmax(-1, keepdims=True),
    "as a keyword": lambda x, y, _: flat_loss(torch.add(SHARES, other=x), y),
    "recomputed": lambda x, y, _: checkpoint(flat_loss, x, y, use_reentrant=False),
    "entropy": lambda x, y, _: (x.softmax(-1) * x.log_softmax(-1)).sum(),
    "over the tokens": lambda x, y, _: x.softmax(1)[:, 0],
    "one word": lambda x, y, _: x[..., 3],
    "soft labels": lambda x, y, _: F.cross_entropy(x[0], SHARES.expand(7, -1)),
    "a factor for each token": lambda x, y, _: flat_loss(x * y[..., None], y),
}


def both_ways(function, labels=None, model=None, in_forward=True):
    """The results and gradients on demand and in plain PyTorch, and Oarlock's remarks."""
    torch.manual_seed(0)
    model, remarks, results = (model or Tied()).double(), [], []
    if labels is None:
        labels = torch.randint(WORDS, (3, 7)).masked_fill(torch.rand(3, 7) < 0.3, -100)
    ids = torch.randint(WORDS, labels.shape)

    def run():
        model.zero_grad()
        (result := function(model(ids), labels, model)).sum().mul(3).backward()
        gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        results.append(gradients | {"result": result.detach()})

    run()
    head = Head(model, Shared("head", remarks.append, in_forward), Group())
    for _ in range(2):
        with head.on_demand():
            run()
    for each in results[1:]:
        torch.testing.assert_close(each, results[0], rtol=1e-11, atol=1e-12, equal_nan=True)
    return remarks


@pytest.mark.unit
@pytest.mark.oldest
@pytest.mark.parametrize("in_forward", [True, False])
def test_the_usual_losses_run_in_chunks_with_plain_gradients(in_forward):
    for name, function in IN_CHUNKS.items():
        assert both_ways(function, in_forward=in_forward) == [], name


@pytest.mark.unit
@pytest.mark.parametrize("name", WHOLE)
def test_anything_else_gets_the_whole_tensor_and_a_remark(name):
    assert re.search(
        r"\(\) at test_logits.py:\d+ needs the whole tensor of logits", both_ways(WHOLE[name])[0]
    )


@pytest.mark.unit
@given(st.lists(st.sampled_from([-100, 0, 7, WORDS - 1]), min_size=1, max_size=40), st.booleans())
def test_any_pattern_of_ignored_labels_gives_the_plain_loss_and_accuracy(labels, in_forward):
    def function(logits, labels, _):
        return flat_loss(logits, labels, reduction="sum") * (1 + (logits.argmax(-1) == labels).sum())

    assert both_ways(function, torch.tensor([labels]), in_forward=in_forward) == []


class Normalised(nn.Linear):
    def forward(self, hidden):
        return F.linear(hidden, F.normalize(self.weight), self.bias) * 3


class Multiplied(nn.Linear):
    def forward(self, hidden):
        return hidden @ self.weight.T


@pytest.mark.unit
def test_a_head_with_its_own_forward_is_honoured():
    model = Tied()
    model.head = Normalised(5, WORDS)
    assert both_ways(IN_CHUNKS["mean"], model=model) == []
    model.head = Multiplied(5, WORDS)
    assert "head is not one linear layer" in both_ways(IN_CHUNKS["mean"], model=model)[0]


@pytest.mark.unit
def test_a_head_that_the_model_recomputes_gives_whole_logits():
    class Recomputing(Tied):
        def forward(self, ids):
            return checkpoint(super().forward, ids, use_reentrant=False)

    assert both_ways(IN_CHUNKS["mean"], model=Recomputing()) == []


@pytest.mark.unit
def test_uses_that_would_lose_the_gradient_or_see_new_weights_are_refused():
    class Own(torch.autograd.Function):
        forward = staticmethod(lambda _, logits: logits * 1.0)
        backward = staticmethod(lambda _, gradient: gradient)

    with pytest.raises(oarlock.BadInput, match=r"autograd.Function; give it logits.clone\(\)"):
        both_ways(lambda x, y, _: Own.apply(x).square())
    both_ways(lambda x, y, _: Own.apply(x.clone()).square())
    with pytest.raises(oarlock.BadInput, match="no gradient of the whole logits"):
        both_ways(lambda x, y, _: (flat_loss(x, y), x.register_hook(print))[0])
    with pytest.raises(oarlock.BadInput, match="weights were changed before"):
        both_ways(lambda x, y, model: (model.head.weight.data.neg_(), flat_loss(x, y))[1])
    kept = []
    both_ways(lambda x, y, _: flat_loss(kept.append(x) or x, y))
    with pytest.raises(oarlock.BadInput, match="used after their micro-batch"):
        kept[-1].sum()


@pytest.mark.unit
def test_labels_are_read_from_the_hosts_copy_until_they_change():
    on_host, copies = torch.arange(30)[6:].view(4, 6), HostCopies()
    on_device = on_host + 100
    copies.remember({"labels": on_host}, {"labels": on_device})
    assert torch.equal(copies.of(on_device[1:, 2:]), on_host[1:, 2:])
    assert torch.equal(copies.of(on_device.flatten()), on_host.flatten())
    on_device[0] = 7
    assert torch.equal(copies.of(on_device), on_device)


class Wide(OnDemand):
    """One block, 1,000 words and 256 tokens, of which each fourth has a label."""

    def model(self):
        from oarlock.tasks.gpt import GPT

        return GPT(1000, 16, 1, 8, 2)

    def dataset(self, split):
        return list(torch.randint(1, 1000, (16, 17)))

    def collate(self, samples):
        batch = super().collate(samples)
        batch["labels"][:, torch.arange(16) % 4 > 0] = -100
        return batch


@pytest.mark.unit
def test_a_step_holds_an_eighth_of_the_labelled_logits_and_multiplies_each_chunk_three_times():
    with oarlock.Engine(Wide(), batch_size=16) as engine:
        engine.step(batch := next(engine.batches()))
        with Largest(lambda tensor: tensor.shape[-1] == 1000 and tensor.is_contiguous()) as largest:
            with saved_for_backward() as saved, Products() as products:
                engine.step(batch)
            assert max(each.nbytes() for each in saved) == 256 * 32 * 4  # inside the block's MLP
    assert largest.numel == 64 // 8 * 1000
    # The block has 4 linear layers, and one product of no tokens finds the dtype.
    assert products.counts.total() == 3 * 4 + 3 * 8 + 1


@pytest.mark.unit
def test_on_a_cpu_all_chunks_of_a_step_lie_in_one_block(monkeypatch):
    made, linear = [], chunks.Projection.linear
    with oarlock.Engine(Wide(), batch_size=16) as engine:
        engine.step(batch := next(engine.batches()))
        monkeypatch.setattr(
            chunks.Projection, "linear", lambda *given: made.append(linear(*given)) or made[-1]
        )
        engine.step(batch)
    assert [each.data_ptr() for each in made if len(each)] == [made[-1].data_ptr()] * 8


FAMILIES = {
    "gpt2": {},
    "gemma2": {"final_logit_softcapping": 0.3},
    "cohere": {"logit_scale": 4.0},
    "granite": {"logits_scaling": 0.2},
    "phi": {"partial_rotary_factor": 1.0},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_hugging_face_heads_with_ties_biases_caps_and_scales_give_a_plain_loops_model(family, capsys):
    task = OnDemand(family, samples=12, num_hidden_layers=1, **FAMILIES[family])
    assert difference(run_engine(task, **RECIPE)[0], plain_loop(task, 6, 1, sgd())[0]) < 1e-7
    assert "logits" not in capsys.readouterr().err


def test_a_hugging_face_models_own_loss_runs_in_chunks(capsys):
    class OwnLoss(OnDemand):
        def inputs(self, batch):
            return batch

        def loss(self, output, batch):
            return output.loss

    task = OwnLoss("llama", samples=6, num_hidden_layers=1)
    weights = run_engine(task, **RECIPE | {"micro_batch_size": 6})[0]
    assert difference(weights, plain_loop(task, 6, 1, sgd())[0]) < 1e-6
    assert "logits" not in capsys.readouterr().err


@pytest.mark.oldest
def test_every_layout_gives_a_plain_loops_model_and_the_whole_logits_metrics(capfd):
    layouts = [
        {"layout": "zero=3", "recompute": "selective"},
        {"layout": "tp=2", "sequence_parallel": True},
        {"layout": "cp=2"},
        {"layout": "pp=2"},
        {"layout": "pp=2", "pipeline_schedule": "gpipe"},
    ]

    def run(task, **settings):
        with oarlock.Engine(task, **RECIPE, **settings) as engine:
            accuracies = [engine.step(batch).metrics["accuracy"] for batch in engine.batches()]
            return weights_of(engine), [
                *accuracies,
                *engine.evaluate().metrics.values(),
                engine.evaluate().loss,
            ]

    results = on_ranks(2, lambda: [run(OnDemand(samples=13), **each) for each in layouts])[0]
    results.append(run(OnDemand(samples=13), towers="cpu,cpu"))
    expected, metrics = plain_loop(Language(samples=13), 6, 1, sgd())[0], run(Language(samples=13))[1]
    for weights, found in results:
        assert difference(weights, expected) < 1e-12
        assert found == pytest.approx(metrics, abs=1e-12)
    assert "logits" not in capfd.readouterr().err


def test_under_tp_a_rank_has_only_its_words_and_under_cp_only_its_tokens():
    def largest_of(layout, words):
        with oarlock.Engine(Wide(), batch_size=16, layout=layout) as engine:
            with Largest(lambda tensor: tensor.shape[-1] == words) as largest, Products() as products:
                engine.step(next(engine.batches()))
            return largest.numel, products.counts["addmm_", "float32"]

    def work():
        return [largest_of(*each) for each in (("tp=2", 1000), ("tp=2", 500), ("cp=2", 1000))]

    # All chunks but the first add to the weight's gradient.
    assert on_ranks(2, work) == [[(0, 7), (64 // 8 * 500, 7), (32 // 8 * 1000, 7)]] * 2


NEED_ALL_WORDS = {"a bias after", "padded words", "a learnt temperature", "calibration", "confidence"}
NEED_ALL_WORDS |= {"a running prior"}
# These read the gradient of a weight, of which a rank has a part.
READ_WEIGHTS = {"a gradient penalty", "two backward passes"}


def on_groups(function, tensor, context):
    """Compare with plain PyTorch. Returns whether any chunk had all words."""
    torch.manual_seed(0)
    plain, labels = Tied().double(), torch.randint(WORDS, (3, 7)).masked_fill(torch.rand(3, 7) < 0.3, -100)
    model, ids, remarks, regions = copy.deepcopy(plain), torch.randint(WORDS, (3, 7)), [], {}
    head = Head(model, Shared("head", remarks.append, True, context=context), tensor)
    if tensor.size > 1:
        (split := TensorParallel(model, {"head": Rule("head")}, tensor, torch.device("cpu"))).apply()
        regions = split.regions
    for name, region in regions.items():
        model.get_parameter(name).data = region.cut(model.get_parameter(name).data)
    (expected := function(plain(ids), labels, plain)).sum().backward()
    with head.on_demand(), Largest(lambda each: each.ndim == 2 and each.shape[1] == WORDS) as whole:
        (result := function(model(ids), labels, model)).sum().div(context.size).backward()
    assert remarks == []
    torch.testing.assert_close(result, expected, rtol=1e-11, atol=1e-12)
    for name, each in plain.named_parameters():
        if each.grad is not None:
            context.all_reduce(ours := model.get_parameter(name).grad)
            theirs = regions[name].cut(each.grad) if name in regions else each.grad
            torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-12)
    return whole.numel > 0


def second_order(logits, labels, model):
    loss = flat_loss(logits, labels, label_smoothing=0.1) * model.temperature
    gradient = torch.autograd.grad(loss, model.seen, create_graph=True)[0]
    return loss + gradient.square().sum()


@pytest.mark.parametrize("layout", ["tp=2", "cp=2", pytest.param("tp=3,cp=2", marks=pytest.mark.long)])
def test_a_tied_head_whose_words_do_not_divide_gives_plain_losses_and_gradients(layout):
    def work():
        mesh = Mesh(world.join("cpu", True, 60), Layout.parse(layout))
        if mesh.context.size == 1:
            assert not on_groups(second_order, mesh.tensor, mesh.context)
        for name in sorted(IN_CHUNKS.keys() - READ_WEIGHTS):
            had_all_words = on_groups(IN_CHUNKS[name], mesh.tensor, mesh.context)
            assert had_all_words == (mesh.tensor.size == 1 or name in NEED_ALL_WORDS), name

    on_ranks(6 if "," in layout else 2, work)


def test_a_split_softmax_in_float32_is_as_exact_as_torchs_on_logits_far_from_zero():
    def work():
        vocabulary = Vocabulary(Mesh(world.join("cpu", True, 60), Layout.parse("tp=2")).tensor, 11)
        torch.manual_seed(0)
        logits, labels, span = (
            3 * torch.randn(64, 11) - 1000,
            torch.randint(11, (64,)),
            slice(*vocabulary.span),
        )
        exact = logits.double().log_softmax(1)
        total, gradient = vocabulary.loss_and_gradient(logits[:, span].clone(), labels, 0)
        assert (gradient - (exact.exp() - F.one_hot(labels, 11))[:, span]).abs().max() < 1e-6
        assert (vocabulary.log_softmax(logits[:, span]) - exact[:, span]).abs().max() < 3e-6
        assert total.item() == pytest.approx(F.nll_loss(exact, labels, reduction="sum").item(), rel=3e-7)

    on_ranks(2, work)


def test_a_label_beyond_a_split_vocabulary_fails_as_in_one_process():
    def work():
        vocabulary = Vocabulary(world.join("cpu", True, 60).everyone, WORDS)
        vocabulary.loss_and_gradient(torch.zeros(1, len(range(*vocabulary.span))), torch.tensor([WORDS]), 0)

    with pytest.raises(oarlock.TrainingFailed, match="out of bounds"):
        on_ranks(2, work)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_as_close_to_float64_as_with_whole_logits(precision):
    expected = plain_loop(Language(samples=6, layers=1), 6, 1, sgd())[0]

    def error(kind):
        weights = run_engine(
            kind(samples=6, layers=1), **RECIPE | {"precision": precision, "loss_scale": 64}
        )[0]
        return sum((weights[name] - each).square().sum() for name, each in expected.items()).sqrt()

    assert 0 < error(OnDemand) < 1.25 * error(Language)


@pytest.mark.slow
def test_compiling_takes_the_chunks_softmax_and_leaves_the_head_alone():
    task = OnDemand(samples=12, layers=2)
    with graphs() as made:
        weights = run_engine(task, compile=True, **RECIPE)[0]
    assert difference(weights, plain_loop(task, 6, 1, sgd())[0]) < 1e-12
    assert made.runs_with("full_like") and not made.breaks
    compiled = torch.compile(flat_loss, backend="aot_eager")
    both_ways(lambda logits, labels, _: compiled(logits, labels))


def test_other_tasks_and_direct_calls_get_plain_tensors(tmp_path):
    kinds = []

    class Looking(Text):
        def loss(self, output, batch):
            kinds.append(type(output))
            return super().loss(output, batch)

    class Asking(Looking):
        logits_on_demand = True

    (text := tmp_path / "a.txt").write_text("so it goes " * 9)
    for kind in (Looking, Asking):
        with oarlock.Engine(kind(text, layers=1, width=8, context=8)) as engine:
            engine.step(next(engine.batches()))
            assert type(engine.model(torch.ones(1, 3, dtype=torch.int64))) is torch.Tensor
            assert type(engine.predict()) is torch.Tensor
    assert kinds[0] is torch.Tensor and kinds[1] is not torch.Tensor


@pytest.mark.unit
@pytest.mark.parametrize(
    ("wanted", "message"), [("haed", "no such module.*head"), (2, "should be True, False")]
)
def test_a_wrong_name_for_the_head_is_refused(wanted, message):
    (task := Language()).logits_on_demand = wanted
    with pytest.raises(oarlock.BadInput, match=message):
        oarlock.Engine(task)


@pytest.mark.unit
def test_the_head_is_the_widest_linear_layer_outside_the_blocks():
    model = nn.ModuleDict(
        {"head": nn.Linear(4, 9), "block": nn.Sequential(nn.Linear(4, 16)), "value": nn.Linear(4, 1)}
    )
    assert find_head(model, True, ["block"]) == "head"

"""--recompute, --deterministic, --tf32 and --cuda-graphs, and what GPUs do for convolutions."""

from dataclasses import replace

import pytest
import torch
from counting import Live, Products, graphs, saved_for_backward
from harness import difference, run_engine, weights_of
from language_models import Deep, Language
from torch import nn
from toys import Masked, Noisy

import oarlock
from oarlock.config.resolve import layered
from oarlock.config.training import Settings
from oarlock.parallel import mesh
from oarlock.training import backends

RECIPE = {"lr": 0.1, "batch_size": 8, "precision": "fp64"}


def kept_and_multiplied(task, **settings):
    """In the second step: the bytes that are alive when the loss is reached, and the matrix products."""
    kept = []
    task.metrics = lambda *_: kept.append(live.bytes()) or {}
    with oarlock.Engine(task, steps=2, **RECIPE, **settings) as engine:
        for batch in engine.batches():
            with Live() as live, Products() as products:
                engine.step(batch)
    return kept[-1], products.counts.total()


@pytest.mark.unit
@pytest.mark.oldest
def test_selective_recomputation_keeps_less_than_none_and_multiplies_nothing_again():
    none, selective, full = (
        kept_and_multiplied(Deep(), recompute=each) for each in ("none", "selective", "full")
    )
    assert (none[1], selective[1], full[1]) == (147, 147, 183)
    assert full[0] < 0.2 * none[0] < selective[0] < 0.7 * none[0]


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(12, 12), nn.Linear(12, 12), nn.Dropout(0.3)

    def forward(self, x):
        if not hasattr(self, "spread"):
            with torch.no_grad():
                self.spread = self.up(3 * x).std()
        hidden = self.down(self.dropout(self.up(x).mul_(2).tanh_()))
        hidden += x
        # As a custom kernel writes, unseen by torch.
        (hidden := self.up(hidden * self.spread.item())).detach().numpy()[:] += 1
        return hidden.tanh()


class ChangesInPlace(Masked):
    def model(self):
        return nn.Sequential(nn.Linear(6, 12), InPlace(), InPlace())


@pytest.mark.unit
@pytest.mark.parametrize(
    "task", [Noisy(), ChangesInPlace(), Language(layers=2, dropout=0.2)], ids=lambda each: type(each).__name__
)
def test_selective_recomputation_changes_no_bit(task):
    assert (
        difference(run_engine(task, recompute="selective", **RECIPE)[0], run_engine(task, **RECIPE)[0]) == 0
    )


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_compiled_blocks_recompute_and_keep_their_masks(dropout):
    task = Language(layers=2, dropout=dropout)
    task.dataset = lambda _: [torch.arange(1, 13)] * 24

    def run(**settings):
        with graphs(), oarlock.Engine(task, compile=True, **RECIPE, **settings) as engine:
            for batch in engine.batches():
                with saved_for_backward() as saved:
                    engine.step(batch)
            return weights_of(engine), sum(each.nbytes() for each in saved)

    (expected, without), (weights, kept) = run(), run(recompute="selective")
    assert difference(weights, expected) < 1e-12
    assert kept < 0.8 * without


@pytest.mark.unit
def test_the_later_layer_of_settings_decides_on_recomputation_in_either_spelling():
    def chosen(*layers):
        return Settings(**layered(*layers)).recomputation

    assert chosen({"recompute": "selective"}, {"activation_checkpointing": False}) == "none"
    assert chosen({"recompute": "selective"}, {"activation_checkpointing": True}) == "full"
    assert chosen({"activation_checkpointing": True}, {"recompute": "none"}) == "none"


@pytest.mark.unit
@pytest.mark.parametrize("name", ["tf32", "cuda_graphs"])
def test_a_switch_for_gpus_is_refused_on_the_cpu(name):
    with pytest.raises(oarlock.BadInput, match=f"--{name.replace('_', '-')} needs a GPU"):
        oarlock.Engine(Masked(), **{name: True})


@pytest.mark.unit
def test_deterministic_lasts_for_the_job_and_names_an_operation_that_cannot_be():
    class Putting(Masked):
        def loss(self, output, batch):
            return output.clone().put_(torch.tensor([0]), torch.ones(1)).mean()

    with pytest.raises(oarlock.BadInput, match="no deterministic kernel for put_; leave out --deterministic"):
        run_engine(Putting(), deterministic=True)
    assert not torch.are_deterministic_algorithms_enabled()
    Putting.defaults = lambda _: {"deterministic": True}
    with pytest.raises(oarlock.BadInput, match="add --no-deterministic"):
        run_engine(Putting())
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(oarlock.BadInput, match="give warn_only=True to your torch"):
            run_engine(Putting(), deterministic=False)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.unit
def test_tf32_lasts_for_the_job(monkeypatch):
    monkeypatch.setattr(backends, "check", lambda *_: None)
    with oarlock.Engine(Masked(), tf32=True):
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.unit
def test_tf32_is_refused_for_a_float64_model(monkeypatch):
    monkeypatch.setattr(backends, "check", lambda *_: None)
    task = Masked()
    task.model = lambda: Masked().model().double()
    with pytest.raises(oarlock.BadInput, match="this run is in fp64"):
        oarlock.Engine(task, tf32=True)


@pytest.mark.slow
def test_what_cuda_graphs_compile_keeps_the_dropout_masks(monkeypatch):
    monkeypatch.setattr(backends, "check", lambda *_: None)
    task = Masked(24, dropout=0.3)
    with graphs():
        weights = run_engine(task, cuda_graphs=True, **RECIPE)[0]
    assert difference(weights, run_engine(task, **RECIPE)[0]) < 1e-12
    with pytest.raises(oarlock.BadInput, match="cannot go with recomputation"):
        oarlock.Engine(task, cuda_graphs=True, recompute="full")


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


class Pictures(oarlock.Task):
    def __init__(self, flatten=nn.Flatten, sides=(6,) * 2):
        self.flatten, self.sides = flatten, sides

    def model(self):
        layers = [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.AdaptiveAvgPool2d(2)]
        return nn.Sequential(*layers, self.flatten(), nn.Linear(16, 1))

    def dataset(self, split):
        return [(torch.randn(3, side, side),) for side in self.sides]

    def loss(self, output, batch):
        return output.float().square().mean()


@pytest.fixture
def tuned(monkeypatch):
    monkeypatch.setattr(mesh, "CPU_POLICY", replace(mesh.CPU_POLICY, tune_convolutions=True))


@pytest.mark.unit
@pytest.mark.parametrize(
    ("flatten", "precision", "expected"),
    [(nn.Flatten, "bf16", True), (nn.Flatten, "fp32", False), (Viewing, "bf16", False)],
)
def test_channels_last_is_for_half_precision_and_code_that_is_known_to_take_it(
    tuned, flatten, precision, expected
):
    layouts = []
    with oarlock.Engine(Pictures(flatten), precision=precision) as engine:
        engine.model[2].register_forward_hook(lambda *call: layouts.append(not call[2].is_contiguous()))
        engine.step(next(engine.batches()))
    assert layouts == [expected]


@pytest.mark.unit
def test_traced_models_and_a_tasks_own_forward_keep_their_layout(tuned):
    class Traced(Pictures):
        def model(self):
            return torch.fx.symbolic_trace(super().model())

    class InParts(Pictures):
        def forward(self, model, batch):
            return model[-1](model[:4](batch[0]).view(2, -1))

    assert all(run_engine(task, precision="bf16")[1][0]["loss"] > 0 for task in (Traced(), InParts()))


@pytest.mark.unit
def test_cudnn_searches_until_the_shapes_keep_changing_and_never_under_deterministic(tuned, monkeypatch):
    with oarlock.Engine(Pictures(sides=range(6, 16)), batch_size=1) as engine:
        searches = [engine.step(batch) and torch.backends.cudnn.benchmark for batch in engine.batches()]
    assert searches == [True] * 8 + [False] * 2
    for task, settings in [(Pictures(), {"deterministic": True}), (Masked(), {})]:
        with oarlock.Engine(task, **settings):
            assert not torch.backends.cudnn.benchmark
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with oarlock.Engine(Pictures()):
        assert not torch.backends.cudnn.benchmark

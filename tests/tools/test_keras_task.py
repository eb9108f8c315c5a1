from functools import partial

import keras
import keras_task
import pytest
import torch
from harness import difference, on_ranks, run_engine, weights_of
from keras import layers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Subset

import oarlock
from oarlock.compat.keras import KerasModule

pytestmark = pytest.mark.tools

RECIPE = {"batch_size": 8, "micro_batch_size": 4, "epochs": 2, "optimizer": "sgd", "lr": 0.1}
DATA = keras_task.KerasDigits().dataset("train")


class Small(keras_task.KerasDigits):
    def dataset(self, split):
        return Subset(DATA, range(19))


class Around(Small):
    """Some layers between two dense ones."""

    def __init__(self, middle, with_losses=False):
        self.middle, self.with_losses = middle, with_losses

    def model(self):
        stack = [keras.Input((64,)), layers.Dense(6), *self.middle(), layers.Dense(10)]
        return KerasModule(keras.Sequential(stack), self.with_losses)


class Penalised(Around):
    def loss(self, output, batch):
        logits, penalty = output
        return F.cross_entropy(logits, batch[1]) + penalty

    def metrics(self, output, batch):
        return {}


class Unseeded(layers.Layer):
    def call(self, inputs):
        return inputs + keras.random.normal(keras.ops.shape(inputs))


def first_weights(task):
    with oarlock.Engine(task, **RECIPE) as engine:
        return weights_of(engine)


def noisy_layers():
    return [
        layers.Dropout(0.3),
        layers.Dropout(0.3, seed=1),
        layers.GaussianNoise(0.1),
        layers.BatchNormalization(),
    ]


@pytest.fixture
def in_float64():
    keras.config.set_x64_mode("explicit_x64")
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_x64_mode("off")
    keras.config.set_dtype_policy("float32")


def test_weights_and_moving_statistics_are_those_of_a_plain_pytorch_loop(in_float64):
    first = first_weights(Small(dropout=0))
    assert (
        " ".join(sorted(first)) == "0_kernel 1_gamma 2_beta 3_moving_mean 4_moving_variance 5_kernel 6_bias"
    )
    kernel, gamma, beta, mean, variance, head, bias = (first[name] for name in sorted(first))
    optimizer = torch.optim.SGD([each.requires_grad_() for each in (kernel, gamma, beta, head, bias)], 0.1)
    for batch in 2 * torch.arange(19).split(8):
        images, labels = DATA[batch]
        hidden = images.double() @ kernel
        mean.lerp_(hidden.detach().mean(0), 0.1)
        variance.lerp_(hidden.detach().var(0, correction=0), 0.1)
        hidden = F.batch_norm(hidden, None, None, gamma, beta, training=True, eps=1e-3)
        optimizer.zero_grad()
        F.cross_entropy(hidden.relu() @ head + bias, labels).backward()
        optimizer.step()
    weights, _ = run_engine(Small(dropout=0), **RECIPE | {"micro_batch_size": 8, "shuffle": False})
    assert difference(weights, {name: each.detach() for name, each in first.items()}) < 1e-12


@pytest.mark.parametrize("layout", ["dp=2", "zero=3"])
def test_two_ranks_give_the_weights_of_one_with_dropout_and_batch_normalization(layout):
    alone, _ = run_engine(Around(noisy_layers), **RECIPE)
    for weights, _ in on_ranks(2, partial(run_engine, Around(noisy_layers), layout=layout, **RECIPE)):
        assert difference(weights, alone) < 1e-5


@pytest.mark.parametrize("seed", [None, 1])
def test_dropout_draws_anew_in_each_training_call_and_not_in_evaluation(seed):
    model, images = Around(lambda: [layers.Dropout(0.5, seed=seed)]).model(), DATA[:8][0]
    assert not torch.equal(model(images), model(images))
    assert torch.equal(model.eval()(images), model(images))


def test_a_resume_gives_the_same_weights():
    with oarlock.Engine(Around(noisy_layers), **RECIPE) as engine:
        for batch in engine.batches():
            if engine.step(batch).step == 2:
                checkpoint = engine.save("saved")
        unbroken = weights_of(engine)
    resumed, reports = run_engine(Around(noisy_layers), resume=checkpoint, **RECIPE)
    assert len(reports) == 4 and difference(resumed, unbroken) == 0


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.02)])
def test_the_example_learns_and_its_export_scores_the_same_in_keras(precision, tolerance):
    task = keras_task.KerasDigits()
    with oarlock.Engine(task, epochs=1, precision=precision) as engine:
        for batch in engine.batches():
            engine.step(batch)
        report = engine.evaluate()
        keras_task.trained(engine.export("model.safetensors")).save("digits.keras")
    images, labels = task.dataset("val").tensors
    logits = keras.saving.load_model("digits.keras")(images).detach()
    assert report.metrics["accuracy"] > 0.85
    assert float(F.cross_entropy(logits, labels)) == pytest.approx(report.loss, abs=tolerance)


def test_frozen_layers_stay_as_they_were():
    task = Around(lambda: [layers.Dense(6, trainable=False), layers.BatchNormalization(trainable=False)])
    first, (last, _) = first_weights(task), run_engine(task, weight_decay=0.1, **RECIPE)
    changed = [name for name in sorted(first) if not torch.equal(first[name], last[name])]
    assert changed == ["0_kernel", "1_bias", "8_kernel", "9_bias"]


def test_a_regularizer_adds_its_gradient():
    plain = Around(lambda: [layers.Dense(6)])
    penalised = Penalised(lambda: [layers.Dense(6, kernel_regularizer=keras.regularizers.L2(0.5))], True)
    recipe = RECIPE | {"epochs": None, "steps": 1}
    expected, _ = run_engine(plain, **recipe)
    expected["2_kernel"] -= 0.1 * first_weights(plain)["2_kernel"]
    assert difference(run_engine(penalised, **recipe)[0], expected) < 1e-6


def test_several_inputs_reach_keras_in_order_or_by_name():
    left, right = keras.Input((2,), name="left"), keras.Input((2,), name="right")
    output, a, b = layers.Dense(1)(left - 2 * right), torch.randn(3, 2), torch.randn(3, 2)
    in_order = KerasModule(keras.Model([left, right], output))
    by_name = KerasModule(keras.Model({"left": left, "right": right}, output))
    expected = (a - 2 * b) @ in_order.get_parameter("0_kernel")
    assert torch.allclose(in_order(a, b), expected) and torch.allclose(by_name(right=b, left=a), expected)


@pytest.mark.parametrize(
    ("middle", "settings", "message"),
    [
        (lambda: [layers.Dense(6, kernel_regularizer="l2")], {}, "with_losses=True"),
        (lambda: [layers.ActivityRegularization(l1=0.1)], {}, "with_losses=True"),
        (lambda: [layers.Dense(6, kernel_constraint="non_neg")], {}, "has a constraint"),
        (lambda: [layers.SpectralNormalization(layers.Dense(6))], {}, "assigns to the weight"),
        (
            lambda: [layers.TorchModuleWrapper(nn.Linear(6, 6), output_shape=(None, 6))],
            {},
            "is a torch module",
        ),
        (lambda: [layers.Dense(6, dtype="mixed_float16")], {}, "--precision fp16"),
        (lambda: [Unseeded()], {}, "SeedGenerator"),
        (list, {"precision": "fp64"}, "would compute in float32"),
        (lambda: [layers.Dense(6, dtype="bfloat16")], {}, "build the model in float32"),
        (list, {"sample_noise": 1.0}, "DP-SGD cannot"),
    ],
)
def test_what_would_train_wrongly_is_refused(middle, settings, message):
    with pytest.raises(oarlock.BadInput, match=message):
        run_engine(Around(middle), **RECIPE | settings)


@pytest.mark.parametrize("layout", ["tp=2", "pp=2"])
def test_layouts_that_cut_the_model_are_refused(layout):
    with pytest.raises(oarlock.BadInput, match="zero=3"):
        on_ranks(2, partial(run_engine, Around(list), layout=layout, **RECIPE))


def test_an_unbuilt_or_stateful_model_is_refused():
    with pytest.raises(oarlock.BadInput, match="no weights yet"):
        KerasModule(keras.Sequential([layers.Dense(2)]))
    with pytest.raises(oarlock.BadInput, match="stateful=False"):
        KerasModule(keras.Sequential([keras.Input((3, 2), batch_size=4), layers.GRU(2, stateful=True)]))


def test_a_keras_model_without_the_adapter_gets_a_warning(capfd):
    class Bare(Small):
        def model(self):
            return keras_task.classifier()

    oarlock.Engine(Bare(), **RECIPE).close()
    assert "KerasModule" in capfd.readouterr().err

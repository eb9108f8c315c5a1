"""After `close()`, the model is the user's plain model again."""

import copy
import io
import pickle
import time

import counting
import pytest
import torch
from harness import difference, on_ranks, weights_of
from language_models import Frozen, Language
from toys import Masked, Noisy, Recurrent

import oarlock

RECIPE = {"batch_size": 8, "micro_batch_size": 2, "steps": 2, "precision": "fp32"}
RECOMPUTED = {"activation_checkpointing": True}
COMPILER_MARKS = {"_dynamo_static_input_type"}
"""What torch.compile leaves on any parameter that it has seen."""


def description(model):
    """All that could tell it from a model that Oarlock has never seen."""
    return {
        name: (
            type(module),
            sorted(vars(module)),
            {key: len(hooks) for key, hooks in vars(module).items() if key.endswith("_hooks")},
            {
                key: value
                for key, value in vars(module).items()
                if isinstance(value, int | float) and key[0] != "_"
            },
            {
                key: (
                    type(each),
                    each.shape,
                    each.requires_grad,
                    vars(each).keys() - COMPILER_MARKS,
                    not each._backward_hooks,
                )
                for key, each in module.named_parameters(recurse=False)
            },
        )
        for name, module in model.train().named_modules()
    }


def check_closed(task, **settings):
    with counting.graphs("eager"), oarlock.Engine(task, **RECIPE | settings) as engine:
        for batch in engine.batches():
            engine.step(batch)
        trained = weights_of(engine)
    plain = task.model()
    if next(plain.parameters()).is_meta:
        plain.to_empty(device="cpu")
    plain.load_state_dict(trained, strict=False)
    assert description(engine.model) == description(plain), settings
    torch.save(engine.model, file := io.BytesIO())
    torch.save(plain, plain_file := io.BytesIO())
    assert file.tell() < 1.1 * plain_file.tell(), settings
    batch = task.collate([task.dataset("train")[index] for index in range(2)])
    batch = [batch[0].float(), batch[1]] if isinstance(batch, list) else batch
    for model in (pickle.loads(pickle.dumps(engine.model)), copy.deepcopy(engine.model), engine.model):
        assert difference(model.state_dict(), plain.state_dict()) == 0, settings
        assert len(list(model.parameters())) == len(list(plain.parameters())), "a tie was lost"
        gradients = []
        for each in (model, plain):
            each.eval().zero_grad()
            task.loss(task.forward(each, batch), batch).total.backward()
            gradients.append({name: p.grad for name, p in each.named_parameters() if p.requires_grad})
        assert difference(*gradients) == 0, settings


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (Language(), {"compile": True, "precision": "bf16"} | RECOMPUTED),
        (Masked(blocks=0), {"compile": True}),
        (Masked(), {"sample_noise": 1.0, "sample_clip": 1.0}),
        (Noisy(), {"towers": "cpu,cpu"}),
    ],
    ids=["compiled", "one graph", "DP-SGD", "towers"],
)
def test_one_process_gives_back_a_plain_model_that_pickles(task, settings):
    check_closed(task, **settings)


@pytest.mark.oldest
@pytest.mark.slow
def test_each_rank_of_each_layout_gets_the_plain_model():
    def work():
        for layout in ("dp=2", "zero=1", "zero=2", "zero=3", "tp=2", "pp=2"):
            check_closed(Frozen(), layout=layout, **RECOMPUTED)
        check_closed(Language(), layout="zero=3", compile=True, precision="bf16", offload="parameters")
        check_closed(Language(), layout="tp=2", sequence_parallel=True)
        check_closed(Noisy(), sync_batch_norm=True)
        check_closed(Noisy(), layout="pp=2")
        check_closed(Recurrent(), layout="zero=3")

    on_ranks(2, work)


@pytest.mark.long
def test_a_hugging_face_model_comes_back_from_three_axes_and_generates():
    def work():
        check_closed(Language("llama"), layout="tp=2,pp=2,zero=3", **RECOMPUTED)
        with oarlock.Engine(
            Language("llama", lora=True), layout="tp=2,zero=3", **RECIPE | RECOMPUTED
        ) as engine:
            engine.step(next(engine.batches()))
        assert engine.model.config.use_cache
        return engine.model.generate(input_ids=torch.tensor([[3, 4]]), max_new_tokens=4).tolist()

    first, *others = on_ranks(8, work)
    assert others == [first] * 7


def test_a_model_too_large_for_one_rank_stays_sharded_and_says_so(monkeypatch, capfd):
    def work():
        with oarlock.Engine(Language(), layout="zero=3", **RECIPE) as engine:
            engine.step(next(engine.batches()))
            if engine.rank:
                monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 0}))
        return type(engine.model.head.weight).__name__

    assert on_ranks(2, work) == ["DTensor"] * 2
    assert "stays sharded" in capfd.readouterr().err


def test_a_closed_engine_refuses_to_step():
    with oarlock.Engine(Masked(), **RECIPE) as engine:
        batch = next(engine.batches())
    with pytest.raises(oarlock.BadInput, match="this Engine is closed"):
        engine.step(batch)


@pytest.mark.slow
def test_a_rank_may_come_to_close_later_than_the_timeout():
    def work():
        with oarlock.Engine(Masked(), layout="zero=3", timeout=2, **RECIPE) as engine:
            time.sleep(3 * engine.rank)
        return engine.model[0].weight.shape

    assert on_ranks(2, work) == [(8, 6)] * 2

"""Compare layouts with a plain PyTorch loop: SGD weights, losses, gradient norms and validation."""

import pytest
import torch
from harness import difference, on_ranks, weights_of
from toys import plain_loop, sgd

import oarlock

SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
RECIPE = SGD | {
    "batch_size": 9,
    "micro_batch_size": 2,
    "shuffle": False,
    "clip_norm": 1.0,
    "precision": "fp64",
}
SEQUENCE, GPIPE = {"sequence_parallel": True}, {"pipeline_schedule": "gpipe"}
INTERLEAVED, RECOMPUTED = {"pipeline_schedule": "interleaved"}, {"activation_checkpointing": True}
FLOAT32, GLOO = {"precision": "fp32"}, {"shared_memory": False}


def trained(task, **settings):
    with oarlock.Engine(task, **settings) as engine:
        reports = [engine.step(batch).as_dict() for batch in engine.batches()]
        scored = engine.evaluate()
        return weights_of(engine), reports, {"loss": scored.loss, "samples": scored.samples, **scored.metrics}


def check(task, ranks, layouts, bound=1e-9, reference=None, **recipe):
    recipe = RECIPE | recipe
    expected = {
        precision: plain_loop(reference or task, recipe["batch_size"], 1, sgd(**SGD), 1.0, dtype)
        for precision, dtype in (("fp64", torch.float64), ("fp32", torch.float32))
    }
    scored = trained(task, **recipe)[2]
    results = on_ranks(
        ranks, lambda: [trained(task, layout=name, **recipe | extra) for name, extra in layouts]
    )
    for place, (name, extra) in enumerate(layouts):
        (weights, reports, validation), precision = results[0][place], extra.get("precision", "fp64")
        limit = bound if precision == "fp64" else 2e-5
        assert difference(weights, expected[precision][0]) < limit, (name, extra)
        for report, step in zip(reports, expected[precision][1], strict=True):
            assert (report["loss"], report["grad_norm"]) == pytest.approx(step, rel=10 * limit), (name, extra)
        assert validation == pytest.approx(scored, rel=10 * limit), (name, extra)
        assert all(other[place][1:] == (reports, validation) for other in results), (name, extra)

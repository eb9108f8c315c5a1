"""Every layout against a plain PyTorch loop: SGD weights, losses and gradient norms."""

import pytest
import torch
from harness import difference, on_ranks, run_engine, weights_of
from language_models import Frozen, Language, hugging_face
from layouts import FLOAT32, GLOO, GPIPE, INTERLEAVED, RECIPE, RECOMPUTED, SEQUENCE, check
from toys import Branches, DenseBranches, Masked, Noisy

import oarlock

LAYOUTS = {
    2: [
        *((f"zero={stage}", extra) for stage in (1, 2, 3) for extra in ({}, FLOAT32, GLOO)),
        ("zero=1", {"offload": "optimizer"}),
        ("zero=2", {"offload": "optimizer"} | RECOMPUTED),
        ("zero=3", {"offload": "parameters"} | RECOMPUTED),
        *(
            ("tp=2", extra)
            for extra in ({}, FLOAT32, GLOO, RECOMPUTED, SEQUENCE, SEQUENCE | GLOO | RECOMPUTED)
        ),
        *(
            ("pp=2", extra)
            for extra in ({}, FLOAT32, GPIPE, INTERLEAVED, RECOMPUTED, {"micro_batch_size": 9})
        ),
    ],
    3: [("zero=1", {}), ("zero=3", {}), ("pp=3", {}), ("pp=3", {"micro_batch_size": 5})],
    4: [
        *((f"zero={stage},shard=2", {}) for stage in (1, 2, 3)),
        ("tp=2,zero=1", SEQUENCE),
        ("tp=2,zero=3", SEQUENCE | RECOMPUTED),
        ("pp=2,zero=1", INTERLEAVED),
        ("pp=2,zero=2", {}),
        ("pp=2,zero=3", INTERLEAVED | RECOMPUTED),
        ("tp=2,pp=2", SEQUENCE | INTERLEAVED),
    ],
    8: [
        *((f"dp=2,tp=2,pp=2,zero={stage}", {}) for stage in range(4)),
        ("dp=2,tp=2,pp=2,zero=3", FLOAT32 | SEQUENCE),
    ],
}


MARKS = {("gpt", 2): pytest.mark.oldest, ("gpt", 3): (), ("gpt", 8): ()}


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        pytest.param(family, ranks, marks=MARKS.get((family, ranks), pytest.mark.long))
        for family in ("gpt", "gpt2", "llama")
        for ranks in LAYOUTS
    ],
)
@pytest.mark.slow
def test_language_models_train_as_in_a_plain_loop(family, ranks):
    # Llama computes its norms and rotations in float32.
    check(Language(family), ranks, LAYOUTS[ranks], 1e-7 if family == "llama" else 1e-9)


@pytest.mark.long
def test_four_tensor_ranks_and_a_sequence_shorter_than_that():
    check(Language(), 4, [("tp=4", {}), ("tp=4", SEQUENCE | {"micro_batch_size": 1})])


class Penalised(Language):
    def model(self):
        self.built = super().model()
        return self.built

    def loss(self, output, batch):
        mean, penalty = (
            super().loss(output, batch),
            sum(each.square().sum() for each in self.built.parameters()),
        )
        return oarlock.Mean(mean.total + 0.01 * penalty * mean.count, mean.count)


@pytest.mark.slow
def test_a_penalty_on_weights_that_act_on_slices_counts_once():
    check(Penalised(layers=2, width=48, samples=9), 4, [("tp=2,zero=1", SEQUENCE), ("tp=2,zero=3", SEQUENCE)])


@pytest.mark.slow
def test_frozen_parameters_mean_the_same_everywhere():
    check(
        Frozen(), 2, [("zero=1", {}), ("zero=3", {}), ("tp=2", SEQUENCE), ("pp=2", {}), ("pp=2", INTERLEAVED)]
    )


@pytest.mark.parametrize("family", [pytest.param("gpt2", marks=pytest.mark.long), "llama"])
@pytest.mark.slow
def test_lora_trains_in_every_layout(family):
    layouts = [("zero=1", {}), ("zero=3", {}), ("tp=2", {}), ("tp=2", SEQUENCE), ("pp=2", RECOMPUTED)]
    check(Language(family, lora=True), 2, layouts, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("qwen3", {}),
        ("phi3", {}),
        ("gemma2", {"sliding_window": 11}),
        ("mixtral", {"num_local_experts": 3}),
    ],
)
def test_other_hugging_face_plans_and_decoders(family, changes):
    hugging_face(family, **changes)
    check(Language(family, **changes), 2, [("tp=2", {}), ("tp=2", SEQUENCE), ("pp=2", {})], 1e-7)


@pytest.mark.slow
def test_accumulation_and_masked_labels_on_a_sequential_model():
    layouts = [*((f"zero={stage}", {}) for stage in range(4)), ("pp=2", {}), ("pp=2", INTERLEAVED)]
    check(Masked(), 2, layouts, batch_size=8, micro_batch_size=1)


@pytest.mark.oldest
@pytest.mark.slow
def test_scalar_unused_and_rarely_used_parameters_under_sharding():
    layouts = [(f"zero={stage}", {"bucket_mb": 1e-4}) for stage in (1, 2, 3)]
    check(Branches(), 2, layouts, reference=DenseBranches(), batch_size=4, micro_batch_size=1)
    check(
        Branches(),
        4,
        [("zero=1,shard=2", {"bucket_mb": 1e-4})],
        reference=DenseBranches(),
        batch_size=4,
        micro_batch_size=1,
    )


def test_dropout_batch_norm_and_augmentation_match_one_process():
    settings = {
        "batch_size": 10,
        "micro_batch_size": 3,
        "epochs": 2,
        "precision": "fp64",
        "optimizer": "adamw",
    }
    layouts = [
        ("zero=1", {}),
        ("zero=2", {}),
        ("zero=3", RECOMPUTED),
        ("pp=2,zero=3", {}),
        ("pp=4", RECOMPUTED),
        ("pp=2", INTERLEAVED),
    ]
    expected, _ = run_engine(Noisy(blocks=3), **settings)
    results = on_ranks(
        4,
        lambda: [run_engine(Noisy(blocks=3), layout=name, **settings | extra)[0] for name, extra in layouts],
    )
    for layout, weights in zip(layouts, results[0], strict=True):
        assert difference(weights, expected) < 1e-9, layout


@pytest.mark.slow
def test_transformer_dropout_matches_one_process_wherever_tensors_are_unsharded():
    everywhere, outside_attention = Language(dropout=0.2), Language("gpt2", resid_pdrop=0.2, embd_pdrop=0.2)
    cases = [(everywhere, "zero=3"), (everywhere, "pp=2"), (outside_attention, "tp=2")]
    expected = [run_engine(task, **RECIPE)[0] for task, _ in cases]
    results = on_ranks(
        2, lambda: [run_engine(task, layout=name, **RECIPE | RECOMPUTED)[0] for task, name in cases]
    )
    assert max(map(difference, results[0], expected)) < 1e-9


@pytest.mark.parametrize("extra", [{}, SEQUENCE])
@pytest.mark.slow
def test_dropout_on_tensor_shards_is_independent_and_replicated_weights_stay_equal(extra):
    def work():
        results = []
        for recomputed in (False, True):
            draws = []
            with oarlock.Engine(
                Language(dropout=0.2), layout="tp=2", activation_checkpointing=recomputed, **RECIPE | extra
            ) as engine:
                engine.model.blocks[0].mlp.down.register_forward_pre_hook(
                    lambda *_, draws=draws: draws.append(torch.rand(1).item())
                )
                for batch in engine.batches():
                    engine.step(batch)
                results.append((draws[0], engine.model.blocks[1].norm1.state_dict(), weights_of(engine)))
        return results

    (first, recomputed), (second, _) = on_ranks(2, work)
    assert first[0] != second[0]
    assert difference(first[1], second[1]) == 0
    assert difference(first[2], recomputed[2]) < 1e-12


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.slow
def test_half_precision_keeps_float32_masters_and_agrees_across_layouts(precision):
    settings = RECIPE | {"precision": precision}
    layouts = ["zero=1", "zero=3", "pp=2", "tp=2"]
    expected, reports = run_engine(Language(), **settings)
    assert not all("skipped" in report for report in reports)
    results = on_ranks(2, lambda: [run_engine(Language(), layout=name, **settings)[0] for name in layouts])[0]
    for name, weights in zip(layouts, results, strict=True):
        assert {value.dtype for value in weights.values()} == {torch.float32}
        assert difference(weights, expected) < 2e-3, name


@pytest.mark.slow
def test_compiled_layouts_match():
    compiled = {"compile": True, "micro_batch_size": 9}
    check(Language(samples=9), 2, [(name, compiled) for name in ("zero=3", "tp=2", "pp=2")])

"""Under tp, a compiled block is one graph, with its linear layers, its collectives and its dropout inside."""

from collections import Counter
from dataclasses import replace

import counting
import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from harness import difference, on_ranks, run_engine
from language_models import Deep
from torch._dynamo.backends.common import aot_autograd

from oarlock.parallel import mesh

RECIPE = {"lr": 0.1, "batch_size": 4, "micro_batch_size": 2, "shuffle": False, "precision": "fp64"}
RECIPE |= {"layout": "tp=2"}
SEQUENCE = {"sequence_parallel": True}
DROPOUT = {"attn_pdrop": 0.2, "resid_pdrop": 0.2, "embd_pdrop": 0.2}
BLOCKS, COMPILED_PASSES = 4, 3
NAMES = {
    "mm": "mm",
    "addmm": "mm",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
}
NAMES |= {"all_reduce": "all_reduce", "switch_stream": "switch"}


def task_of(family, lengths, **changes):
    task = Deep(family, [length + 1 for length in lengths], **changes | (DROPOUT if family == "gpt2" else {}))
    task.changes["num_hidden_layers"] = BLOCKS
    return task


def compiled(task, **settings):
    """The weights, what the blocks' forward and backward graphs hold, how often each has run, and the breaks."""
    contents = []

    def record(graph, _):
        graph.graph.eliminate_dead_code()
        operators = (getattr(node.target, "overloadpacket", None) for node in graph.graph.nodes)
        found = Counter(NAMES[each.__name__] for each in operators if each and each.__name__ in NAMES)
        contents.extend([dict(found)] * (found["mm"] > 2))
        return make_boxed_func(graph)

    with counting.graphs(
        aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    ) as graphs:
        weights, _ = run_engine(task, compile=True, **RECIPE | settings)
    return weights, contents, graphs.runs_with("scaled_dot_product_attention"), graphs.breaks


def case(family, length, settings, mark):
    return pytest.param(family, length, settings, marks=mark, id=f"{family}-{length}-{'-'.join(settings)}")


@pytest.mark.parametrize(
    ("family", "length", "settings"),
    [
        case("llama", 8, {}, pytest.mark.long),
        case("llama", 8, SEQUENCE, pytest.mark.long),
        case("llama", 7, SEQUENCE | {"shared_memory": False}, pytest.mark.long),
        case("gpt2", 8, {}, pytest.mark.long),
        case("gpt2", 8, SEQUENCE, pytest.mark.long),
        case("gpt2", 7, SEQUENCE, pytest.mark.slow),
    ],
)
def test_all_blocks_share_one_graph_that_gives_the_eager_result(family, length, settings):
    task, linear = task_of(family, [length] * 8), 7 if family == "llama" else 4
    collectives = {"all_gather": 2, "reduce_scatter": 2} if settings else {"all_reduce": 2}
    # Attention's dropout has the rank's own stream. That of the residuals has the shared one, or two new ones.
    switches = {"switch": 6 if settings else 3} if family == "gpt2" else {}
    results = on_ranks(2, lambda: (run_engine(task, **RECIPE | settings)[0], *compiled(task, **settings)))
    for eager, weights, contents, runs, breaks in results:
        assert contents == [{"mm": linear} | collectives | switches, {"mm": 2 * linear} | collectives]
        assert (runs, breaks) == ([BLOCKS * COMPILED_PASSES], 0)
        assert difference(weights, eager) < (1e-7 if family == "llama" else 1e-12)


@pytest.mark.long
@pytest.mark.parametrize("recompute", ["full", "selective"])
def test_many_lengths_cost_a_graph_for_those_that_divide_and_one_for_the_rest(recompute):
    task = task_of("gpt2", [length for length in (8, 8, 5, 12, 7, 6, 13, 10) for _ in range(2)])
    settings = SEQUENCE | {"recompute": recompute}
    results = on_ranks(2, lambda: (run_engine(task, **RECIPE | settings)[0], *compiled(task, **settings)))
    for eager, weights, _, runs, breaks in results:
        assert (len(runs), breaks) == (3, 0)
        assert difference(weights, eager) < 1e-12


@pytest.mark.long
def test_a_recomputed_block_runs_its_graph_again_with_the_same_masks():
    task, settings = Deep(lengths=[8] * 4, dropout=0.2), SEQUENCE | {"recompute": "full"}
    task.changes["layers"] = 2
    results = on_ranks(2, lambda: (run_engine(task, **RECIPE | SEQUENCE)[0], *compiled(task, **settings)))
    for eager, weights, _, runs, breaks in results:
        assert (sum(runs), breaks) == (2 * 2, 0) and difference(weights, eager) < 1e-12


@pytest.mark.long
@pytest.mark.parametrize("settings", [{}, SEQUENCE], ids=str)
def test_inductor_draws_the_masks_of_eager_code(settings):
    task = Deep(lengths=[8] * 4, dropout=0.2)
    task.changes["layers"] = 2

    def work():
        return [run_engine(task, compile=each, **RECIPE | settings)[0] for each in (False, True)]

    assert difference(*on_ranks(2, work)[0]) < 1e-12


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "precision", "scatters"), [("llama", "fp64", 2), ("gpt2", "fp64", 4), ("gpt2", "bf16", 4)]
)
def test_inductor_fuses_collectives_with_their_products(family, precision, scatters, monkeypatch):
    """With torch's reference kernels. A gradient that is a sum of several products is scattered by itself."""
    from torch.distributed import _symmetric_memory as symmetric

    monkeypatch.setattr(mesh, "CPU_POLICY", replace(mesh.CPU_POLICY, experimental=True))
    task, settings = task_of(family, [8] * 4), RECIPE | SEQUENCE | {"precision": precision}

    def work():
        calls, library = Counter(), torch.library.Library("symm_mem", "IMPL")
        for name in ("all_gather_matmul", "matmul_reduce_scatter"):

            def kernel(*args, name=name, **kwargs):
                calls[name] += 1
                return getattr(symmetric, f"_fused_{name}_fallback")(*args, **kwargs)

            library.impl(f"fused_{name}", kernel, "CPU")
        with symmetric._test_mode():
            return *(run_engine(task, compile=each, **settings)[0] for each in (False, True)), dict(calls)

    eager, weights, calls = on_ranks(2, work)[0]
    assert calls == {"all_gather_matmul": 4 * BLOCKS, "matmul_reduce_scatter": scatters * BLOCKS}
    assert difference(weights, eager) < (1e-7 if precision == "fp64" else 2e-3)

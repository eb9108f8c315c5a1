"""Which ranks load other samples, sum a gradient and count the loss."""

import os
import random

import pytest
from harness import difference, on_ranks
from language_models import Language
from layouts import RECIPE, trained

import oarlock
from oarlock.comm import host
from oarlock.config.layout import DATA_AXES, Layout, divisors


@pytest.mark.unit
def test_each_gradient_is_summed_once_over_all_samples_and_parts_of_sequences():
    choices = random.Random(0)
    for _ in range(100):
        dp, zero = choices.choice([1, 2, 4, 6, 12]), choices.randrange(4)
        shard = choices.choice(divisors(dp)) if zero else None
        tp, pp, cp = (choices.randint(1, 3) for _ in range(3))
        layout = Layout(dp, tp, pp, zero, shard, cp, choices.choice(divisors(shard or dp)))
        assert Layout.parse(str(layout)).over(dp * tp * pp * cp) == layout
        assert layout.size(*DATA_AXES) == dp
        for of_experts, copies in ((False, dp * cp), (True, dp * cp // layout.ep)):
            axes = (*layout.replica_axes, *layout.gradient_axes(of_experts))
            assert len(set(axes)) == len(axes)
            for ranks in layout.rank_groups(*axes):
                places = [layout.place(rank) for rank in ranks]
                assert len(ranks) == copies
                assert len({(each["tp"], each["pp"], each["ep"] * of_experts) for each in places}) == 1


@pytest.mark.unit
@pytest.mark.parametrize(
    ("spec", "ranks", "words"),
    [
        ("ep=2", 1, "needs a multiple of 2 ranks, and there is 1; use --nproc 2"),
        ("cp=2,ep=2", 2, "use --nproc 4"),
        ("ep=4", 6, "ep=4 does not divide dp=6, .* use ep=1, 2, 3 or 6"),
        ("ep=4,zero=3,shard=2", 8, "ep=4 does not divide shard=2"),
    ],
)
def test_a_layout_that_does_not_fit_its_ranks_says_what_would(spec, ranks, words):
    with pytest.raises(oarlock.BadInput, match=words):
        Layout.parse(spec).over(ranks)


@pytest.mark.slow
def test_fsdp_shards_over_a_slice_of_the_one_named_mesh():
    def work():
        with oarlock.Engine(Language(layers=1), layout="tp=2,zero=3") as engine:
            whole = engine._trainer.mesh.device_mesh
            return whole.mesh_dim_names, engine.model.norm.weight.device_mesh == whole["dp_shard"]

    assert on_ranks(4, work) == [(("dp_shard", "tp"), True)] * 4


def test_tp_may_span_hosts_with_a_remark(monkeypatch, capfd):
    task = Language(layers=1, samples=9)
    expected = trained(task, **RECIPE)[0]
    monkeypatch.setattr(host, "identity", lambda: f"host {os.environ['RANK']}")
    assert difference(on_ranks(2, lambda: trained(task, layout="tp=2", **RECIPE)[0])[0], expected) < 1e-12
    assert capfd.readouterr().err.count("tp=2 reaches across hosts") == 1

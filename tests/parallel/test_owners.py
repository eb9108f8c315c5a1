"""Optimizers that need whole tensors, in layouts that cut those up."""

import math
from collections import Counter

import pytest
import torch
from harness import difference, on_ranks, run_engine, weights_of
from language_models import Language
from mixtures import Mixture
from toys import Branches, DenseBranches, Masked
from whole_optimizers import Shampoo, plain_loop

import oarlock
from oarlock.parallel import mesh, owners
from oarlock.parallel.granularity import Granularity, granularity, update_cost

RECIPE = {"batch_size": 6, "micro_batch_size": 2, "shuffle": False, "clip_norm": 0.5, "precision": "fp64"}
BOUND = 1e-9


class Preconditioned(Language):
    """A GPT with a fused QKV, a tied head and a vocabulary that no number of ranks divides."""

    def __init__(self):
        super().__init__(layers=2)

    def optimizer(self, model):
        return Shampoo(model.parameters())


class Split(Masked):
    def optimizer(self, model):
        return Shampoo(model.parameters())

    def splits(self, model):
        return oarlock.Splits(tensor={"*.up": "column", "*.down": "row"})


def expected(task, steps, **options):
    return plain_loop(task, task.optimizer, steps, **options)[0].state_dict()


def assert_equal(found, wanted, label=None):
    assert difference(found, {key: wanted[key] for key in found}) < BOUND, label


@pytest.mark.parametrize(
    ("ranks", "runs"),
    [
        pytest.param(2, ["zero=2", "zero=3", "tp=2"], marks=pytest.mark.oldest),
        pytest.param(
            4, ["tp=2,zero=1", "tp=2,zero=3", "pp=2,zero=3", "zero=3,shard=2"], marks=pytest.mark.slow
        ),
        pytest.param(4, ["tp=2", "tp=2,pp=2", "tp=2,zero=2", "tp=4", "zero=3"], marks=pytest.mark.long),
        pytest.param(2, ["cp=2,zero=3", "cp=2,zero=1"], marks=pytest.mark.long),
        pytest.param(4, ["cp=2,tp=2", "cp=2,zero=3", "cp=2,tp=2,zero=1"], marks=pytest.mark.long),
        pytest.param(3, ["zero=3", "zero=1"], marks=pytest.mark.long),
        pytest.param(8, ["tp=2,pp=2,zero=3", "tp=2,zero=1,shard=2"], marks=pytest.mark.long),
    ],
)
def test_a_run_that_resumes_in_another_layout_at_each_step_is_a_plain_loops(ranks, runs, monkeypatch):
    # Several all-to-alls for each matrix, and rows that are longer than one.
    monkeypatch.setattr(owners, "EXCHANGE_BYTES", 400 * ranks)

    def go_on(step, layout):
        options = {"layout": layout, "output_dir": "run", "resume": step > 1, "steps": step}
        with oarlock.Engine(Preconditioned(), **options, **RECIPE) as engine:
            for batch in engine.batches():
                engine.step(batch)
            engine.save()
            return weights_of(engine)

    go_on(1, "")
    found = on_ranks(ranks, lambda: [go_on(step, layout) for step, layout in enumerate(runs, 2)])[0]
    for step, weights in enumerate([*found, go_on(len(runs) + 2, "")], 2):
        assert_equal(weights, expected(Preconditioned(), step), step)


class PreconditionedMixture(Mixture):
    """Its optimizer takes each stack of experts as one tensor."""

    def __init__(self):
        super().__init__(balanced=False)

    optimizer = Preconditioned.optimizer


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [(2, ["ep=2", "ep=2,zero=1", "ep=2,zero=3"]), (4, ["ep=2", "ep=2,zero=1", "ep=2,zero=3", "ep=2,tp=2"])],
)
def test_a_stack_of_experts_is_put_together_from_its_ranks(ranks, layouts):
    task = PreconditionedMixture()
    wanted = expected(task, 2)
    runs = on_ranks(ranks, lambda: [run_engine(task, layout=each, steps=2, **RECIPE)[0] for each in layouts])
    for layout, found in zip(layouts, runs[0], strict=True):
        # The model's norms and routers compute in float32.
        assert difference(found, wanted) < 1e-7, layout


class Unused(Branches):
    def optimizer(self, model):
        named = {name: each for name, each in model.named_parameters() if each.requires_grad}
        matrices = [named.pop(name) for name in list(named) if named[name].ndim == 2]
        return [Shampoo(matrices), torch.optim.SGD(named.values(), 0.1, 0.9)]


class DenseUnused(DenseBranches):
    optimizer = Unused.optimizer


class StartsWithState(Shampoo):
    """Its constructor notes how to treat each parameter, and keeps its first values."""

    def __init__(self, parameters):
        super().__init__(parameters)
        for each in self.param_groups[0]["params"]:
            self.state[each].update(is_matrix=each.ndim == 2, first=each.detach().clone())

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            size = each.grad.norm() + state["first"].norm() if state["is_matrix"] else 1
            each.sub_((each.grad + each - state["first"]) * getattr(each, "factor", 0.1) / size)


class WithFirstState(Split):
    def optimizer(self, model):
        model[1].up.weight.factor = 0.3
        return StartsWithState(model.parameters())


class Partly(Split):
    def optimizer(self, model):
        def clamp(optimizer, *_):
            for each in optimizer.param_groups[0]["params"]:
                each.data.clamp_(-0.3, 0.3)

        (optimizer := Shampoo(model[1].parameters())).register_step_post_hook(clamp)
        return optimizer

    @staticmethod
    def after_step(model, optimizer, step):
        model[1].up.weight.data.mul_(0.9)
        if step == 1:
            optimizer.add_param_group({"params": list(model[2].parameters()), "lr": 0.02})
        if step == 2:
            optimizer.state.pop(model[1].down.weight, None)


def with_callback(task, layout):
    with oarlock.Engine(task, layout=layout, steps=3, **RECIPE) as engine:
        for batch in engine.batches():
            task.after_step(engine.model, engine.optimizer, engine.step(batch).step)
        return weights_of(engine)


def test_unused_parameters_first_states_hooks_and_changes_between_steps_are_a_plain_loops():
    def work():
        return [
            run_engine(Unused(), layout="zero=3", steps=4, **RECIPE)[0],
            *(run_engine(WithFirstState(), layout=each, steps=3, **RECIPE)[0] for each in ("zero=3", "tp=2")),
            *(with_callback(Partly(), each) for each in ("zero=2", "tp=2")),
        ]

    changed = expected(Partly(), 3, after_step=Partly.after_step)
    wanted = [expected(DenseUnused(), 4), *[expected(WithFirstState(), 3)] * 2, changed, changed]
    for place, pair in enumerate(zip(on_ranks(2, work)[0], wanted, strict=True)):
        assert_equal(*pair, place)


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy", [pytest.param(mesh.CPU_POLICY, marks=pytest.mark.long), mesh.GPU_POLICY], ids=["cpu", "gpu"]
)
def test_the_average_is_right_also_under_offloading_and_through_a_resume(policy, monkeypatch):
    monkeypatch.setattr(mesh, "policy_for", lambda _: policy)
    runs = [
        {"layout": "zero=3", "offload": "parameters"},
        {"layout": "tp=2", "offload": "optimizer"},
        {"layout": "zero=2"},
    ]

    def go_on(step, options):
        options |= {"shared_memory": policy is mesh.CPU_POLICY}
        options |= {"output_dir": "run", "resume": step > 1, "steps": 2 * step, "ema": 0.7}
        with oarlock.Engine(Split(), **options, **RECIPE) as engine:
            for batch in engine.batches():
                engine.step(batch)
                engine.evaluate()
            engine.save()
            return weights_of(engine)

    average = {}

    def follow(model, *_):
        for key, each in model.state_dict().items():
            average[key] = 0.7 * average.get(key, each) + 0.3 * each

    expected(Split(), 2 * len(runs), after_step=follow)
    assert_equal(on_ranks(2, lambda: [go_on(*each) for each in enumerate(runs, 1)][-1])[0], average)


def test_each_tensor_has_its_state_on_one_rank_and_its_whole_values_nowhere_between_steps(monkeypatch):
    monkeypatch.setattr(owners, "EXCHANGE_BYTES", 1024)

    def work():
        with oarlock.Engine(
            Split(), layout="zero=3", precision="fp16", loss_scale=2**30, batch_size=6
        ) as engine:
            shards, sizes = engine._trainer.optimizers.shards, []
            group = shards.owners._group
            exchange = group.all_to_all

            def counted(sent, received):
                sizes.extend(sum(each.nbytes for each in side) for side in (sent, received))
                exchange(sent, received)

            group.all_to_all = counted
            batch = next(engine.batches())
            assert engine.step(batch).skipped and not sizes and not engine.optimizer.state
            engine._trainer.state.loss_scale = 8
            assert not engine.step(batch).skipped
            held = [each for each in engine.optimizer.param_groups[0]["params"] if each.ndim == 2]
            assert all(each.untyped_storage().nbytes() == 4 and each.grad is None for each in held)
            named = {
                name: each for name, each in engine.model.named_parameters() if name in shards.owners.owner
            }
            return [name for name in named if named[name] in engine.optimizer.state], max(sizes), sum(sizes)

    (first, largest, moved), (second, *_) = on_ranks(2, work)
    # In half precision, the blocks' vectors are not sharded.
    named = Split().model().named_parameters()
    parameters = {name: each for name, each in named if each.ndim == 2 or name in ("0.bias", "4.bias")}
    assert sorted(first + second) == sorted(parameters) and largest <= 1024
    # Half of each weight and gradient goes to its owner, and half of the weight comes back.
    assert moved == 3 * sum(each.nbytes for each in parameters.values()) // 2


def test_an_element_wise_optimizer_has_no_owners_and_a_later_group_that_needs_some_is_refused():
    class Mixed(torch.optim.SGD):
        def step(self):
            for group in (group for group in self.param_groups if group.get("normalised")):
                for each in group["params"]:
                    each.grad /= each.grad.norm()
            super().step()

    class Task(Split):
        def optimizer(self, model):
            return Mixed(model[1].parameters(), 0.1)

    def work():
        with oarlock.Engine(Task(), layout="zero=3", **RECIPE) as engine:
            shards = engine._trainer.optimizers.shards
            assert shards.owners is None and shards.optimized is shards.trainable
            engine.optimizer.add_param_group({"params": [engine.model[2].up.weight], "normalised": True})
            engine.step(next(engine.batches()))

    with pytest.raises(oarlock.BadInput, match=r"Mixed must get 2\.up\.weight in optimizer\(\)"):
        on_ranks(2, work)


@pytest.mark.unit
@pytest.mark.parametrize(("ranks", "most"), [(2, 1.001), (8, 1.001), (12, 1.02), (32, 1.001), (64, 1.06)])
def test_the_owners_of_an_8b_llamas_matrices_have_even_loads(ranks, most):
    layer = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)]
    shapes, muon = dict(enumerate(layer * 32)), torch.optim.Muon([torch.zeros(1, 1)])
    costs = {name: update_cost(muon, shape) for name, shape in shapes.items()}
    loads = Counter()
    for name, rank in owners.assign(
        [costs], {name: math.prod(shapes[name]) for name in shapes}, ranks
    ).items():
        loads[rank] += costs[name]
    assert max(loads.values()) * ranks / sum(costs.values()) < most


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda each: each.data.mul_(2), "a callback failed.*only this rank's shard"),
        (lambda each: setattr(each, "data", each.data * 2), "changed through the optimizer's param_groups"),
    ],
)
def test_a_change_to_an_owners_weight_between_steps_is_refused(change, message):
    def callback(engine, _):
        for each in engine.optimizer.param_groups[0]["params"]:
            change(each)

    with pytest.raises(oarlock.BadInput, match=message):
        oarlock.train(Split(), layout="zero=3", nproc=2, callbacks=[callback], **RECIPE)


class OnlyForSome(torch.optim.SGD):
    def __init__(self, parameters, applies):
        super().__init__(parameters, 0.1)
        self.applies = applies

    def step(self):
        for each in filter(self.applies, self.param_groups[0]["params"]):
            each.grad -= each.grad.mean()
        torch.optim.SGD.step(self)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("applies", "wanted"),
    [
        (lambda each: min(each.shape) >= 128, Granularity.TENSOR),
        (lambda each: each.ndim == 4, Granularity.TENSOR),
        (lambda each: each.ndim == 1, Granularity.TENSOR),
        (lambda each: each.ndim == 3, Granularity.ELEMENT),
    ],
)
def test_an_optimizer_that_needs_only_some_shapes_whole_is_found_out(applies, wanted):
    optimizer = OnlyForSome([torch.zeros(shape) for shape in [(2,), (2, 2), (2, 2, 2, 2)]], applies)
    assert granularity(optimizer, optimizer.param_groups[0]) is wanted


TIMM = ["adafactor", "adafactorbv", "adamp", "sgdp", "lamb", "lars", "novograd", "muon", "adamuon", "cadamw"]


class FromTimm(Split):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def optimizer(self, model):
        from timm.optim import create_optimizer_v2

        options = {"lamb": {"max_grad_norm": None}, "adafactorbv": {"min_dim_size_to_factor": 8}}.get(
            self.name, {}
        )
        return create_optimizer_v2(model, self.name, 0.01, 0.1, **options)


@pytest.mark.long
@pytest.mark.parametrize("name", TIMM)
def test_timms_optimizers_are_a_plain_loops_through_a_resume(name):
    wanted = expected(FromTimm(name), 4)

    def work():
        with oarlock.Engine(FromTimm(name), layout="zero=3", output_dir="run", steps=2, **RECIPE) as engine:
            for batch in engine.batches():
                engine.step(batch)
            engine.save()
        return run_engine(FromTimm(name), layout="tp=2", output_dir="run", resume=True, steps=4, **RECIPE)[0]

    assert_equal(on_ranks(2, work)[0], wanted)

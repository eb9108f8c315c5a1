"""Habits of real models, optimizers and callbacks, each on one small network. A docstring is its row in the manual."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import oarlock

WIDTH = 8
HABITS = {}


VARIANT = set()
"""What a column adds to every habit: "experts" in each block, or an optimizer that needs "whole tensors"."""


class Mixture(nn.Module):
    def __init__(self):
        from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

        super().__init__()
        sizes = {
            "hidden_size": WIDTH,
            "intermediate_size": 4,
            "num_local_experts": 3,
            "num_attention_heads": 1,
        }
        self.router = nn.Linear(WIDTH, 3)
        self.experts = MixtralExperts(MixtralConfig(**sizes, experts_implementation="eager"))
        for weight in self.experts.parameters():
            nn.init.normal_(weight, std=0.2)

    def forward(self, x):
        weights, choices = self.router(x).softmax(-1).topk(2)
        return self.experts(x, choices, weights)


class Normalised(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for each in (
            each for group in self.param_groups for each in group["params"] if each.grad is not None
        ):
            each.grad = each.grad / (1 + each.grad.norm())
        torch.optim.SGD.step(self)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.up, self.down = nn.Identity(), nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)
        self.mixture = Mixture() if "experts" in VARIANT else None

    def forward(self, x):
        x = x + self.mixture(x) if self.mixture else x
        return x + self.down(torch.tanh(self.up(self.before(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, WIDTH)
        self.layers = nn.ModuleList([Block(), Block(), Block()])
        self.last = nn.Linear(WIDTH, 12)

    def run(self, layer, x):
        return layer(x)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = self.run(layer, x)
        return self.last(x)


class Habit(oarlock.Task):
    in_order = False
    """Its result depends on the micro-batches in a plain loop too, so a loop that accumulates is also a reference."""
    net = Net
    callback = None

    def __init_subclass__(cls):
        if cls.__doc__:
            HABITS[cls.__name__] = cls

    def model(self):
        self.built = self.net().double()
        self.change(self.built)
        return self.built.double()

    def change(self, model):
        if layer := getattr(self, "layer", None):
            model.layers[1].before = layer()

    def dataset(self, split):
        count, generator = 20 if split == "train" else 8, torch.Generator().manual_seed(len(split))
        inputs, targets = torch.randn(count, 18, generator=generator, dtype=torch.float64).split([6, 12], 1)
        labels = torch.randint(3, (count, 4), generator=generator)
        labels[torch.rand(count, 4, generator=generator) < 0.4] = -100
        labels[4:8] = -100
        return TensorDataset(inputs, targets, labels)

    def loss(self, output, batch):
        return F.mse_loss(output, batch[1])

    def optimizer(self, model):
        kind = Normalised if "whole tensors" in VARIANT else torch.optim.SGD
        return kind([each for each in model.parameters() if each.requires_grad], 0.1, 0.9)

    def splits(self, model):
        return oarlock.Splits(["layers.*"], {"layers.*.up": "column", "layers.*.down": "row"})


class Folding(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.weight.requires_grad_(False)
        self.change, self.is_folded = nn.Parameter(torch.randn(WIDTH, WIDTH) / 9), False

    def train(self, mode=True):
        if self.is_folded == mode:
            self.weight.data += self.change.data * (-1 if mode else 1)
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.is_folded else x @ self.change.T)


class FoldsInEval(Habit):
    """`eval()` folds an adapter into its weight (loralib)"""

    layer = Folding


class FrozenBackbone(Habit):
    """`model.eval(); model.head.train()`"""

    def change(self, model):
        model.layers[1].before = nn.BatchNorm1d(WIDTH)
        self.train(model)

    def train(self, model):
        model.eval()
        model.last.train()


class Averaging(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "is_training": True})

    def switch(self, mode):
        for group in self.param_groups:
            for each in group["params"]:
                if group["is_training"] != mode and "other" in self.state[each]:
                    other = self.state[each]["other"].clone()
                    self.state[each]["other"].copy_(each.data)
                    each.data.copy_(other)
            group["is_training"] = mode

    def train(self):
        self.switch(True)

    def eval(self):
        self.switch(False)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            assert group["is_training"]
            for each in group["params"]:
                self.state[each].setdefault("other", each.clone()).lerp_(
                    each.sub_(each.grad * group["lr"]), 0.3
                )


class ScheduleFree(Habit):
    """An optimizer with `train()` and `eval()` (schedule-free)"""

    def optimizer(self, model):
        return Averaging(model.parameters())


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = Net()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def follow(self, slow, fast):
        slow.lerp_(fast, 0.4)

    def forward(self, x):
        with torch.no_grad():
            for pair in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                if self.training:
                    self.follow(*pair)
            target = self.teacher(x)
        return self.student(x) - target / 2


class Teacher(Habit):
    """`forward` moves a frozen teacher towards its student"""

    net, in_order = Distilled, True

    def splits(self, model):
        return oarlock.Splits(["*.layers.*"], {"*.layers.*.up": "column", "*.layers.*.down": "row"})


class Assigned(Distilled):
    def follow(self, slow, fast):
        slow.data = 0.6 * slow.data + 0.4 * fast.data


class TeacherByData(Teacher):
    """The same by assigning `.data` (MoCo)"""

    net = Assigned


class Constrained(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        self.weight.data.copy_(self.weight.data.renorm(2, 0, 0.5))
        return super().forward(x)


class MaxNorm(Habit):
    """`forward` constrains its own weight (EEGNet)"""

    layer = Constrained


class FromData(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(WIDTH))
        self.register_buffer("is_set", torch.tensor(False))

    def forward(self, x):
        if not self.is_set:
            self.shift.data.copy_(-x.mean(0))
            self.is_set.fill_(True)
        return x + self.shift


class ActNorm(Habit):
    """Weights are set from the first batch (ActNorm)"""

    layer, in_order = FromData, True


class Lookup(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(40, WIDTH, **options)

    def forward(self, x):
        # The first of them are looked up, and get a gradient of zero.
        ids = (x[:, 0] * 9).long() % 40
        return F.pad(x, (0, 2)) + self.table(ids) * (x[:, 1:2] > -0.5)


class EmbeddingMaxNorm(Habit):
    """`nn.Embedding(max_norm=...)`"""

    tolerance = 1e-6  # It divides by the norm plus 1e-7, each time.

    def change(self, model):
        model.first = Lookup(max_norm=1.0)


class Stateful(nn.Module):
    """Keeps buffers, and uses them after validation has begun, or as `update` does."""

    def __init__(self, **buffers):
        super().__init__()
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x):
        shift = self.shift()
        if self.training:
            with torch.no_grad():
                self.update(x.detach())
        return x + shift

    def shift(self):
        return 0


class Ring(Stateful):
    def __init__(self):
        super().__init__(rows=torch.zeros(12, WIDTH), position=torch.tensor(0))

    def shift(self):
        return self.rows.mean(0)

    def update(self, x):
        self.rows[(self.position + torch.arange(len(x))) % 12] = x
        self.position.add_(len(x)).remainder_(12)


class Queue(Habit):
    """A queue of recent samples in a buffer"""

    layer, in_order = Ring, True


class Shifted(Ring):
    def update(self, x):
        self.rows = torch.cat([oarlock.comm.all_gather(x), self.rows])[:12].clone()


class GatheredQueue(Habit):
    """The same, from all ranks' samples (MoCo)"""

    layer, in_order = Shifted, True


class Tally(Stateful):
    def __init__(self):
        numbers = {"seen": torch.tensor(0), "positive": torch.zeros(WIDTH, dtype=torch.long)}
        super().__init__(**numbers, high=torch.full([WIDTH], -torch.inf), low=torch.tensor(torch.inf))

    def update(self, x):
        self.seen += len(x)
        self.positive += (x > 0).sum(0)
        self.high.copy_(torch.maximum(self.high, x.amax(0)))
        self.low = torch.min(self.low, x.min())


class Counters(Habit):
    """Buffers that count, or keep extremes"""

    layer = Tally


class ReducedTally(Stateful):
    def __init__(self):
        super().__init__(positive=torch.zeros(WIDTH))

    def update(self, x):
        self.positive += oarlock.comm.all_reduce((x > 0).sum(0))


class ReducedCounter(Habit):
    """A count that the model all-reduces itself"""

    layer = ReducedTally


class Centre(Stateful):
    def __init__(self):
        super().__init__(centre=torch.zeros(WIDTH), steps=torch.tensor(0))

    def shift(self):
        return -self.centre / (1 + self.steps)

    def update(self, x):
        self.centre += 0.3 * (x - self.centre).mean(0)
        self.steps += 1


class MovingAverage(Habit):
    """A buffer is a moving average of the batch's mean (DINO)"""

    layer = Centre


class Codes(Stateful):
    def __init__(self):
        super().__init__(codes=torch.randn(3, WIDTH), totals=torch.zeros(3, WIDTH), sizes=torch.ones(3))

    def shift(self):
        return self.codes.mean(0)

    def update(self, x):
        nearest = F.one_hot(torch.cdist(x, self.codes).argmin(1), 3).double()
        self.sizes.data.mul_(0.8).add_(nearest.sum(0), alpha=0.2)
        self.totals.data.mul_(0.8).add_(nearest.T @ x, alpha=0.2)
        self.codes.data.copy_(self.totals / self.sizes[:, None])


class Codebook(Habit):
    """A codebook from moving averages of sums (VQ-VAE)"""

    layer, in_order = Codes, True


class Welford(Stateful):
    def __init__(self):
        super().__init__(mean=torch.zeros(WIDTH), count=torch.tensor(1.0))

    def update(self, x):
        self.count += len(x)
        self.mean += (x.mean(0) - self.mean) * len(x) / self.count


class RunningMean(Habit):
    """A mean of all samples so far"""

    layer = Welford


class Observed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("high", torch.tensor([]))

    def forward(self, x):
        if self.training:
            high = x.detach().amax(0)
            high = torch.maximum(high, self.high) if self.high.numel() else high
            self.high.resize_(high.shape).copy_(high)
        return x


class Observer(Habit):
    """A buffer takes its shape from the first batch (quantisation)"""

    layer = Observed


class SpectralNorm(Habit):
    """`spectral_norm`"""

    def layer(self):
        return parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH).double(), n_power_iterations=1)


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.shift = 0, None
        self.register_buffer("scale", torch.tensor(1.0), persistent=False)

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.scale.mul_(0.9)
            self.shift = torch.ones(WIDTH) if self.shift is None else self.shift / 2
        return x * self.scale.clone() + 1 / (1 + self.calls) + (0 if self.shift is None else self.shift)


class PlainCounter(Habit):
    """State in a plain attribute, or a buffer that is not persistent"""

    layer, in_order = Annealed, True


class Tracked(Stateful):
    def __init__(self):
        super().__init__(signs=torch.zeros(WIDTH))

    def forward(self, x):
        x = x.clone()
        if x.requires_grad:
            x.register_hook(lambda gradient: self.note(gradient))
        return x

    def note(self, gradient):
        self.signs += gradient.sign().sum(0)


class BufferInBackward(Habit):
    """A hook keeps statistics of gradients in a buffer"""

    layer = Tracked


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)

    def forward(self, x):
        if self.centre is None:
            self.centre = torch.ones_like(x[0].detach())
        return x - self.centre


class LateBuffer(Habit):
    """A persistent buffer first gets a value in `forward`"""

    layer = Lazy


class GradientHooks(Habit):
    """Hooks on parameters mask or clip their gradients"""

    def change(self, model):
        mask = torch.rand(12, WIDTH) > 0.5
        model.layers[0].up.weight.register_hook(lambda gradient: gradient * mask)
        model.first.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        model.layers[2].down.weight.register_hook(lambda gradient: gradient / (1 + 9 * gradient.norm()))


class AccumulateHook(Habit):
    """`register_post_accumulate_grad_hook`"""

    def change(self, model):
        def centre(parameter):
            parameter.grad -= parameter.grad.mean()

        model.layers[0].up.weight.register_post_accumulate_grad_hook(centre)


class ModuleHooks(Habit):
    """Forward and backward hooks on modules"""

    def change(self, model):
        model.layers[0].register_forward_hook(lambda module, inputs, output: output.tanh())
        model.layers[1].down.register_forward_hook(lambda module, inputs, output: output.sin())
        model.layers[2].register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-0.005, 0.005)


class Rounding(nn.Module):
    def forward(self, x):
        return StraightThrough.apply(x)


class ClampsInBackward(Habit):
    """An `autograd.Function` clamps its gradient (straight-through estimators)"""

    layer = Rounding


class Reentrant(Net):
    def run(self, layer, x):
        for _ in range(2):
            x = checkpoint(layer, x, use_reentrant=True) if self.training else layer(x)
        return x


class ReentrantTwice(Habit):
    """A block runs twice under reentrant `checkpoint`"""

    net = Reentrant


class Twice(Habit):
    """The model is called twice in a step"""

    def forward(self, model, batch):
        return model(batch[0]) - model(-batch[0])


class GradientPenalty(Habit):
    """A penalty on the input's gradient (WGAN-GP)"""

    def forward(self, model, batch):
        with torch.enable_grad():
            inputs = batch[0].detach().requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return model(batch[0]) * slope.norm(dim=1, keepdim=True)


class Adversarial(Habit):
    """Inputs are perturbed along their gradient (FGSM)"""

    def forward(self, model, batch):
        with torch.enable_grad():
            inputs = batch[0].detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.loss(model(inputs), batch), inputs)
        return model(batch[0] + 0.1 * slope.sign())


class OwnBackward(Habit):
    """The task calls `backward()` on a term itself"""

    def forward(self, model, batch):
        if torch.is_grad_enabled():
            model(-batch[0]).square().mean().backward()
        return model(batch[0])


class Penalty(Habit):
    """The loss has a penalty on all weights"""

    def loss(self, output, batch):
        return super().loss(output, batch) + sum(
            each.abs().sum() / each.numel() for each in self.built.parameters()
        )


class KeptReference(Habit):
    """The same, on a list of them that `model()` kept"""

    def change(self, model):
        self.weights = [each.up.weight for each in model.layers]

    def loss(self, output, batch):
        return super().loss(output, batch) + sum(each.norm() for each in self.weights) / 9


class Reading(Net):
    def forward(self, x):
        return super().forward(x + self.layers[2].down.bias[:6]) * self.layers[0].down.bias.sum()


class LossCallsModel(Habit):
    """The loss calls the model again, with a weight that the task anneals"""

    calls = 0

    def loss(self, output, batch):
        with torch.no_grad():
            target = self.built(-batch[0])
        return super().loss(output - target * self.calls / 9, batch)

    def callback(self, model, optimizer, step):
        self.calls += 1


class ReadElsewhere(Habit):
    """`forward` reads a block's weights outside that block"""

    net = Reading


class Tied(Habit):
    """Two blocks share a weight"""

    def change(self, model):
        model.layers[2].up.weight = model.layers[0].up.weight


class WeightNorm(Habit):
    """`weight_norm`, old or new"""

    def change(self, model):
        nn.utils.weight_norm(model.layers[0].down)
        parametrizations.weight_norm(model.layers[2].up)


class Pruned(Habit):
    """`torch.nn.utils.prune`"""

    def change(self, model):
        prune.l1_unstructured(model.layers[1].up, "weight", 0.5)


class Dropping(Net):
    layerdrop = 0.5

    def __init__(self):
        super().__init__()
        self.layerdrop = 0.5

    def forward(self, x):
        hidden = self.first(x)
        for number, layer in enumerate(self.layers):
            if (is_kept := x[:, number : number + 1] > 1).any():
                hidden = torch.where(is_kept, layer(hidden), hidden)
        return self.last(hidden)


class LayerDrop(Habit):
    """Micro-batches skip different blocks (LayerDrop)"""

    net = Dropping

    def splits(self, model):
        return oarlock.Splits(tensor=super().splits(model).tensor)


class MaskedLabels(Habit):
    """A scalar cross-entropy with ignored labels and class weights"""

    def loss(self, output, batch):
        weights = torch.tensor([1, 2, 5.0]).double()
        return 0.5 * F.cross_entropy(output.view(-1, 3), batch[2].flatten(), weights, label_smoothing=0)


class MaskedSum(Habit):
    """A scalar loss that divides by a mask's sum (MAE)"""

    def loss(self, output, batch):
        mask = batch[1] > 0.3
        return ((output - batch[1]).square() * mask).sum() / mask.sum()


class Selected(Habit):
    """A scalar mean over what a mask selects"""

    def loss(self, output, batch):
        return F.l1_loss(output[batch[1] > 0.3], batch[1][batch[1] > 0.3])


class Sparse(Habit):
    """`SparseAdam`, beside another optimizer"""

    clip_norm = None

    def change(self, model):
        model.first = Lookup(sparse=True)

    def optimizer(self, model):
        table, *others = model.parameters()
        return [torch.optim.SparseAdam([table], 0.05), torch.optim.SGD(others, 0.1)]


class LeftOut(Habit):
    """No optimizer holds some trainable parameters"""

    def optimizer(self, model):
        return torch.optim.SGD(model.layers.parameters(), 0.1, 0.9)


class StepHook(Habit):
    """A hook on the optimizer's step clamps the weights"""

    def optimizer(self, model):
        def clamp(optimizer, *_):
            for each in optimizer.param_groups[0]["params"]:
                each.data.clamp_(-0.25, 0.25)

        (optimizer := super().optimizer(model)).register_step_post_hook(clamp)
        return optimizer


class Counting(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.3})
        self.steps = 0

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
        super().load_state_dict(state)

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for each in group["params"]:
                each -= group["lr"] * each.grad / self.steps


class OwnStateDict(Habit):
    """An optimizer adds its own entries to `state_dict()`"""

    def optimizer(self, model):
        return Counting(model.parameters())


class Projected(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            if F.cosine_similarity(each.grad.flatten(), each.flatten(), 0).abs() < 1e-3 or each.norm() < 2:
                each.grad -= each * (each * each.grad).sum() / each.square().sum()
        super().step()


class RareBranch(Habit):
    """An optimizer uses a whole tensor only now and then (AdamP)"""

    def optimizer(self, model):
        return Projected(model.parameters(), 0.1)


class Orthogonalised(Habit):
    """An optimizer needs whole matrices (Muon), beside another"""

    clip_norm = None

    def optimizer(self, model):
        matrices, vectors = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
        return [torch.optim.Muon(matrices, 0.02), torch.optim.SGD(vectors, 0.1)]


class ClippingHook(Habit):
    """A hook before the optimizer's step clips by the norm"""

    def optimizer(self, model):
        def clip(optimizer, *_):
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)

        (optimizer := super().optimizer(model)).register_step_pre_hook(clip)
        return optimizer


class Closure(Habit):
    """An optimizer needs a closure (L-BFGS)"""

    def optimizer(self, model):
        return torch.optim.LBFGS(model.parameters())


class Restarts(Habit):
    """Chained schedulers, one of which cycles momentum"""

    def schedule(self, optimizer, total_steps):
        schedulers = torch.optim.lr_scheduler
        cyclic = schedulers.CyclicLR(optimizer, 0.01, 0.1, step_size_up=2)
        return schedulers.ChainedScheduler([cyclic, schedulers.ExponentialLR(optimizer, 0.8)])


class Unfreezing(Habit):
    """A callback adds a parameter group"""

    def optimizer(self, model):
        return torch.optim.SGD(model.last.parameters(), 0.1, 0.9)

    def callback(self, model, optimizer, step):
        if step == 2:
            model.zero_grad()
            optimizer.add_param_group({"params": list(model.layers.parameters()), "lr": 0.03})


class Freezing(Habit):
    """A callback freezes a block, and changes a layer's setting"""

    def layer(self):
        return nn.LeakyReLU()

    def callback(self, model, optimizer, step):
        if step == 2:
            model.layers[0].requires_grad_(False)
            model.layers[1].before.negative_slope = 0.7


class LateHook(Habit):
    """A callback registers a hook on a parameter"""

    def callback(self, model, optimizer, step):
        if step == 1:
            self.handle = model.layers[0].up.weight.register_hook(lambda gradient: gradient.sign() / 99)
        elif step == 3:
            self.handle.remove()


class Clamping(Habit):
    """A callback clamps the weights (WGAN)"""

    def callback(self, model, optimizer, step):
        for each in model.parameters():
            each.data.clamp_(-0.25, 0.25)
        model.last.weight.data = model.last.weight.data * 0.9


class Restarting(Habit):
    """A callback clears some of the optimizer's state (ReLoRA)"""

    def callback(self, model, optimizer, step):
        if step == 2:
            for each in model.layers.parameters():
                optimizer.state.pop(each, None)


class Projecting(Habit):
    """A callback normalises a weight (sparse autoencoders)"""

    def callback(self, model, optimizer, step):
        with torch.no_grad():
            model.layers[0].up.weight /= model.layers[0].up.weight.norm()


class FirstRankOnly(Habit):
    """A callback changes weights on one rank only"""

    def callback(self, model, optimizer, step):
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            model.first.weight.data.mul_(0.9)


class Replacing(Habit):
    """A callback replaces a `Parameter`"""

    def callback(self, model, optimizer, step):
        if step == 1:
            model.last.bias = nn.Parameter(torch.ones(12).double())

"""Each contender trains a workload on one rank, and calls `tick()` after every step."""

import contextlib
import io
import itertools
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import oarlock
from oarlock.comm import host

MICRO_BATCHES = 4
"""Of a pipeline's step."""


def joined(task):
    """This rank's device, once it is in the process group."""
    device = (
        torch.device("cpu") if task.device == "cpu" else torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    torch.manual_seed(0)
    return device


def run_steps(task, steps, tick, device, step, whole_batch=False):
    """With `whole_batch`, all ranks get the samples of all."""
    data, pin = task.dataset("train"), device.type == "cuda"
    if whole_batch:
        loader = DataLoader(data, task.per_rank * dist.get_world_size(), pin_memory=pin)
    else:
        loader = DataLoader(data, task.per_rank, sampler=DistributedSampler(data), pin_memory=pin)
    dist.barrier()
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        step([each.to(device, non_blocking=True) for each in batch])
        tick()
    dist.barrier()


def plain_step(task, model, optimizer, backward=torch.Tensor.backward):
    def step(batch):
        optimizer.zero_grad()
        backward(task.loss(model(batch[0]), batch))
        optimizer.step()

    return step


def _plain_loop(task, steps, tick, wrap, **optimizer_options):
    device = joined(task)
    model = wrap(task.model().to(device))
    optimizer = task.plain_optimizer(model.parameters(), **optimizer_options)
    run_steps(task, steps, tick, device, plain_step(task, model, optimizer))


def _mesh(task):
    return init_device_mesh(task.device, (dist.get_world_size(),))


def stock_ddp(task, steps, tick):
    _plain_loop(task, steps, tick, DistributedDataParallel)


def tuned_ddp(task, steps, tick):
    """With a fused optimizer, gradients as bucket views, and Oarlock's allocator settings."""
    host.keep_freed_memory()
    _plain_loop(
        task,
        steps,
        tick,
        lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
        fused=True,
    )


def ceiling(task, steps, tick):
    """Tuned processes that never communicate."""
    host.keep_freed_memory()
    _plain_loop(task, steps, tick, lambda model: model, fused=True)


def stock_fsdp2(task, steps, tick):
    def shard(model):
        mesh = _mesh(task)
        for block in task.blocks(model):
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    _plain_loop(task, steps, tick, shard)


def stock_tensor_parallel(task, steps, tick):
    """Of the GPT. The fused QKV's rows are taken to lie rank by rank, which first weights may as well."""
    device = joined(task)
    plan = {f"blocks.*.{name}": ColwiseParallel() for name in ("attention.qkv", "mlp.up")}
    plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ("attention.out", "mlp.down")}
    plan["tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["head"] = ColwiseParallel(output_layouts=Replicate())
    model = parallelize_module(task.model().to(device), _mesh(task), plan)
    model.head.weight = model.tokens.weight
    # An optimizer's group cannot mix both kinds.
    groups = [
        {"params": [each for each in model.parameters() if isinstance(each, DTensor) == is_split]}
        for is_split in (True, False)
    ]
    run_steps(
        task, steps, tick, device, plain_step(task, model, task.plain_optimizer(groups)), whole_batch=True
    )


class _Embeddings(nn.Module):
    def __init__(self, gpt):
        super().__init__()
        self.tokens, self.positions = gpt.tokens, gpt.positions

    def forward(self, ids):
        return self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))


def stock_pipeline(task, steps, tick):
    """Of the GPT, cut by hand, on the 1F1B schedule. The two ends sum the tied embedding's gradient."""
    # Importing this makes a tensor, after which no forked rank could ask for huge pages.
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    device = joined(task)
    gpt, rank, last = task.model().to(device), dist.get_rank(), dist.get_world_size() - 1
    first_block, end = (len(gpt.blocks) * place // (last + 1) for place in (rank, rank + 1))
    layers = (
        [_Embeddings(gpt)] * (rank == 0)
        + [*gpt.blocks[first_block:end]]
        + [gpt.norm, gpt.head] * (rank == last)
    )
    stage = PipelineStage(model := nn.Sequential(*layers), rank, last + 1, device)
    schedule = Schedule1F1B(stage, MICRO_BATCHES, lambda output, target: task.loss(output, (None, target)))
    optimizer, ends = task.plain_optimizer(model.parameters()), dist.new_group([0, last])

    def step(batch):
        optimizer.zero_grad()
        schedule.step(*batch[: rank == 0], target=batch[1] if rank == last else None, return_outputs=False)
        if rank in (0, last):
            dist.all_reduce(gpt.tokens.weight.grad, group=ends)
        optimizer.step()

    run_steps(task, steps, tick, device, step, whole_batch=True)


def ours(task, steps, tick, **settings):
    """The real training loop, with its reports, at its defaults."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        run = f"{scratch}/run"
        oarlock.train(
            task, steps=steps, device=task.device, output_dir=run, callbacks=[lambda *_: tick()], **settings
        )

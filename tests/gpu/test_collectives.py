"""The public collectives on a process group of the user's own."""

import os
from functools import partial

import torch
import torch.distributed as dist
from collectives import check_against_plain_pytorch
from gpu import shared_gpus
from harness import on_ranks

from oarlock import comm


def _on_a_rank(device):
    rank = int(os.environ["RANK"])
    own, both = ("nccl", "cpu:gloo,cuda:nccl") if device == "cuda" else ("gloo", "cpu:gloo")
    if device == "cuda":
        torch.cuda.set_device(shared_gpus.gpu_of(rank))
    dist.init_process_group(own)
    for group in (None, dist.new_group(backend="gloo"), dist.new_group(backend=both)):
        check_against_plain_pytorch(group, range(4))
        with torch.device(device):
            rows = torch.ones(rank, 2, requires_grad=True)
            for result in (
                comm.reduce_scatter(comm.all_gather(rows, group=group), rows=rank, group=group),
                comm.all_reduce(rows.sum(), "max", group=group),
                comm.all_reduce(rows.sum(), algorithm="ring", group=group),
                comm.broadcast(rows if rank else None, 1, group=group),
            ):
                assert result.device == rows.device
                result.sum().backward()
        assert (rows.grad == 8).all()
        assert comm.scatter_object([rows.detach()] * 2, 1, group=group).device == rows.device
    return rank


def test_tensors_stay_on_their_device_with_nccl_gloo_or_both(device):
    assert on_ranks(2, partial(_on_a_rank, device)) == [0, 1]

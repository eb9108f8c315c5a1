"""Fill the libraries' lazy caches once in the test process, so that each forked rank need not."""

import functools
import importlib.metadata
import socket
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore


def warm_up():
    # torch reads every package's metadata for each new group.
    importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)
    importlib.metadata.entry_points(group="torch.distributed.backends")
    socket.getaddrinfo("127.0.0.1", 0)
    # Autograd counts the devices once. After fake tensors it would find one, and start a thread that forbids forking.
    torch.ones((), requires_grad=True).backward()
    # A fake group starts no threads, which a fork would lose.
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    model = fully_shard(torch.nn.Linear(2, 2), mesh=dist.init_device_mesh("cpu", (2,)))
    model(torch.ones(2, 2)).sum().backward()
    torch.optim.AdamW(model.parameters()).step()
    dist.destroy_process_group()
    torch.empty(2, 2, device="meta").normal_().softmax(0) @ torch.ones(2, device="meta")
    if "transformers" in sys.modules:
        from language_models import hugging_face
        from transformers.conversion_mapping import get_model_conversion_mapping

        for family in ("gpt2", "llama"):
            get_model_conversion_mapping(hugging_face(family))

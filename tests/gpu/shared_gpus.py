"""Run more ranks than there are GPUs, still through NCCL. It tests results, and says nothing of speed.

NCCL takes a host's identity from NCCL_HOSTID, and checks for two ranks on one GPU only within a host. So each rank
gets an identity of its own, and the GPUs are dealt out in turn. With enough GPUs, nothing here has any effect.
"""

import os
import pickle
from functools import partial

import torch

from oarlock.comm import host
from oarlock.launch import local

_choose_device, _run = host.choose_device, local.run


def install(monkeypatch):
    """For the process that starts the ranks."""
    monkeypatch.setattr(host, "choose_device", choose_device)
    monkeypatch.setattr(local, "run", _run_sharing)


def too_few(ranks):
    return 0 < torch.cuda.device_count() < ranks


def gpu_of(rank):
    return torch.device("cuda", rank % torch.cuda.device_count())


def choose_device(asked, local_rank, local_size):
    if asked == "cuda" and too_few(local_size):
        return gpu_of(local_rank), None
    return _choose_device(asked, local_rank, local_size)


def nccl_variables(rank):
    # Between "hosts" NCCL uses the network, which must stay on this machine.
    return {"NCCL_HOSTID": f"oarlock-test-{rank}", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "=lo"}


def _run_sharing(work, nproc):
    # CPU ranks are forked, so a rehearsal would otherwise miss what cannot be sent to a spawned rank.
    pickle.dumps(work)
    return _run(partial(_rank_main, work) if too_few(nproc) else work, nproc)


def _rank_main(work):
    os.environ.update(nccl_variables(os.environ["RANK"]))
    host.choose_device = choose_device
    return work()

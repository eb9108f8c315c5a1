"""The start of a job on GPUs, with CUDA's answers simulated."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import oarlock
from oarlock import cli
from oarlock.comm import gpus, init
from oarlock.launch import forking

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040).\nPlease update"


def views(*ranks):
    """Each as its machine, a letter for each GPU that it sees, and its LOCAL_RANK."""
    return [gpus.View(machine, list(seen), local_rank) for machine, seen, local_rank in ranks]


@pytest.mark.unit
def test_each_rank_gets_a_gpu_of_its_own():
    for ranks, expected in {
        (("m", "ab", 0), ("m", "ab", 1), ("n", "cd", 0), ("n", "cd", 1)): "abcd",
        (("m", "ab", None), ("n", "cd", None), ("m", "ab", None)): "acb",
        (("m", "abcd", 3), ("m", "abcd", 2)): "dc",
        # Two pods that see all of their machine's GPUs, each with a torchrun.
        (("m", "abcd", 0), ("m", "abcd", 1), ("m", "abcd", 0), ("m", "abcd", 1)): "abcd",
        # Slurm gives each task its own.
        (("m", "a", 0), ("m", "b", 1)): "ab",
        (("m", "ab", None), ("m", "cd", None)): "ac",
        # Two launchers, the second with --device cuda:2.
        (("m", "abcd", 0), ("m", "abcd", 1), ("m", "cd", 0), ("m", "cd", 1)): "abcd",
    }.items():
        seen = views(*ranks)
        assert "".join(each.uuids[gpus.place(seen, rank)[0]] for rank, each in enumerate(seen)) == expected
    assert gpus.place(views(("m", "a", 0), ("m", "a", 1)), 0) == (0, 2)


@pytest.mark.unit
def test_a_rank_reports_its_gpus_from_the_first_that_it_may_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid="abc"[index]))
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert [gpus.view(asked)[1:] for asked in ("auto", "cuda:2", "cpu")] == [
        (list("abc"), 1),
        (["c"], 1),
        ([], 1),
    ]


@pytest.mark.unit
def test_nccls_failure_to_connect_comes_with_advice():
    def all_reduce(_):
        raise torch.distributed.DistBackendError("NCCL error: unhandled cuda error\ninvalid device ordinal")

    for seen, advice in [(("a", "b"), "--gpus-per-node"), (("ab", "ab"), "NCCL_DEBUG=INFO")]:
        with pytest.raises(oarlock.TrainingFailed, match=f"(?s)invalid device ordinal.*{advice}"):
            ranks = views(*(("m", each, None) for each in seen))
            gpus.connect(SimpleNamespace(all_reduce=all_reduce), torch.device("cpu"), ranks)


@pytest.mark.unit
def test_an_interface_in_nccls_files_is_left_alone_unless_the_flag_is_given(monkeypatch, tmp_path):
    def chosen(file, text, asked=None, **variables):
        Path(file).write_text(text)
        monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "GLOO_SOCKET_IFNAME": "eth0", **variables})
        init._use_interface(asked, "127.0.0.1")
        Path(file).unlink()
        return os.environ.get("NCCL_SOCKET_IFNAME")

    monkeypatch.setattr(gpus, "SITE_NCCL_FILE", Path("site"))
    told = "NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib\n"
    assert [chosen("site", told), chosen(".nccl.conf", told), chosen("own", told, NCCL_CONF_FILE="own")] == [
        None
    ] * 3
    assert [chosen("site", "#NCCL_SOCKET_IFNAME=ib\n"), chosen("site", told, "eth1")] == ["=eth0", "=eth1"]


def test_a_gpu_that_cuda_cannot_start_is_refused_with_the_drivers_reason(monkeypatch, capfd):
    def start():
        if os.environ.get("RANK") != "0":
            raise RuntimeError(OLD_DRIVER)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "init", start)
    with forking.start_method(None) as method:
        assert method == "fork"
    for words in ("train machines:Troubled", "doctor"):
        assert cli.run(words.split()) == 2
        printed = capfd.readouterr().err
        assert printed.count("too old (found version 11040)") == 1 and "--device cpu" in printed
        assert "Traceback" not in printed
    assert cli.run(["train", "machines:Troubled", "--steps=1", "--device=cpu"]) == 0

"""The variables of Slurm 22.05, Open MPI 4.1 and MPICH are as recorded from them. Kubeflow's follow its source."""

import os
import socket
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from federations import free_port
from harness import difference, final_weights
from machines import RECIPE, Launchers, Troubled, flags, wait_for

import oarlock
from oarlock.comm import host, init, network, schedulers, world
from oarlock.launch import launcher


def parsed(line):
    return dict(word.split("=", 1) for word in line.split())


def step(tasks, nodes=1, rank=0):
    return (
        f"SLURM_PROCID={rank} SLURM_NTASKS={tasks} SLURM_STEP_NUM_TASKS={tasks} SLURM_STEP_NUM_NODES={nodes} "
        "SLURM_STEP_NODELIST=a[07-09]-ib,b SLURM_JOB_ID=4 SLURM_STEP_ID=0 SLURM_TASK_PID=8146"
    )


HERE = ("127.0.0.1",)
OPEN_MPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE="
NUMBERED = "RANK=1 MASTER_ADDR=job-master-0 MASTER_PORT=23456 KUBERNETES_SERVICE_HOST=k WORLD_SIZE="
PET = "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=job-master-0 PET_MASTER_PORT=23456 PET_NPROC_PER_NODE="
ELASTIC = "PET_NNODES=2:3 PET_RDZV_ENDPOINT=job-worker-0:23456 PET_MAX_RESTARTS=5 PET_NPROC_PER_NODE=2"


@pytest.mark.unit
def test_the_innermost_launchers_variables_are_read():
    for line, expected in {
        "SLURM_PROCID=0 SLURM_NTASKS=8 ENVIRONMENT=BATCH": None,
        "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1": None,
        step(4, 4, 3): ("srun", 3, 4, True, ("a07-ib",)),
        f"{step(2, 1, 1)} PMI_RANK=1 PMI_SIZE=2": ("srun", 1, 2, False, HERE),
        f"{step(2)} RANK=5 WORLD_SIZE=8 KUBERNETES_SERVICE_HOST=k": None,
        f"{step(1)} PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2": ("mpirun", 1, 2, False, HERE),
        f"{step(2, 2)} PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=2": ("mpirun", 1, 4, False, ("a07-ib",)),
        "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=2": ("mpirun", 1, 4, False, ()),
        f"{OPEN_MPI}2": ("mpirun", 1, 2, False, HERE),
        f"{OPEN_MPI}1 OMPI_MCA_orte_hnp_uri=17.0;tcp://10.7.0.1,10.8.0.1:52845": (
            ("mpirun", 1, 2, True, ("10.7.0.1", "10.8.0.1"))
        ),
        f"{OPEN_MPI}1 {step(1)} SLURM_JOB_NODELIST=n[1-2]": ("mpirun", 1, 2, True, ("n1",)),
        f"{NUMBERED}2": ("Kubernetes", 1, 2, True, ()),
        f"{NUMBERED}16 {PET}8": ("Kubeflow", 1, 2, True, ("job-master-0",)),
        f"{NUMBERED}16 {PET}8 LOCAL_RANK=1": None,
        f"{PET}auto": ("Kubeflow", 1, 2, True, ("job-master-0",)),
        ELASTIC: ("Kubeflow", None, 3, True, ("job-worker-0",)),
        "PET_NNODES=1 PET_NPROC_PER_NODE=auto": None,
    }.items():
        slot = schedulers.slot(parsed(line))
        assert (
            slot and (slot.launcher, slot.rank, slot.size, slot.alone_on_host, slot.first_host)
        ) == expected, line
    for line, name in [("PET_NNODES=two", "PET_NNODES"), (f"{PET}8 PET_NODE_RANK=x", "PET_NODE_RANK")]:
        with pytest.raises(oarlock.BadInput, match=f"{name} should be"):
            schedulers.slot(parsed(line))


@pytest.mark.unit
@pytest.mark.parametrize(
    ("marks", "terminal", "own_group", "parent", "is_rank"),
    [
        pytest.param("SLURM_PTY_PORT=1", "/dev/pts/1", True, "[1.0]", False, id="typed into srun --pty bash"),
        pytest.param("SLURM_PTY_PORT=1", None, False, "[1.1]", True, id="srun in that shell"),
        pytest.param("SLURM_PTY_PORT=1", None, True, "[1.1]", True, id="srun timeout in that shell"),
        pytest.param("SLURM_PTY_PORT=1", "/dev/pts/1", False, "[1.0]", True, id="srun --pty oarlock"),
        pytest.param(
            "SLURM_PTY_PORT=1 ENVIRONMENT=BATCH", None, False, "[2.batch]", False, id="sbatch there"
        ),
        pytest.param("ENVIRONMENT=BATCH", None, False, "[2.0]", True, id="srun in a script"),
    ],
)
def test_a_shell_or_a_script_with_a_steps_variables_is_no_rank(
    marks, terminal, own_group, parent, is_rank, monkeypatch
):
    task = SimpleNamespace(
        pid=8146, terminal=lambda: terminal, ppid=lambda: 8140, cmdline=lambda: ["slurmstepd:", parent]
    )
    monkeypatch.setattr(psutil, "Process", lambda _: task)
    monkeypatch.setattr(os, "getpgid", lambda _: os.getpgrp() + own_group)
    assert bool(schedulers.slot(parsed(f"{step(4)} {marks}"))) == is_rank


@pytest.mark.unit
def test_of_a_hosts_addresses_the_one_on_a_shared_network_is_taken(monkeypatch):
    def nearest(own, interface=None):
        adapters = {
            name: [SimpleNamespace(family=socket.AF_INET, address=address, netmask="255.255.255.0")]
            for name, address in parsed(f"docker0=172.17.0.1 {own}").items()
        }
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: adapters)
        return network.nearest(["172.17.0.1", "192.0.2.1", "10.7.0.1", "10.8.0.1"], interface)

    assert nearest("eth0=10.7.0.2 ib0=10.8.0.2") == "10.7.0.1"
    assert nearest("eth0=10.7.0.2 ib0=10.8.0.2", "ib0") == "10.8.0.1"
    assert nearest("eth0=10.9.0.2") == "192.0.2.1"
    assert nearest("a=192.0.2.1 b=10.7.0.1 c=10.8.0.1") == "0.0.0.0"


@pytest.mark.unit
def test_cores_that_are_bound_to_a_rank_are_not_divided_again(monkeypatch):
    def threads(masks, quota=99):
        monkeypatch.setattr(host, "processors", lambda: masks[0])
        monkeypatch.setattr(host, "_quota", lambda: quota)
        host.share_cores(len(masks), None, host.cores_of_rank(masks))
        return chosen.pop()

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    bound = [range(8 * rank, 8 * rank + 8) for rank in range(8)]
    assert threads(bound) == 8 and threads(bound, quota=16) == 2
    assert threads([range(32)] * 2 + [range(32, 64)] * 2) == 16
    assert threads([range(9)] * 3) == 3 and threads([range(2)] * 3) == 1
    assert threads([range(128)] * 2) == 32


@pytest.mark.unit
def test_a_pod_starts_the_ranks_that_kubeflow_asks_for(monkeypatch):
    def ranks(line, **explicit):
        with monkeypatch.context() as patches:
            for name, value in parsed(line).items():
                patches.setenv(name, value)
            if not explicit.pop("engine", False):
                return launcher.planned_ranks(explicit)
            return oarlock.Engine(Troubled())

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert [ranks(f"{NUMBERED}2"), ranks(f"{NUMBERED}2", nproc=8), ranks(f"{NUMBERED}2 {PET}auto")] == [
        2,
        16,
        2,
    ]
    assert [ranks(f"{NUMBERED}16 {PET}8"), ranks(f"{PET}8", nproc=3), ranks(ELASTIC)] == [16, 6, 6]
    assert [ranks(f"{PET}auto"), ranks(f"{PET}auto", device="cpu")] == [8, 2]
    assert ranks(f"{NUMBERED}8 {PET}8 RANK=0 PET_NODE_RANK=0 PET_NNODES=1") == 8
    with pytest.raises(oarlock.BadInput, match="PET_NPROC_PER_NODE=many"):
        ranks(f"{PET}many")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(oarlock.BadInput, match="start this script by torchrun"):
        ranks(f"{PET}8", engine=True)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("WORLD_SIZE=two", "WORLD_SIZE should be a number"),
        ("RANK=first", "RANK should be a number"),
        ("RANK=2", "RANK is 2, .* from 0 to 1"),
        ("MASTER_PORT=http", "MASTER_PORT should be a number up to 65535"),
        ("MASTER_PORT=70000", "MASTER_PORT should be a number up to 65535"),
    ],
)
def test_a_rank_variable_that_cannot_work_is_refused_by_name(line, complaint, monkeypatch):
    for name, value in parsed(f"RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=0 {line}").items():
        monkeypatch.setenv(name, value)
    with pytest.raises(oarlock.BadInput, match=complaint):
        world.join("cpu", True, 1, init.InitConfig(timeout=1))


@pytest.mark.unit
def test_an_endpoint_with_an_impossible_port_is_refused():
    with pytest.raises(oarlock.BadInput, match="the port of localhost:70000 should be"):
        schedulers.split_endpoint("localhost:70000")


@pytest.fixture
def late_name(monkeypatch):
    """`localhost` resolves only once the file `published` exists."""
    lookup = socket.getaddrinfo

    def getaddrinfo(name, *args, **kwargs):
        if name == "localhost" and not Path("published").exists():
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return lookup("127.0.0.1" if name == "localhost" else name, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


@pytest.mark.unit
def test_a_name_that_never_resolves_is_refused_at_the_timeout(late_name, capsys):
    with pytest.raises(oarlock.BadInput, match="cannot find the address of localhost"):
        network.resolved("localhost", 0.05)
    assert capsys.readouterr().err.count("waiting up to 0.05 s") == 1


ONLY_PET = "PET_NNODES=2 PET_NODE_RANK={0} PET_MASTER_ADDR=localhost PET_MASTER_PORT={1} PET_NPROC_PER_NODE="
RANKED = "RANK={0} MASTER_ADDR=localhost MASTER_PORT={1} KUBERNETES_SERVICE_HOST=k WORLD_SIZE="
LONG = [pytest.mark.slow, pytest.mark.long]


@pytest.mark.parametrize(
    ("line", "words", "ranks"),
    [
        (f"{ONLY_PET}auto", [], 2),
        (f"{ONLY_PET}2 {RANKED}4", [], 4),
        pytest.param(f"{RANKED}2", ["--nproc=2"], 4, marks=LONG),
        pytest.param("PET_NNODES=2:2 PET_RDZV_ENDPOINT=localhost:{1} PET_MAX_RESTARTS=1", [], 2, marks=LONG),
    ],
)
def test_two_pods_train_one_model_though_the_masters_name_comes_late(line, words, ranks, late_name, request):
    request.addfinalizer((launchers := Launchers()).close)
    words, port = ["train", "machines:Troubled", "--output-dir=run", *flags(**RECIPE), *words], free_port()
    pods = [launchers.start("pods", *words, variables=parsed(line.format(pod, port))) for pod in (0, 1)]
    wait_for("pods", "the name localhost is unknown so far", 2), Path("published").touch()
    assert [launchers.ends(pod, 0) for pod in pods][-1].count(f"on {ranks} cpu ranks") == 1
    expected = oarlock.train(Troubled(), output_dir="alone", **RECIPE).output_dir
    assert difference(final_weights("run"), final_weights(expected)) < 1e-9

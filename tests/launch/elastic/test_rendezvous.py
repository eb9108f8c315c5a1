"""Several launchers on loopback: meeting, disagreeing, dying and coming back."""

import os
import random
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from federations import free_port, passes
from harness import difference, final_weights, lines, on_ranks, run_engine, wait_until
from hypothesis import given
from hypothesis import strategies as st
from machines import RECIPE, Troubled, flags, wait_for
from toys import Masked, plain_loop, sgd

import oarlock
from oarlock import cli
from oarlock.comm import host, network, world
from oarlock.comm.shm import hierarchical
from oarlock.launch import ssh

TRAIN = ["train", "machines:Troubled", "--output-dir=run", *flags(**RECIPE)]


def node(launchers, name, port, *more, **settings):
    return launchers.start(name, *TRAIN, *flags(rdzv_endpoint=f"127.0.0.1:{port}", **settings), *more)


def test_nodes_of_unequal_size_give_the_one_process_result(launchers, unbroken):
    port = free_port()
    second = node(launchers, "second", port, nnodes=2, node_rank=1, nproc=1)
    first = node(launchers, "first", port, nnodes=2, node_rank=0, nproc=2)
    assert "on 3 cpu ranks" in launchers.ends(first, 0) and not launchers.ends(second, 0)
    assert difference(final_weights("run"), unbroken) < 1e-9
    assert (
        "Finished" in Path("run/logs/rank-0.log").read_text()
        and "rank 2 of 3" in Path("run/logs/rank-2.log").read_text()
    )


@pytest.mark.slow
def test_a_newcomer_that_does_not_fit_is_sent_away_and_the_job_goes_on(launchers, unbroken, monkeypatch):
    monkeypatch.setattr("oarlock.launch.elastic.rendezvous.LAST_CALL_SECONDS", 0.1)
    port, settings = free_port(), {"nnodes": "1:2", "set": "trouble=gated"}
    Path("gate.hold-4").touch()
    first = node(launchers, "first", port, **settings)
    wait_until(lambda: passes("gate") == 4)
    assert "this node has --lr 0.5" in launchers.ends(
        node(launchers, "typo", port, "--lr=0.5", **settings), 2
    )
    other_model = launchers.start(
        "other",
        "train",
        "toys:Masked",
        *TRAIN[2:],
        "--resume",
        *flags(nnodes="1:2", rdzv_endpoint=f"127.0.0.1:{port}"),
    )
    wait_for("first", "a node has come"), first.join(0.3), Path("gate.hold-4").unlink()
    assert "different shapes" in launchers.ends(other_model, 2) and "continuing without" in launchers.ends(
        first, 0
    )
    assert difference(final_weights("run"), unbroken) < 1e-9


def test_ranks_must_agree_on_version_model_and_data(monkeypatch):
    def rank():
        return int(os.environ["RANK"])

    def other_version():
        monkeypatch.setattr("oarlock.comm.init.__version__", f"0.{rank()}")
        run_engine(Masked())

    for work, complaint in [
        (lambda: run_engine(Masked(), lr=rank()), "--lr is 0.0 on rank 0 and 1.0 on rank 1"),
        (lambda: run_engine(Masked(), shared_memory=bool(rank())), "disagree on --shared-memory"),
        (other_version, "run different versions"),
        (
            lambda: run_engine(Masked(blocks=2 + rank())),
            r"rank 0 has 4.weight as \[12, 8\], and rank 1 has 3.up",
        ),
        (lambda: run_engine(Masked(samples=20 + rank())), "have 20, 21 samples"),
    ]:
        with pytest.raises(oarlock.BadInput, match=complaint):
            on_ranks(2, work)


@pytest.mark.slow
def test_nodes_that_never_arrive_or_do_not_belong_are_named(launchers):
    port = free_port()
    here = [node(launchers, f"n{rank}", port, nnodes=4, node_rank=rank, join_timeout=3) for rank in (0, 2)]
    assert "--nnodes 3, and the job" in launchers.ends(
        node(launchers, "other", port, nnodes=3, node_rank=1), 2
    )
    assert "has --node-rank 2 already" in launchers.ends(
        node(launchers, "twin", port, nnodes=4, node_rank=2), 2
    )
    assert all("nodes 1, 3 did not arrive within 3 s" in launchers.ends(process, 1) for process in here)
    assert "no launcher answered" in launchers.ends(
        node(launchers, "late", port, nnodes=4, node_rank=1, join_timeout=0.3), 1
    )


def test_slurm_ranks_that_never_start_are_listed_with_what_was_read(launchers):
    variables = {
        "SLURM_NTASKS": "4",
        "SLURM_NODELIST": "localhost",
        "SLURM_JOB_ID": "7",
        "MASTER_PORT": str(free_port()),
    }
    started = [
        launchers.start(
            f"r{rank}", *TRAIN, "--join-timeout=1", variables=variables | {"SLURM_PROCID": str(rank)}
        )
        for rank in (0, 1)
    ]
    for process in started:
        printed = launchers.ends(process, 1)
        assert (
            "ranks 2, 3 did not arrive" in printed
            and "SLURM_NTASKS=4" in printed
            and "Traceback" not in printed
        )


@pytest.mark.unit
def test_the_interface_is_the_one_routed_to_the_rendezvous(monkeypatch):
    adapters = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ens5": "192.0.2.7"}
    monkeypatch.setattr(
        psutil,
        "net_if_addrs",
        lambda: {name: [SimpleNamespace(address=each)] for name, each in adapters.items()},
    )
    monkeypatch.setattr(network, "source_towards", {"192.0.2.1": "192.0.2.7"}.get)
    monkeypatch.setattr(socket, "socket", None)
    assert (network.interface_towards("192.0.2.1"), network.interface_towards("127.0.1.1")) == ("ens5", "lo")
    with pytest.raises(oarlock.BadInput, match="give --interface, one of lo, docker0, ens5"):
        network.interface_towards("198.51.100.1")


@pytest.mark.slow
def test_crashes_are_restarted_from_the_last_checkpoint_as_often_as_allowed(unbroken, capfd):
    settings = RECIPE | {"nproc": 2, "save_steps": 2, "set": {"trouble": "crashes"}}
    oarlock.train(Troubled, steps=1)
    result = oarlock.train(Troubled, max_restarts=2, **settings)
    assert (
        difference(final_weights(result.output_dir), unbroken) < 1e-9
        and result.output_dir.name == "troubled-2"
    )
    printed = capfd.readouterr()
    assert "rank 1 was killed by SIGKILL" in printed.err and "restart 2 of 2" in printed.err
    assert (
        printed.out.count("Resuming from") == 2
        and "not a number" in (result.output_dir / "logs/rank-1.log").read_text()
    )
    Path("crashes.passes").unlink()
    with pytest.raises(oarlock.TrainingFailed, match="not a number"):
        oarlock.train(Troubled, max_restarts=1, **settings)
    with pytest.raises(oarlock.BadInput, match="already holds a run"):
        oarlock.train(Troubled, max_restarts=1, output_dir=result.output_dir, **settings)


@pytest.mark.parametrize("victim", [2, pytest.param(0, marks=pytest.mark.slow)])
def test_an_elastic_job_shrinks_and_grows_and_ends_at_the_same_weights(
    launchers, unbroken, victim, monkeypatch
):
    monkeypatch.setattr("oarlock.launch.elastic.rendezvous.LAST_CALL_SECONDS", 1.0)
    port, settings = free_port(), {"nnodes": "2:3", "save_steps": 2, "set": "trouble=gated"}
    Path("gate.hold-5").touch(), Path("gate.hold-9").touch()
    nodes = [node(launchers, "all", port, node_rank=rank, **settings) for rank in range(3)]
    wait_until(lambda: passes("gate") == 5)
    nodes.pop(victim).kill()
    wait_until(lambda: passes("gate") == 9)
    nodes.append(node(launchers, "all", port, node_rank=victim, **settings))
    wait_for("all", "a node has come"), nodes[-1].join(0.3), Path("gate.hold-9").unlink()
    printed = [launchers.ends(process, 0) for process in nodes][-1]
    assert [line.split()[3] for line in printed.splitlines() if line.startswith("Training")] == [
        "3",
        "2",
        "3",
    ]
    assert difference(final_weights("run"), unbroken) < 1e-9
    assert [line["step"] for line in lines("run", "val")] == [4, 8, 12]


@pytest.mark.slow
def test_a_signal_to_one_node_saves_on_all_and_a_killed_node_ends_all(launchers):
    for end, code, text in [("terminate", 75, "saved at step 3"), ("kill", 1, "lost node 1")]:
        port, gate = free_port(), Path(f"gate.hold-{passes('gate') + 5}")
        gate.touch()
        first, second = (
            node(launchers, f"{end}{rank}", port, "--resume", nnodes=2, node_rank=rank, set="trouble=gated")
            for rank in (0, 1)
        )
        wait_until(lambda gate=gate: gate.name == f"gate.hold-{passes('gate')}")
        ranks = [*psutil.Process(first.pid).children(), *psutil.Process(second.pid).children()]
        getattr(second, end)(), first.join(0.5), gate.unlink()
        assert text in launchers.ends(first, code)
        wait_until(
            lambda ranks=ranks: not any(each.is_running() and each.status() != "zombie" for each in ranks)
        )


@pytest.mark.long
def test_ten_random_kills_end_at_the_unbroken_weights(launchers):
    recipe, generator = RECIPE | {"steps": 200, "save_steps": 3}, random.Random(0)
    # In the same layout: over so many steps, Adam and BatchNorm blow up the order of a sum.
    expected = final_weights(oarlock.train(Troubled(), nproc=3, layout="zero=3", **recipe).output_dir)
    job = launchers.start(
        "job", *TRAIN[:3], *flags(nproc=3, layout="zero=3", max_restarts=10, set="trouble=lags", **recipe)
    )
    for number in range(1, 11):
        wait_until(lambda: len(psutil.Process(job.pid).children()) == 3)
        job.join(generator.uniform(0, 1.2))
        generator.choice(psutil.Process(job.pid).children()).kill()
        wait_for("job", f"restart {number} of 10")
    assert launchers.ends(job, 0).count("Resuming from") > 1
    assert difference(final_weights("run"), expected) == 0


@pytest.mark.slow
def test_across_hosts_ranks_reduce_within_a_host_first(monkeypatch):
    monkeypatch.setattr(host, "identity", lambda: str(int(os.environ["RANK"]) % 2))
    monkeypatch.setattr(hierarchical, "LEAST_BYTES", 64)
    exact = {"precision": "fp64", "batch_size": 10, "shuffle": False, "lr": 0.1, "bucket_mb": 1e-3}

    def work():
        group, crossing = world.join("cpu", True, 60).everyone, []
        leaders_reduce = group._leaders.all_reduce
        group._leaders.all_reduce = lambda tensor: (
            crossing.append(group._leaders.size),
            leaders_reduce(tensor),
        )
        group.all_reduce(total := torch.full([100], 2.0**group.rank))
        assert total.tolist() == [31] * 100
        return crossing[0], [run_engine(Masked(), layout=f"zero={stage}", **exact)[0] for stage in (0, 1, 3)]

    results = on_ranks(5, work)
    assert [crossing for crossing, _ in results] == [2, 2, 1, 1, 1]
    assert all(difference(each, plain_loop(Masked(), 10, 1, sgd())[0]) < 1e-9 for each in results[0][1])


def test_a_folder_that_the_hosts_do_not_share_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr(host, "identity", lambda: os.environ["RANK"])
    monkeypatch.setattr("oarlock.training.consistency._FOLDER_TIMEOUT", 0.2)

    def work():
        Path(os.environ["RANK"]).mkdir(), os.chdir(os.environ["RANK"])
        oarlock.train(Masked(), output_dir="run")

    with pytest.raises(oarlock.BadInput, match="rank 1 cannot see what rank 0 writes"):
        on_ranks(2, work)


@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12), max_size=3
    )
)
def test_words_reach_the_remote_command_as_they_are(words):
    script = ssh.script_for(words, None)
    program = f"{shlex.quote(sys.executable)} -m oarlock"
    printed = subprocess.check_output(["sh", "-c", script.replace(program, "printf '%s\\0' first", 1)])
    assert printed.decode().split("\0")[1:-1] == words


@pytest.mark.unit
def test_a_host_file_may_have_comments_and_windows_line_ends():
    text = "# ours\r\nnode1 slots=8\r\n\r\n  me@node2\tslots = 4 max_slots=8 # old\r\n10.0.0.3\r\n"
    assert ssh.parse_host_file(text, "") == [
        ssh.RemoteHost("node1", 8),
        ssh.RemoteHost("me@node2", 4),
        ssh.RemoteHost("10.0.0.3"),
    ]


@pytest.mark.unit
def test_a_host_file_may_count_slots_as_mpich_does():
    assert ssh.parse_host_file("node1:8\nme@10.0.0.2:04 # old\nfd00::8\nfd00::9 slots=2", "") == [
        ssh.RemoteHost("node1", 8),
        ssh.RemoteHost("me@10.0.0.2", 4),
        ssh.RemoteHost("fd00::8"),
        ssh.RemoteHost("fd00::9", 2),
    ]
    for text, complaint in [
        ("a:0", "should be HOST"),
        ("a:many", "should be HOST"),
        ("a:" + "9" * 5000, "should be HOST"),
        ("a:2 slots=2", "gives slots twice"),
        ("a:2\na slots=2", "gives a twice"),
    ]:
        with pytest.raises(oarlock.BadInput, match=complaint):
            ssh.parse_host_file(text, "")


@pytest.mark.unit
def test_a_long_host_file_is_read_in_linear_time():
    text, started = "".join(f"node{number}\n" for number in range(20_000)), time.process_time()
    with pytest.raises(oarlock.BadInput, match="line 20001, gives node7 twice"):
        ssh.parse_host_file(text + "node7", "")
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--nnodes 2", "needs --rdzv-endpoint"),
        ("--nnodes 3:2 --rdzv-endpoint localhost", "N or MIN:MAX"),
        ("--nnodes 2 --node-rank 2 --rdzv-endpoint localhost", "counts from 0"),
        ("--nnodes 2 --rdzv-endpoint localhost:99999", "HOST:PORT"),
        ("--nproc 2 --interface nosuch0", "--interface nosuch0 is not on"),
        ("--rdzv-endpoint localhost:1", "needs --nnodes"),
        ("--interface lo", "needs several ranks"),
        ("--export TOKEN", "needs --hosts"),
        ("--hosts=-oProxyCommand=x", "is not one"),
        ("--hosts a:8", "takes names alone"),
        ("--hosts a --hostfile hosts", "exclude each other"),
        ("--hostfile absent", "cannot read the host file"),
        ("--hostfile hosts", "line 2, should be HOST or HOST slots=N"),
    ],
)
def test_bad_launch_settings_are_refused(words, complaint, capfd):
    Path("hosts").write_text("a\nb slots=many\n")
    assert cli.run(["train", "digits", *words.split()]) == 2
    assert complaint in capfd.readouterr().err

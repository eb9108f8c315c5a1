"""Hosts in network namespaces, reached by a real sshd, pdsh, mpirun and Slurm."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import hosts as rig
import pytest
import slurm
from federations import EXACT, Site, passes, plain_federation
from harness import difference, final_weights, wait_until
from machines import RECIPE, flags, log, wait_for

from oarlock import fed

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
OARLOCK = [sys.executable, "-m", "oarlock"]
TRAIN = [*OARLOCK, "train", "machines:Troubled", "--output-dir=run", "--device=cpu", *flags(**RECIPE)]


@pytest.fixture(autouse=True)
def tasks_on_the_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "tests"), str(ROOT / "src")]))
    for name in ("https_proxy", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def hosts(tmp_path):
    if not rig.available():
        pytest.skip("needs root, network namespaces, sshd, pdsh and mpirun")
    with rig.Hosts(3, tmp_path) as made:
        yield made


def start(name, command):
    with Path(f"{name}.log").open("a") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    process.name = name
    return process


def ends(process, code):
    assert process.wait(200) == code, log(process.name)
    return log(process.name)


def over_ssh(hosts, *words):
    return start("job", hosts.command(0, *words, f"--ssh-options=-F {hosts.ssh_config}"))


@pytest.mark.parametrize("shell", ["ssh", pytest.param("pdsh", marks=pytest.mark.long)])
def test_a_host_file_gives_the_one_process_result_with_text_and_variables_intact(
    hosts, unbroken, shell, monkeypatch
):
    note, folder = 'it\'s "$HOME" `id` 100%h; é *', Path("a folder's name").absolute()
    folder.mkdir(), monkeypatch.chdir(folder)
    monkeypatch.setenv("MY_TOKEN", "a b'c"), monkeypatch.setenv("UNNAMED", "stays here")
    Path("hosts.txt").write_text("host1 slots=2\nhost2 slots=1\n")
    job = over_ssh(
        hosts,
        *TRAIN,
        "--hostfile=hosts.txt",
        f"--remote-shell={shell}",
        "--export=MY_*",
        f"--set=note={note}",
        "--layout=zero=3",
    )
    assert ends(job, 0).count("3 cpu ranks (gloo on eth0, 2 hosts)") == 1
    assert difference(final_weights("run"), unbroken) < 1e-9
    assert Path("note-2").read_text() == f"{note}|a b'c|None"
    again = ends(over_ssh(hosts, *TRAIN, "--hosts=host1,host2", f"--remote-shell={shell}"), 2)
    assert again.count("already holds a run") == 1


@pytest.mark.long
def test_a_single_host_trains(hosts, unbroken):
    ends(over_ssh(hosts, *TRAIN, "--hosts=host1"), 0)
    assert difference(final_weights("run"), unbroken) < 1e-9


@pytest.mark.long
def test_an_unreachable_host_is_named_and_no_rank_outlives_the_launcher(hosts):
    assert "the command on 10.78.0.9 ended with exit status 255" in ends(
        over_ssh(hosts, *TRAIN, "--hosts=host1,10.78.0.9"), 1
    )
    for number, code in [(signal.SIGINT, 75), (signal.SIGKILL, -signal.SIGKILL)]:
        wait_until(lambda: not hosts.pids(1))
        (gate := Path(f"gate.hold-{passes('gate') + 3}")).touch()
        job = over_ssh(hosts, *TRAIN, "--hosts=host1,host2", "--set=trouble=gated", "--resume")
        wait_until(lambda gate=gate: gate.name == f"gate.hold-{passes('gate')}", 120)
        job.send_signal(number)
        if number == signal.SIGINT:
            wait_for("job", "finishing the step"), gate.unlink()
        assert "interrupted, and saved at step" in ends(job, code)
    wait_until(lambda: not (hosts.pids(0) or hosts.pids(1) or hosts.pids(2)))


@pytest.mark.long
def test_mpirun_across_hosts_gives_the_one_process_result(hosts, unbroken):
    assert "4 cpu ranks (gloo on eth0, 2 hosts)" in ends(
        start("job", hosts.command(0, *hosts.mpirun([0, 1], 2), "-x", "PYTHONPATH", *TRAIN)), 0
    )
    assert difference(final_weights("run"), unbroken) < 1e-9


def test_an_elastic_job_outlives_a_killed_node_and_a_cut_link(hosts, unbroken):
    def node(rank):
        words = flags(
            nnodes="2:3", rdzv_endpoint="host0", save_steps=2, timeout=30, set="trouble=gated", node_rank=rank
        )
        return start("all", hosts.command(rank, *TRAIN, *words))

    def reach(number):
        wait_until(lambda: passes("gate") == number, 120)
        return Path(f"gate.hold-{number}")

    for number in (3, 6, 12):
        Path(f"gate.hold-{number}").touch()
    nodes = [node(rank) for rank in range(3)]
    reach(3), hosts.kill_all(2), nodes.pop().wait()
    gate = reach(6)
    nodes.append(node(2))
    wait_for("all", "a node has come"), gate.unlink()
    gate = reach(12)
    hosts.cut(1), gate.unlink()
    wait_for("all", "lost node 1 (host1)"), hosts.mend(1)
    assert "lost node 2 (host2)" in ends(nodes[0], 0) and ends(nodes[2], 0)
    assert difference(final_weights("run"), unbroken) < 1e-9


@pytest.mark.long
def test_a_silo_of_two_nodes_in_a_federation(hosts):
    invites, task = fed.init("f", "a,b", host=hosts.addresses[0]), ["federations:Site", "--device=cpu"]
    recipe = [
        *flags(rounds=2, **{key: value for key, value in EXACT.items() if key != "shuffle"}),
        "--no-shuffle",
    ]
    started = [
        start("coordinator", hosts.command(0, *OARLOCK, "fed", "serve", "f", *task, *recipe)),
        start("b", hosts.command(0, *OARLOCK, "fed", "join", invites[1], *task, "--set=site=1")),
        over_ssh(
            hosts,
            *OARLOCK,
            "fed",
            "join",
            invites[0],
            *task,
            "--hosts=host1,host2",
            "--layout=zero=3",
            "--profile",
        ),
    ]
    assert "a has joined: 2 ranks" in [ends(process, 0) for process in reversed(started)][-1]
    assert difference(final_weights("f"), plain_federation([Site(0), Site(1)], 2)) < 1e-9


@pytest.mark.long
def test_doctor_measures_the_links_between_hosts(hosts):
    printed = ends(
        over_ssh(hosts, *OARLOCK, "doctor", "--hosts=host1,host2", "--device=cpu", "--output-dir=shared"), 0
    )
    assert all(printed.count(text) == 1 for text in ("host2: 1 rank", "Rank 0 to rank 1", "No problem found"))


@pytest.mark.skipif(not slurm.available(), reason="needs root, network namespaces and Slurm")
def test_the_sbatch_example_and_plain_srun_run_under_slurm(tmp_path, unbroken, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    with slurm.Slurm(tmp_path) as cluster:
        assert "on 3 cpu ranks" in ends(start("job", cluster.command("srun", "-n3", *TRAIN)), 0)
        assert difference(final_weights("run"), unbroken) < 1e-9
        one_node = [
            "--nodes=1",
            "--ntasks-per-node=2",
            "--cpus-per-task=1",
            "--gres=none",
            "--output=job.log",
            "--wait",
        ]
        ends(
            start(
                "job",
                cluster.command(
                    "sbatch",
                    *one_node,
                    ROOT / "examples/train.sbatch",
                    *TRAIN[4:5],
                    *TRAIN[6:],
                    "--output-dir=batch",
                ),
            ),
            0,
        )
    assert "on 2 cpu ranks" in log("job") and difference(final_weights("batch"), unbroken) < 1e-9


@pytest.mark.long
@pytest.mark.parametrize(("slots", "more"), [(2, []), (1, ["--nproc=2"])])
def test_open_mpi_finds_a_first_host_that_has_several_addresses(hosts, unbroken, slots, more):
    hosts.add_interface(0, "private", "10.76.0.1/24")
    mpirun = hosts.mpirun([0, 1], slots, interfaces="eth0,private")
    script = 'echo "$OMPI_MCA_orte_hnp_uri"; exec "$@"'
    printed = ends(
        start("job", hosts.command(0, *mpirun, "-x", "PYTHONPATH", "sh", "-c", script, "-", *TRAIN, *more)), 0
    )
    assert "tcp://10.77.0.1,10.76.0.1:" in printed and "4 cpu ranks (gloo on eth0, 2 hosts)" in printed
    assert difference(final_weights("run"), unbroken) < 1e-9


@pytest.fixture
def cluster(tmp_path, monkeypatch, request):
    if not slurm.available():
        pytest.skip("needs root, network namespaces and Slurm")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    with slurm.Slurm(tmp_path, binds=getattr(request, "param", False)) as made:
        yield made


MPICH = os.environ.get("OARLOCK_TEST_MPICH") or shutil.which("mpiexec.mpich")
needs_mpich = pytest.mark.skipif(not MPICH, reason="needs mpiexec.mpich, or its path in OARLOCK_TEST_MPICH")


@pytest.mark.long
@needs_mpich
def test_mpich_inside_a_slurm_job_trains_one_model(cluster, unbroken):
    printed = ends(start("job", cluster.command("salloc", "-n2", MPICH, "-n", 2, *TRAIN)), 0)
    assert printed.count("Training") == printed.count("on 2 cpu ranks") == 1
    assert difference(final_weights("run"), unbroken) < 1e-9


@pytest.mark.long
@needs_mpich
def test_mpich_trains_across_hosts_once_it_is_told_the_first(hosts, unbroken):
    Path("ssh").write_text(f'#!/bin/sh\nexec ssh -F {hosts.ssh_config} "$@"\n'), Path("ssh").chmod(0o755)
    Path("hosts.txt").write_text("".join(f"{address}:1\n" for address in hosts.addresses[:2]))
    job = hosts.command(
        0, MPICH, "-launcher-exec", Path("ssh").absolute(), "-f", "hosts.txt", "-n", 2, *TRAIN
    )
    assert "give --rdzv-endpoint HOST" in ends(start("job", job), 2)
    assert "2 cpu ranks (gloo on eth0, 2 hosts)" in ends(start("job", [*job, "--rdzv-endpoint=host0"]), 0)
    assert difference(final_weights("run"), unbroken) < 1e-9


@pytest.mark.long
def test_the_shell_of_srun_pty_is_no_rank_but_its_steps_are(cluster):
    def train(name):
        return shlex.join([*TRAIN[:5], f"--output-dir={name}", *TRAIN[6:]])

    def in_terminal(name, words, typed=""):
        command = [
            "script",
            "-qec",
            shlex.join(cluster.command("srun", "-n2", "--pty", *words)),
            f"{name}.log",
        ]
        subprocess.run(command, input=typed, text=True, stdout=subprocess.DEVNULL, timeout=200, check=True)

    typed = [
        f"{train('typed')} </dev/null >typed.log 2>&1",
        f"srun --overlap -n2 {train('step')} </dev/null >step.log 2>&1",
        f"sbatch -n2 --wait -o script.log --wrap {shlex.quote(train('script'))} </dev/null",
        "exit\n",
    ]
    in_terminal("shell", ["bash", "--norc"], "\n".join(typed))
    in_terminal("direct", shlex.split(train("direct")))
    for name, where in [("typed", "cpu in"), ("script", "cpu in"), ("step", "2 cpu"), ("direct", "2 cpu")]:
        assert f"Troubled on {where}" in log(name) and "Finished" in log(name), name


@pytest.mark.long
@pytest.mark.parametrize("cluster", [True], indirect=True)
def test_each_task_keeps_the_cores_that_slurm_has_bound_to_it(cluster):
    # A share of one core cannot be told from a share that was divided again, so each core counts eightfold.
    script = """if True:
        import os
        from oarlock.comm import host, world
        host.processors = lambda: [8 * core + each for core in os.sched_getaffinity(0) for each in range(8)]
        print(f"{len(os.sched_getaffinity(0))} gives {world.join('cpu', True, 60).cores}")"""
    bound = cluster.command("srun", "-n2", "--cpu-bind=map_cpu:0,1", sys.executable, "-c", script)
    assert ends(start("job", bound), 0).count("1 gives 8") == 2


@pytest.mark.long
def test_one_ranks_error_ends_a_step_of_srun(cluster):
    printed = ends(start("job", cluster.command("srun", "-n2", *TRAIN, "--set=trouble=raises")), 1)
    assert "not a number" in printed


@pytest.mark.long
@pytest.mark.parametrize("how", ["scancel torchrun", "limit torchrun", "limit srun", "example"])
def test_a_job_that_slurm_ends_is_saved(cluster, how):
    train = [*TRAIN[3:], "--set=trouble=lags", "--steps=100000"]
    train.remove(f"--steps={RECIPE['steps']}")
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m", "oarlock"]
    srun = ["-n1", "-c2", *torchrun] if "torchrun" in how else ["-n2", "--kill-on-bad-exit=1", "oarlock"]
    script = ["-n2", "--wrap", shlex.join(["srun", *srun, *train])]
    if how == "example":
        script = [
            "--nodes=1",
            "--ntasks-per-node=2",
            "-c1",
            "--gres=none",
            ROOT / "examples/train.sbatch",
            *train[1:],
        ]
    Path("job.log").touch()
    subprocess.run(cluster.command("sbatch", "--output=job.log", *script), check=True)
    wait_for("job", "step 10/")
    # With five minutes left, the example's own signal is due.
    limit = ["scontrol", "update", "job=1", f"TimeLimit={5 if how == 'example' else 1}"]
    subprocess.run(cluster.command(*(["scancel", 1] if "scancel" in how else limit)), check=True)
    wait_until(lambda: not subprocess.check_output(cluster.command("squeue", "-h")), 200)
    assert "interrupted, and saved at step" in log("job") and "stopped at once" not in log("job"), log("job")
    assert ("DUE TO TIME LIMIT" in log("job")) == ("limit" in how)
    assert list(Path("run/checkpoints").glob("step-*/checkpoint.json"))

"""Stalls are explained, and what is merely slow is left alone."""

import gc
import json
import os
import re
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from federations import free_port
from harness import on_ranks
from machines import RECIPE, Troubled, flags, log, wait_for

import oarlock
from oarlock import cli
from oarlock.checkpoint import save
from oarlock.comm import stalls, stats, watchdog, world
from oarlock.training.logging import profiler


def train(trouble, rank=1, **settings):
    return oarlock.train(Troubled(trouble, rank), **RECIPE | {"nproc": 3} | settings)


@pytest.mark.parametrize(
    ("trouble", "rank", "settings", "story"),
    [
        (
            "sleeps",
            2,
            {},
            r"wait for rank 2\n  rank 2: at .*machines.py, line \d+, in misbehave\n  ranks 0, 1: in",
        ),
        pytest.param(
            "sleeps",
            0,
            {"shared_memory": False, "layout": "zero=3"},
            "wait for rank 0",
            marks=pytest.mark.slow,
        ),
        pytest.param("freezes", 0, {}, r"wait for rank 0\n  rank 0: no answer", marks=pytest.mark.slow),
        (
            "lone collective",
            1,
            {},
            r"different collectives.*rank 1: in torch.distributed.all_reduce of \[3\], from .*misbehave",
        ),
    ],
)
@pytest.mark.slow
def test_a_stall_is_explained_early_and_stopped_at_the_timeout(
    trouble, rank, settings, story, capfd, monkeypatch
):
    monkeypatch.setattr(watchdog, "DEADLOCK_SECONDS" if "collective" in trouble else "NOTICE_SECONDS", 1.0)
    with pytest.raises(oarlock.TrainingFailed) as raised:
        train(trouble, rank, timeout=4, **settings)
    assert re.search(story, str(raised.value), re.S), raised.value
    assert re.search(story, printed := capfd.readouterr().err, re.S) and printed.count("no step for") == 1
    if trouble == "lone collective":
        pattern = re.search(r"last collectives are in (\S+)", str(raised.value))[1]
        records = [json.loads(Path(pattern.replace("N.", f"{each}.")).read_text()) for each in range(3)]
        assert all(each["gloo"]["entries"][-1]["profiling_name"].startswith("gloo:") for each in records)


@pytest.mark.slow
def test_a_collective_in_autograds_own_thread_is_seen_and_counted():
    # A GPU's backward pass always runs in such a thread, and a CPU's once it is nested deeply. That rules out forks.
    script = """if True:
        import threading, torch
        from oarlock.comm import stalls, stats

        def watch():
            inside, _, location, _ = stalls.inspect_stack(stalls.stack_of(main, {main}), counters.inside)
            print(inside, location.split()[-1])

        def look():
            print(threading.get_ident() == main)
            watchdog = threading.Thread(target=watch)
            watchdog.start()
            watchdog.join()

        def nested(depth):
            leaf = torch.zeros((), requires_grad=True)
            leaf.register_hook(lambda _: nested(depth - 1) if depth else stats.communicating(look, "gather")())
            leaf.backward()

        stats.claim_backward_threads()
        main, counters = threading.get_ident(), stats.current()
        nested(70)
        print(counters.collectives)"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["False", "gather", "look", "1"]


def test_a_failed_rank_skips_nccls_shutdown_and_the_others_stop_soon_after(launchers, monkeypatch):
    # As under NCCL, the shutdown never returns, and rank 0 does not notice that rank 1 is gone.
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: "cpu:gloo,cuda:nccl")
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: time.sleep(600))
    monkeypatch.setattr(watchdog, "DEADLOCK_SECONDS", 0.1), monkeypatch.setattr(watchdog, "POLL_SECONDS", 0.2)
    main = cli.main

    def main_and_exit(words):
        try:
            main(words)
        except SystemExit:
            world.leave()
            raise

    def misbehave(_):
        time.sleep(600 * (os.environ["RANK"] == "0"))
        raise oarlock.BadInput("only on rank 1")

    monkeypatch.setattr(cli, "main", main_and_exit), monkeypatch.setattr(Troubled, "misbehave", misbehave)
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    first, second = (
        launchers.start(
            f"r{rank}",
            *("train", "machines:Troubled", f"--set=rank={rank}", *flags(**RECIPE | {"batch_size": 4})),
            variables=shared | {"RANK": str(rank)},
        )
        for rank in (0, 1)
    )
    assert "only on rank 1" in launchers.ends(second, 2)
    assert "rank 1 has exited after an error" in launchers.ends(first, 1)


def test_one_collective_with_different_sizes_names_both():
    with pytest.raises(
        oarlock.TrainingFailed, match=r"(?s)mismatch.*TensorShape=\[[456]\].*TensorShape=\[[456]\]"
    ):
        train("size")


@pytest.mark.slow
def test_a_long_evaluation_and_a_long_save_raise_no_alarm(monkeypatch, capfd):
    monkeypatch.setattr(watchdog, "NOTICE_SECONDS", 1.2)
    monkeypatch.setattr(save, "sync_folder", lambda folder: time.sleep(0.6))

    class LongValidation(Troubled):
        def dataset(self, split):
            return super().dataset("train")

    oarlock.train(LongValidation("scores slowly"), **RECIPE | {"nproc": 2, "steps": 1, "timeout": 1.5})
    assert "no step" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_breakpoint_opens_pdb_in_one_rank_while_the_others_outwait_the_timeout(launchers):
    reading, writing = os.pipe()
    words = ["train", "machines:Troubled", "--set=trouble=debugs", *flags(nproc=2, timeout=1.5, **RECIPE)]
    job = launchers.start("job", *words, stdin=reading)
    wait_for("job", "(Pdb rank 1)")
    job.join(3)
    os.write(writing, b"p clue + 1000\ncontinue\n")
    launchers.ends(job, 0)
    assert "misbehave()" in log("job") and "1042" in log("job") and "no step" not in log("job")


@pytest.mark.slow
def test_a_steadily_slower_rank_is_named_and_the_profile_shows_why(capfd, monkeypatch):
    # Each forward pass puts the profiler's clock forward by 100 s: of work on rank 1, and of waiting on the others.
    skipped = []
    clock = SimpleNamespace(perf_counter=lambda: time.perf_counter() + sum(skipped))
    monkeypatch.setattr(profiler, "time", clock)

    class Lagging(Troubled):
        def loss(self, output, batch):
            skipped.append(100)
            stats.current().waited += 100 * (torch.distributed.get_rank() != 1)
            return super().loss(output, batch)

    run = oarlock.train(Lagging(), **RECIPE | {"nproc": 3, "steps": 25, "profile": True}).output_dir
    printed = capfd.readouterr()
    assert printed.err.count("rank 1 is steadily slower") == 1
    header, *rows = (
        line.split() for line in printed.out.splitlines() if re.match(r"rank +data| +\d +\d", line)
    )
    first, slow, _ = (
        dict(zip(header, (float(cell.replace(",", "")) for cell in row), strict=True)) for row in rows
    )
    assert slow["forward"] > 1e5 > first["forward"] and slow["communication"] < 1e5 < first["communication"]
    assert all(slow[name] > 0 for name in ("data", "backward", "update"))
    events = json.loads(Path(run, "logs/trace-rank-1.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "oarlock: forward" for event in events) == 5


@pytest.mark.slow
def test_doctor_measures_links_and_fails_on_too_little_shared_memory(capfd, monkeypatch):
    monkeypatch.setattr("oarlock.launch.doctor._LEAST_SHARED_BYTES", 0)
    assert cli.run(["doctor", "--json", "--output-dir=shared"]) == 0
    found = json.loads(capfd.readouterr().out)
    assert [each["ranks"] for each in found["machines"]] == [2] and found["links"][0]["bytes_per_second"] > 0
    monkeypatch.setattr("oarlock.launch.doctor._LEAST_SHARED_BYTES", 2**60)
    assert cli.run(["doctor"]) == 1
    printed = capfd.readouterr()
    assert "Rank 0 to rank 1: " in printed.out and "--shm-size" in printed.err


@pytest.mark.slow
@pytest.mark.long
def test_a_loop_of_the_users_own_collectives_is_no_stall_and_a_lone_rank_is_restarted(capfd):
    def work():
        with oarlock.Engine(Troubled(), timeout=1.5) as engine:
            for _ in range(20):
                time.sleep(0.2 * engine.rank)
                torch.distributed.broadcast(torch.zeros(1), 1)

    on_ranks(2, work)
    with pytest.raises(oarlock.TrainingFailed, match=r"rank 0: at .*misbehave"):
        train("sleeps", 0, nproc=1, timeout=1.5, max_restarts=1)
    assert "restart 1 of 1" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.long
def test_a_job_that_was_suspended_goes_on(launchers):
    job = launchers.start(
        "job",
        "train",
        "machines:Troubled",
        "--set=trouble=lags",
        *flags(nproc=2, timeout=3, max_restarts=1, **RECIPE | {"steps": 60}),
    )
    wait_for("job", "step 10/")
    processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children()]
    for process in processes:
        process.suspend()
    time.sleep(5)
    for process in processes:
        process.resume()
    assert "restart" not in launchers.ends(job, 0)


@pytest.mark.unit
def test_sampling_a_thread_keeps_none_of_its_tensors_alive():
    """Collected later, they would also lose their attributes on torch 2.9."""
    main = threading.get_ident()

    def step():
        activation = torch.zeros(1)
        sampler = threading.Thread(target=lambda: stalls.inspect_stack(stalls.stack_of(main, {main}), None))
        sampler.start()
        sampler.join()
        return weakref.ref(activation)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()

"""A federation's overhead with silos that do nothing: time beside the raw TLS floor, NVFlare and Flower, and memory."""

import argparse
import contextlib
import io
import itertools
import json
import multiprocessing
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import environments
import numpy as np
import psutil
from measuring import print_table, spread

from oarlock import fed
from oarlock.federation.pki import certificates, membership

TENSOR_VALUES = 250_000
_fork = multiprocessing.get_context("fork")


class Echo(fed.ArraySilo):
    def __init__(self, tensors):
        self.tensors = tensors

    def arrays(self):
        random = np.random.default_rng(0)
        return {f"tensor{place}": random.random(TENSOR_VALUES, np.float32) for place in range(self.tensors)}

    def train(self, arrays, round):
        # A silo would not download a model, or even a chunk, that it holds already.
        for array in arrays.values():
            array[0] += 1
        return arrays, 1


def quietly(work, *arguments, **settings):
    def run():
        with contextlib.redirect_stdout(io.StringIO()):
            work(*arguments, **settings)

    (process := _fork.Process(target=run)).start()
    return process


def ours(silos, tensors, rounds, **settings):
    """Each round's seconds; and the coordinator's highest RSS in MB in each round, with its helper process."""
    with tempfile.TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0)) as free:
        folder, port = Path(scratch, "f"), free.getsockname()[1]
        free.close()
        invites = fed.init(folder, [f"silo-{place}" for place in range(silos)], port=port)
        processes = [quietly(fed.serve, folder, Echo(tensors), rounds=rounds, **settings)]
        processes += [
            quietly(fed.join, each, Echo(tensors), output_dir=Path(scratch, each.stem)) for each in invites
        ]
        coordinator, ends, peaks = psutil.Process(processes[0].pid), [], [0]
        while processes[0].is_alive() and not any(process.exitcode for process in processes):
            with contextlib.suppress(psutil.Error):
                helpers = coordinator.children() if not ends else []
                held = coordinator.memory_info().rss + sum(each.memory_full_info().uss for each in helpers)
                peaks[-1] = max(peaks[-1], held / 1e6)
            if (folder / "rounds" / str(len(ends) + 1)).exists():
                ends.append(time.perf_counter())
                peaks.append(0)
            time.sleep(0.02)
        for process in processes:
            process.join(0 if any(each.exitcode for each in processes) else 300)
            process.kill()
        assert len(ends) == rounds and not any(process.exitcode for process in processes)
    return [end - start for start, end in itertools.pairwise(ends)], peaks


def floor(silos, tensors, rounds):
    """The same bytes out and back through TLS sockets, with no disk, checksum or sum."""
    payload = np.random.default_rng(0).bytes(4 * TENSOR_VALUES * tensors)

    def receive(link):
        buffer, left = bytearray(1 << 20), len(payload)
        while left:
            left -= link.recv_into(buffer)

    def silo():
        tls = certificates.tls(roster.current().authority, None)
        with tls.wrap_socket(
            socket.create_connection(listener.getsockname()), server_hostname="localhost"
        ) as link:
            for _ in range(rounds):
                receive(link)
                link.sendall(payload)

    with tempfile.TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0)) as listener:
        fed.init(scratch, "a")
        tls = (roster := membership.Roster(scratch)).coordinator_tls()
        processes, seconds = [quietly(silo) for _ in range(silos)], []
        links = [tls.wrap_socket(listener.accept()[0], server_side=True) for _ in processes]
        for _ in range(rounds):
            started = time.perf_counter()
            threads = [
                threading.Thread(target=lambda link=link: (link.sendall(payload), receive(link)))
                for link in links
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            seconds.append(time.perf_counter() - started)
        for process in processes:
            process.join()
    return seconds[1:]


def peer(name, silos, tensors, rounds):
    script, python = Path(__file__).with_name(f"{name}_rounds.py"), environments.python_of(name)
    done = subprocess.run(
        [python, script, f"--sites={silos}", f"--tensors={tensors}", f"--rounds={rounds}"],
        text=True,
        capture_output=True,
    )
    if done.returncode:
        raise SystemExit(f"{done.stderr}\n{name} failed")
    return json.loads(done.stdout.splitlines()[-1])["seconds"][1:]


def speed(options):
    contenders = {"Oarlock": lambda *sizes: ours(*sizes)[0], "Raw TLS": floor}
    contenders["Oarlock, with secure aggregation"] = lambda *sizes: ours(*sizes, secure_aggregation=True)[0]
    if not options.no_peers:
        contenders |= {"NVFlare": partial(peer, "nvflare"), "Flower": partial(peer, "flower")}
    seconds = {name: [] for name in contenders}
    for _, (name, contender) in itertools.product(range(options.repeats), contenders.items()):
        seconds[name] += contender(4, options.megabytes, 6)
    usual = statistics.median(seconds["Oarlock"])
    print_table(
        [f"{options.megabytes} MB, 4 silos", "Seconds a round", "Ratio to Oarlock's"],
        [[name, spread(each), f"{statistics.median(each) / usual:.2f}"] for name, each in seconds.items()],
    )


def memory(options):
    idle = max(ours(2, 1, 3)[1][1:])
    print(
        f"| {options.megabytes} MB; idle is {idle:.0f} MB "
        "| at the start | rounds 2 and 3 | last 3 rounds |\n|---|---|---|---|"
    )
    for silos, rounds in [(2, 50), (4, 6), (8, 6), (16, 6)]:
        peaks = ours(silos, options.megabytes, rounds)[1]
        above = (f"{max(each) - idle:.0f}" for each in (peaks[:1], peaks[1:3], peaks[-4:]))
        print(f"| {silos} silos, {rounds} rounds | {' | '.join(above)} |", flush=True)


def large(options):
    seconds, peaks = ours(2, 2500, 2)
    print(f"2.5 GB, 2 silos: {seconds[0]:.0f} s a round; the coordinator held {peaks[1]:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory", "large"])
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--no-peers", action="store_true", help="leave out NVFlare and Flower")
    options = parser.parse_args()
    {"speed": speed, "memory": memory, "large": large}[options.what](options)


if __name__ == "__main__":
    main()

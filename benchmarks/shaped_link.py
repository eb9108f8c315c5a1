"""Two network namespaces joined by a slow link. It needs root, and iproute2."""

import contextlib
import os
import subprocess
from pathlib import Path

ADDRESSES = ("10.78.0.1", "10.78.0.2")


def _run(line):
    subprocess.run(line.split(), check=True)


class ShapedLink:
    def __init__(self, megabits):
        self._megabits = megabits
        self._names = [f"oarlock-bench-{os.getpid()}-{side}" for side in (0, 1)]

    def __enter__(self):
        if os.geteuid():
            raise SystemExit("this benchmark makes network namespaces; run it as root")
        with contextlib.ExitStack() as stack:
            for name in self._names:
                _run(f"ip netns add {name}")
                stack.callback(_run, f"ip netns delete {name}")
            _run(f"ip -n {self._names[0]} link add eth0 type veth peer name eth0 netns {self._names[1]}")
            for name, address in zip(self._names, ADDRESSES, strict=True):
                _run(f"ip -n {name} link set lo up")
                # One segment a packet, so that the counters include every header, as on a real wire.
                _run(f"ip -n {name} link set eth0 gso_max_segs 1 up")
                _run(f"ip -n {name} address add {address}/24 dev eth0")
                _run(
                    f"tc -n {name} qdisc add dev eth0 root tbf rate {self._megabits}mbit burst 32kb limit 4mb"
                )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self, side, words, variables=(), **options):
        process = subprocess.Popen(
            ["ip", "netns", "exec", self._names[side], *map(str, words)],
            env=os.environ | dict(variables),
            **options,
        )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def start_rank(self, rank, words, **options):
        variables = {
            "RANK": str(rank),
            "WORLD_SIZE": "2",
            "MASTER_ADDR": ADDRESSES[0],
            "MASTER_PORT": "29500",
        }
        return self.start(rank, words, variables | {"OMP_NUM_THREADS": "1"}, **options)

    def bytes_sent(self):
        """Both ways."""
        counter = "/sys/class/net/eth0/statistics/tx_bytes"
        return sum(
            int(subprocess.check_output(["ip", "netns", "exec", name, "cat", counter]))
            for name in self._names
        )


def own_bytes_sent():
    """From inside a namespace."""
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())

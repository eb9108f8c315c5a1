"""A real one-node Slurm cluster, in a network namespace that has only loopback."""

import contextlib
import itertools
import os
import signal
import subprocess
import time
from pathlib import Path

from hosts import can_run, ip

_serial = itertools.count()

# The node is named localhost because the machine's own name may not resolve in the namespace.
_CONFIG = """\
ClusterName=rig
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/{binding}
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs={cpus}
PartitionName=main Nodes=ALL Default=YES
"""


def available():
    return can_run("munged", "slurmctld", "slurmd", "srun")


class Slurm:
    def __init__(self, folder, binds=False):
        """If it `binds` tasks to cores, the node has as many as this machine."""
        self._options = {"binding": "affinity" if binds else "none", "cpus": os.cpu_count() if binds else 4}
        self._folder = Path(folder).resolve() / "slurm"
        self._namespace = f"slurm-{os.getpid()}-{next(_serial)}"
        self._daemons = []

    def __enter__(self):
        folder = self._folder
        (folder / "spool").mkdir(parents=True)
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, **self._options))
        # slurmd always loads a cgroup plugin. The v1 one does nothing until used, and nothing here uses it.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        with contextlib.ExitStack() as stack:
            ip(f"netns add {self._namespace}")
            stack.callback(ip, f"netns delete {self._namespace}")
            stack.callback(self._kill_all)
            ip(f"-n {self._namespace} link set lo up")
            # Slurm resolves with AI_ADDRCONFIG, which finds nothing while 127.0.0.1 is the only address.
            ip(f"-n {self._namespace} address add 127.0.0.2/8 dev lo")
            files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ["key", "pid", "seed"]]
            # Without --force, munged refuses a socket in a folder that other users cannot enter.
            self._start(stack, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
            self._wait((folder / "munge.socket").exists)
            self._start(stack, "slurmctld", "-D")
            self._start(stack, "slurmd", "-D")
            self._wait(self._idle)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def command(self, *words):
        enter = ["ip", "netns", "exec", self._namespace]
        return [*enter, "env", f"SLURM_CONF={self._folder}/slurm.conf", *map(str, words)]

    def _start(self, stack, *words):
        with (self._folder / f"{words[0]}.log").open("w") as log:
            daemon = subprocess.Popen(self.command(*words), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        stack.callback(daemon.wait)
        stack.callback(daemon.kill)
        self._daemons.append(daemon)

    def _idle(self):
        sinfo = subprocess.run(self.command("sinfo", "-h", "-o", "%t"), capture_output=True, timeout=30)
        return sinfo.stdout.strip() == b"idle"

    def _wait(self, ready):
        deadline = time.monotonic() + 60
        while not ready():
            if time.monotonic() > deadline or any(daemon.poll() is not None for daemon in self._daemons):
                logs = "".join(log.read_text() for log in sorted(self._folder.glob("*.log")))
                raise RuntimeError(f"Slurm did not start:\n{logs}")
            time.sleep(0.1)

    def _kill_all(self):
        """Job steps detach from slurmd, so they are found by their namespace."""
        deadline = time.monotonic() + 30
        while pids := ip(f"netns pids {self._namespace}").stdout.split():
            if time.monotonic() > deadline:
                raise TimeoutError(f"processes {pids} outlived SIGKILL")
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)

"""Several hosts on one machine: network namespaces on a private bridge, each with a name and a real sshd."""

import contextlib
import functools
import itertools
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

_serial = itertools.count()


def available():
    return can_run("sshd", "ssh", "pdsh", "mpirun")


@functools.cache
def can_run(*programs):
    if os.geteuid() != 0 or not all(map(shutil.which, ["ip", *programs])):
        return False
    name = f"rig-{os.getpid()}-probe"
    return all(ip(f"netns {verb} {name}", check=False).returncode == 0 for verb in ["add", "delete"])


def ip(line, check=True):
    return subprocess.run(["ip", *line.split()], check=check, stdout=subprocess.PIPE, text=True, timeout=30)


def _pids(namespace):
    return [int(pid) for pid in ip(f"netns pids {namespace}").stdout.split()]


def _kill(find):
    """Looks again after each pass, since a process can fork between the listing and the signal."""
    deadline = time.monotonic() + 30
    while pids := find():
        if time.monotonic() > deadline:
            raise TimeoutError(f"processes {pids} outlived SIGKILL")
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


class Hosts:
    def __init__(self, count, folder):
        self._folder = Path(folder).resolve() / "hosts"
        self._switch = f"rig-{os.getpid()}-{next(_serial)}"
        self._namespaces = [f"{self._switch}-{i}" for i in range(count)]
        self._listeners = []
        self.addresses = [f"10.77.0.{i + 1}" for i in range(count)]
        self.ssh_config = self._folder / "ssh_config"

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._write_files()
            for namespace in [self._switch, *self._namespaces]:
                ip(f"netns add {namespace}")
                stack.callback(ip, f"netns delete {namespace}")
                stack.callback(_kill, functools.partial(_pids, namespace))
            ip(f"-n {self._switch} link add switch up type bridge")
            for i in range(len(self.addresses)):
                self._plug_in(i)
                self._start_sshd(i, stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def command(self, i, *words):
        # Every step execs, so the pid a caller gets is the program's. The mount is private to the command.
        script = f'hostname host{i} && mount --bind "$0" /etc/hosts && exec "$@"'
        enter = ["ip", "netns", "exec", self._namespaces[i], "unshare", "--uts"]
        return [*enter, "sh", "-c", script, str(self._folder / f"hosts{i}"), *map(str, words)]

    def mpirun(self, hosts, slots, interfaces="eth0"):
        """Run it on host 0, with the program appended."""
        places = ",".join(f"{self.addresses[i]}:{slots}" for i in hosts)
        words = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--host", places]
        words += ["-n", str(len(hosts) * slots), "--mca", "plm_rsh_agent", f"ssh -F {self.ssh_config}"]
        return [*words, "--mca", "oob_tcp_if_include", interfaces]  # or it also dials the decoy

    def add_interface(self, i, name, address):
        """One that leads to no other host."""
        ip(f"-n {self._namespaces[i]} link add {name} up type bridge")
        ip(f"-n {self._namespaces[i]} address add {address} dev {name}")

    def cut(self, i):
        """Detaching keeps the carrier up, so the host gets no sign that its packets are lost."""
        ip(f"-n {self._switch} link set port{i} nomaster")

    def mend(self, i):
        ip(f"-n {self._switch} link set port{i} master switch")

    def pids(self, i):
        return [pid for pid in _pids(self._namespaces[i]) if pid != self._listeners[i].pid]

    def kill_all(self, i):
        _kill(lambda: self.pids(i))

    def _write_files(self):
        folder = self._folder
        (folder / "home").mkdir(parents=True)
        for key in ["host_key", "client_key"]:
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "known_hosts").write_text("* " + (folder / "host_key.pub").read_text())
        self.ssh_config.write_text(
            f"IdentityFile {folder}/client_key\nIdentitiesOnly yes\nBatchMode yes\nLogLevel ERROR\n"
            f"UserKnownHostsFile {folder}/known_hosts\nStrictHostKeyChecking yes\nUpdateHostKeys no\n"
        )
        # StrictModes refuses keys under /tmp. An empty HOME keeps root's shell start-up files out.
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/client_key.pub\nStrictModes no\n"
            f"AuthenticationMethods publickey\nPidFile none\nPermitUserRC no\nSetEnv HOME={folder}/home\n"
        )
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # sshd's empty chroot, at a compiled-in path

    def _plug_in(self, i):
        host = f"-n {self._namespaces[i]}"
        ip(f"{host} link set lo up")
        if ip(f"{host} link add docker0 up type bridge", check=False).returncode == 0:
            ip(f"{host} address add 172.17.0.1/16 dev docker0")
        mac = "02:77:00:00:00:{:02x}".format
        ip(f"{host} link add eth0 address {mac(i)} up type veth peer name port{i} netns {self._switch}")
        ip(f"{host} address add {self.addresses[i]}/24 dev eth0")
        ip(f"-n {self._switch} link set port{i} master switch up")
        names = f"127.0.0.1 localhost\n127.0.1.1 host{i}\n"  # Debian gives a host's own name to loopback
        for j, address in enumerate(self.addresses):
            if j != i:
                # With ARP, a cut would soon be reported as "No route to host".
                ip(f"{host} neighbour add {address} lladdr {mac(j)} dev eth0 nud permanent")
                names += f"{address} host{j}\n"
        (self._folder / f"hosts{i}").write_text(names)

    def _start_sshd(self, i, stack):
        log = self._folder / f"sshd{i}.log"
        words = [shutil.which("sshd"), "-D", "-e", "-f", self._folder / "sshd_config"]
        words += ["-o", f"ListenAddress={self.addresses[i]}"]
        with log.open("w") as out:
            sshd = subprocess.Popen(self.command(i, *words), stdin=subprocess.DEVNULL, stdout=out, stderr=out)
        stack.callback(sshd.wait)
        stack.callback(sshd.kill)
        self._listeners.append(sshd)
        deadline = time.monotonic() + 30
        while "Server listening" not in log.read_text():
            if sshd.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"sshd did not start on host {i}:\n{log.read_text()}")
            time.sleep(0.02)

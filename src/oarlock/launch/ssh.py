"""`--hosts` and `--hostfile`: start an elastic agent on each host over ssh or pdsh, and follow the job from here.

This process runs no rank. It connects to the rendezvous server as the job's owner, prints its messages, passes
Ctrl-C on, and reports how the job ended.
"""

import contextlib
import fnmatch
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from oarlock.comm import host as this_host
from oarlock.config import files, resolve
from oarlock.config.training import Settings, Values
from oarlock.errors import BadInput, TrainingFailed
from oarlock.launch import exit_status
from oarlock.launch.elastic.agent import OWNED, RendezvousClient
from oarlock.launch.elastic.connection import JsonConnection
from oarlock.training import signals

ALWAYS_EXPORTED = (
    "PATH",
    "PYTHONPATH",
    "LD_LIBRARY_PATH",
    "OMP_NUM_THREADS",
    "NCCL_*",
    "TORCH_*",
    "PYTORCH_*",
)
OWN_SETTINGS = ("hosts", "hostfile", "remote_shell", "ssh_options", "export")
_HOST = r"(?:\w[\w.-]*@)?\w[\w.:-]*"


@dataclass(frozen=True)
class RemoteHost:
    """A host's name as ssh takes it, and how many ranks it runs if the host file says so."""

    name: str
    slots: int | None = None


def hosts_of(settings: Settings) -> list[RemoteHost]:
    if not settings.hostfile:
        names = [name.strip() for name in (settings.hosts or "").split(",")]
        for name in names:
            if not re.fullmatch(_HOST, name):
                raise BadInput(f"--hosts takes names such as node1,user@node2, and {name!r} is not one")
            if name.count(":") == 1:
                raise BadInput(
                    f"--hosts takes names alone, not {name}; give the ranks by --nproc or in a --hostfile, "
                    "and a port by --ssh-options='-p PORT'"
                )
        return list(map(RemoteHost, names))
    return parse_host_file(files.text_of(settings.hostfile, "host file"), str(settings.hostfile))


def parse_host_file(text: str, source: str) -> list[RemoteHost]:
    """Parse lines of `HOST`, Open MPI's `HOST slots=N` or MPICH's `HOST:N`. `source` names the file in errors."""
    hosts: dict[str, RemoteHost] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        # An IPv6 address has more than one colon.
        plain = re.sub(r"^([^\s:]+):(\d+)(?!\S)", r"\1 slots=\2", re.sub("[\"']", "", line))
        pattern = rf"({_HOST})(?:\s+slots\s*=\s*0*([1-9]\d{{0,8}}))?(?:\s+max[-_]slots\s*=\s*\d+)?"
        if len(re.findall(r"\sslots\s*=", plain)) > 1:
            raise BadInput(f"{source}, line {number}, gives slots twice; remove one")
        if not (found := re.fullmatch(pattern, plain, re.IGNORECASE)) or found[1].count(":") == 1:
            raise BadInput(f"{source}, line {number}, should be HOST or HOST slots=N or HOST:N, not {line!r}")
        if found[1] in hosts:
            raise BadInput(
                f"{source}, line {number}, gives {found[1]} twice; name it once, with all its slots"
            )
        hosts[found[1]] = RemoteHost(found[1], int(found[2]) if found[2] else None)
    if not hosts:
        raise BadInput(f"{source} names no host; write one to a line, as HOST slots=N")
    return list(hosts.values())


def _ssh_options(settings: Settings) -> list[str]:
    try:
        return [*shlex.split(settings.ssh_options or ""), "-o", "BatchMode=yes"]
    except ValueError as error:
        raise BadInput(f"--ssh-options cannot be split into words: {error}") from None


def endpoint_on(first: RemoteHost, settings: Settings) -> tuple[str, int]:
    """The default rendezvous endpoint: a random port on the first host.

    ssh resolves its name, which may be an alias.
    """
    for program in {"ssh", settings.remote_shell}:
        if not shutil.which(program):
            raise BadInput(f"--hosts needs {program}, which is not installed here")
    asked = subprocess.run(
        ["ssh", *_ssh_options(settings), "-T", "-G", first.name], capture_output=True, text=True, check=False
    )
    if not (found := re.search(r"^hostname (\S+)$", asked.stdout, re.M)):
        raise BadInput(f"ssh refuses its options: {asked.stderr.strip().partition(chr(10))[0]}")
    return found[1], 20000 + secrets.randbelow(10000)


def flags_for(values: Values, kind: type[Settings] = Settings) -> list[str]:
    """Spell settings as command-line flags."""
    flags = []
    for name, value in resolve.as_json(values, kind).items():
        if name == "set":
            flags += [
                f"--set={key}={item if isinstance(item, str) else json.dumps(item)}"
                for key, item in value.items()
            ]
        elif isinstance(value, bool) and name != "resume":
            flags.append(resolve.flag(name if value else f"no_{name}"))
        else:
            flags.append(f"{resolve.flag(name)}={value}")
    return flags


def script_for(words: Sequence[str], exported: str | None) -> str:
    """The remote shell's command: `oarlock WORDS` with the same Python, folder and exported variables as here."""
    asked = [name.strip() for name in (exported or "").split(",") if name.strip()]
    for name in asked:
        if not fnmatch.filter(os.environ, name):
            raise BadInput(f"--export names {name}, which is not set here")
    names = sorted(
        {name for pattern in (*ALWAYS_EXPORTED, *asked) for name in fnmatch.filter(os.environ, pattern)}
    )
    variables = [*(f"{name}={os.environ[name]}" for name in names), f"{OWNED}=1"]
    command = shlex.join(["env", *variables, sys.executable, "-m", "oarlock", *words])
    return f"cd {shlex.quote(str(Path.cwd()))} && exec {command}"


def _start(host: RemoteHost, script: str, settings: Settings) -> "subprocess.Popen[bytes]":
    options, environment = _ssh_options(settings), dict(os.environ)
    if settings.remote_shell == "pdsh":
        environment["PDSH_SSH_ARGS_APPEND"] = " ".join(
            [environment.get("PDSH_SSH_ARGS_APPEND", ""), *options]
        )
        # pdsh expands %, and reads the exit status from a command that it appends, which exec would prevent.
        command = ["pdsh", "-S", "-N", "-R", "ssh", "-w", host.name, f"({script.replace('%', '%%')})"]
    else:
        command = ["ssh", *options, "-T", host.name, script]
    # In a session of its own, so that Ctrl-C reaches the ranks as a request to save, not as a cut link.
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        env=environment,
        start_new_session=True,
        preexec_fn=partial(this_host.die_with_parent, os.getpid()),
    )


def run(
    words: Sequence[str], explicit: Values, hosts: Sequence[RemoteHost], rendezvous: RendezvousClient
) -> Any:
    """Run the command `words` on all hosts, and return the job's result or raise its error."""
    settings, params = Settings(**explicit), rendezvous.params
    address = f"[{rendezvous.host}]" if ":" in rendezvous.host else rendezvous.host
    shared = {key: value for key, value in explicit.items() if key not in OWN_SETTINGS}
    shared |= {
        "nnodes": f"{params.min_nodes}:{params.max_nodes}",
        "rdzv_endpoint": f"{address}:{rendezvous.port}",
    }
    scripts = [
        script_for(
            [*words, *flags_for(shared | {"node_rank": rank, "nproc": host.slots or settings.nproc or 1})],
            settings.export,
        )
        for rank, host in enumerate(hosts)
    ]
    shells: dict[subprocess.Popen[bytes], RemoteHost] = {}
    try:
        for host, script in zip(hosts, scripts, strict=True):
            shells[_start(host, script, settings)] = host
        status = _follow(shells, rendezvous)
        deadline = time.monotonic() + 5
        for shell in shells:
            with contextlib.suppress(subprocess.TimeoutExpired):
                shell.wait(max(0, deadline - time.monotonic()))
    finally:
        for shell in shells:
            if shell.poll() is None:
                os.killpg(shell.pid, signal.SIGKILL)
                shell.wait()
    if "result" in status:
        return status["result"]
    raise exit_status.error_of(status)


def _follow(
    shells: "dict[subprocess.Popen[bytes], RemoteHost]", rendezvous: RendezvousClient
) -> exit_status.ExitStatus:
    """Relay the rendezvous server's messages until the job ends. Raises if the server or too many shells are lost."""
    request, passed_on, deadline = signals.Request(), False, time.monotonic() + rendezvous.params.join_timeout
    connection: JsonConnection | None = None
    with signals.handled(request), contextlib.ExitStack() as cleanup:
        while True:
            # Poll the shells before reading: an agent that exits normally does so after the server's last message.
            failed = [(host, code) for shell, host in shells.items() if (code := shell.poll())]
            if not connection and (connection := rendezvous.connect(None)):
                cleanup.callback(connection.close)
            if connection:
                for message in connection.receive(0.1):
                    if message["kind"] == "end":
                        return dict(message["outcome"])
                    print(f"oarlock: {message['text']}", file=sys.stderr, flush=True)
            is_lost = connection is not None and connection.is_lost(rendezvous.heartbeat_timeout)
            if failed and (
                len(shells) - len(failed) < rendezvous.params.min_nodes
                or is_lost
                or next(iter(shells)).poll()
            ):
                (host, code), kind = failed[0], BadInput if failed[0][1] == 2 else TrainingFailed
                hint = "; ssh could not connect, or the launcher there was killed" if code == 255 else ""
                raise kind(f"the command on {host.name} ended with exit status {code}{hint}")
            if is_lost:
                raise TrainingFailed(
                    f"lost the first host, at {rendezvous}. --resume continues from the last checkpoint"
                )
            if not connection and request.received:
                raise KeyboardInterrupt
            if not connection and time.monotonic() > deadline:
                raise rendezvous.unreachable()
            if connection and request.received and not passed_on:
                passed_on = True
                connection.send("interrupt")
                signals.acknowledge()
            time.sleep(0 if connection else 0.1)

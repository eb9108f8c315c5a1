"""Make a Linux interpreter look like macOS to Oarlock.

With this folder on PYTHONPATH, Python runs this file at start-up, in spawned ranks and loader workers too. It shows
that Oarlock reaches nothing that only Linux has. It cannot show how torch or gloo behave on a real Mac.
"""

import errno
import mmap
import multiprocessing
import os
import platform
import re
import select
import signal
import socket
import sys
import types

LINUX_ONLY = {
    os: r"O_(TMPFILE|DIRECT|NOATIME|PATH)|sched_[gs]et\w+|posix_f\w+|memfd_create|eventfd\w*|pidfd_open|fdatasync"
    r"|copy_file_range|splice|pipe2|getrandom",
    mmap: r"MADV_(?!(NORMAL|RANDOM|SEQUENTIAL|WILLNEED|DONTNEED|FREE)$)\w+|MAP_(POPULATE|STACK)",
    socket: r"SO_(PEERCRED|PASSCRED|BINDTODEVICE)|SOCK_SEQPACKET|TCP_(KEEPIDLE|USER_TIMEOUT|QUICKACK|CORK)",
    signal: r"sigwaitinfo|sigtimedwait|pidfd_send_signal|SIG(RTMIN|RTMAX|PWR|POLL)",
    select: r"epoll",
}
LINUX_FOLDERS = ("/proc/", "/sys/", "/dev/shm")
_PASSED_THROUGH = (__name__, "pathlib", "ctypes", "shutil")


def asked_by_oarlock():
    """torch and the standard library must still see Linux, or they would import modules that are not here."""
    frame = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSED_THROUGH:
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("oarlock")


class Sys(types.ModuleType):
    @property
    def platform(self):
        is_oarlock = sys._getframe(1).f_globals.get("__name__", "").startswith("oarlock")
        return "darwin" if is_oarlock else vars(self)["platform"]


def refuse_linux_calls(event, arguments):
    if event == "open" and str(arguments[0]).startswith(LINUX_FOLDERS) and asked_by_oarlock():
        raise FileNotFoundError(errno.ENOENT, "macOS has no such file", arguments[0])
    if event in ("ctypes.dlsym", "os.fork") and asked_by_oarlock():
        raise AssertionError(f"{event}{arguments} is for Linux only")


def statvfs(path, real=os.statvfs):
    return real("/macOS has no such folder" if str(path).startswith(LINUX_FOLDERS) else path)


for module, pattern in LINUX_ONLY.items():
    for name in [name for name in vars(module) if re.fullmatch(pattern, name)]:
        delattr(module, name)
sys.__class__ = Sys
sys.addaudithook(refuse_linux_calls)
os.statvfs = statvfs
platform.libc_ver = lambda *_: ("", "")
multiprocessing.set_start_method("spawn")

"""Addresses and network interfaces: find the ones through which other machines can reach this one."""

import ipaddress
import socket
import sys
import time
from collections.abc import Sequence

import psutil

from oarlock.errors import BadInput, suggest

_EVERYWHERE = "0.0.0.0"


def resolved(host: str, timeout: float = 0) -> str:
    """The IP address of `host`, preferring IPv4.

    It asks again for `timeout` seconds, since a pod's name appears only some time after the pod.
    """
    deadline, told = time.monotonic() + timeout, False
    while True:
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
        except (OSError, UnicodeError) as error:
            if isinstance(error, UnicodeError) or time.monotonic() >= deadline:
                raise BadInput(
                    f"cannot find the address of {host}; check the name, or give --rdzv-endpoint an IP address"
                ) from None
        if not told:
            told = True
            print(f"oarlock: the name {host} is unknown so far; waiting up to {timeout:g} s", file=sys.stderr)
        time.sleep(min(0.5, timeout / 10))


def nearest(addresses: Sequence[str], interface: str | None = None) -> str:
    """Of one host's IPv4 addresses, the one to use from here: if possible in the subnet of `interface`, or of any.

    That host itself cannot know which the others will choose, so it gets the address that means all of them.
    """
    if len(set(addresses)) == 1:
        return addresses[0]
    own = [
        (name, ipaddress.IPv4Interface(f"{each.address}/{each.netmask or 32}"))
        for name, found in psutil.net_if_addrs().items()
        for each in found
        if each.family == socket.AF_INET
    ]
    # Some, such as Docker's bridge, are the same on every host.
    others = [each for each in addresses if each not in {str(mine.ip) for _, mine in own}]
    subnets = [mine.network for name, mine in own if interface in (None, name)]
    near = [each for each in others if any(ipaddress.IPv4Address(each) in subnet for subnet in subnets)]
    return (near or others or [_EVERYWHERE])[0]


def is_loopback(host: str) -> bool:
    """Whether `host` is spelled as loopback, or as 0.0.0.0, which a client reaches through loopback.

    Names are not resolved: a machine's own often means loopback only there.
    """
    try:
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host == "localhost"
    return address.is_loopback or host == _EVERYWHERE


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def source_towards(address: str) -> str:
    """The local address from which the kernel would send to `address`.

    This reads the routing table and sends nothing.
    """
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


def interface_towards(address: str) -> str:
    """The name of the interface that is routed to `address`."""
    adapters = {
        name: [each.address.partition("%")[0] for each in found]
        for name, found in psutil.net_if_addrs().items()
    }
    try:
        source = "127.0.0.1" if is_loopback(address) else source_towards(address)
    except OSError:
        source = None
    if name := next((name for name, addresses in adapters.items() if source in addresses), None):
        return name
    raise BadInput(
        f"no network interface here is routed to {address}; give --interface, one of {', '.join(adapters)}"
    )


def checked_interface(name: str) -> str:
    if name not in (known := psutil.net_if_addrs()):
        raise BadInput(f"--interface {name} is not on {socket.gethostname()}{suggest(name, known)}")
    return name


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket at `host`'s address.

    If the name resolves to loopback here, other machines may resolve it differently, so it listens on all
    interfaces.
    """
    address = resolved(host)
    everywhere = is_loopback(address) and not is_loopback(host)
    return socket.create_server(
        ("" if everywhere else address, port), family=family_of(address), backlog=1024
    )

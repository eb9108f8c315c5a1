"""Addresses and network interfaces: find the ones through which other machines can reach this one."""

import ipaddress
import socket

import psutil

from oarlock.errors import BadInput, suggest


def resolved(host: str) -> str:
    """The IP address of `host`, preferring IPv4."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise BadInput(
            f"cannot find the address of {host}; check the name, or give --rdzv-endpoint an IP address"
        ) from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def is_loopback(host: str) -> bool:
    """Whether `host` is spelled as loopback.

    Names are not resolved: a machine's own often means loopback only there.
    """
    try:
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host == "localhost"
    return address.is_loopback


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

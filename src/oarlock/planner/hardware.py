"""Describe the devices and links to plan for, and look up known GPUs and networks in a table."""

from dataclasses import dataclass, replace

from oarlock.config.gpus import GPUS
from oarlock.errors import BadInput, suggest

# The share of a data sheet's peak that large matmuls, memory-bound kernels and NCCL commonly reach.
_OF_PEAK_FLOPS, _OF_PEAK_BANDWIDTH, _OF_PEAK_LINK = 0.65, 0.8, 0.8


@dataclass(frozen=True)
class Speeds:
    """One device's speeds while all devices are busy, in FLOPs, bytes and seconds."""

    flops: float
    half_flops: float
    bandwidth: float
    """Memory bandwidth."""
    call: float
    """Seconds to dispatch one operation."""
    within_host: float
    """Bytes a second that one rank sends in an all-reduce inside its host."""
    between_hosts: float
    """Bytes a second that all ranks of a host together send to other hosts."""
    latency: float
    first_touch: float = 0.0
    """Seconds of page faults for a byte of newly mapped memory. 0 on GPUs, whose allocator caches."""
    to_host: float = 20e9
    """Bytes a second between a GPU and its host's memory. The default is 16 lanes of PCIe 4."""
    of_host: float = 100e9
    """Memory bandwidth of a GPU's host, which its ranks share when they offload."""


@dataclass(frozen=True)
class Hardware:
    """A cluster of equal devices. `memory` is one device's, in bytes."""

    source: str
    is_gpu: bool
    devices: int
    per_host: int
    memory: float
    speeds: Speeds
    host_memory: float | None = None
    """Of one host, where it is known."""

    def link(self, members: int, stride: int) -> float:
        """Return a rank's bytes a second in a group of `members` ranks that lie `stride` apart.

        Groups on one host share its network.
        """
        if members * stride <= self.per_host:
            return self.speeds.within_host
        on_a_host = max(1, self.per_host // stride)
        return min(self.speeds.within_host, self.speeds.between_hosts * on_a_host / self.per_host)

    def all_to_all_link(self, members: int, stride: int) -> float:
        """Like `link`, for an all-to-all: with no ring, a rank has only its share of the host's network."""
        if members * stride <= self.per_host:
            return self.speeds.within_host
        leaving = (members - max(1, self.per_host // stride)) / (members - 1 or 1)
        return min(self.speeds.within_host, self.speeds.between_hosts / self.per_host / (leaving or 1))


# Gbit/s of a whole host
NETWORKS = {"ndr": 3200, "hdr": 1600, "400gbe": 400, "100gbe": 100, "25gbe": 25, "10gbe": 10, "1gbe": 1}


def from_table(gpu: str, devices: int, per_host: int) -> Hardware:
    """Describe a cluster of GPUs from `GPUS`, on the network that such GPUs usually have."""
    if gpu.lower() not in GPUS:
        raise BadInput(f"--gpu {gpu} is not in the table{suggest(gpu.lower(), GPUS)}")
    memory, single, half, bandwidth, link = GPUS[gpu.lower()]
    speeds = Speeds(
        single * 1e12 * _OF_PEAK_FLOPS,
        half * 1e12 * _OF_PEAK_FLOPS,
        bandwidth * 1e9 * _OF_PEAK_BANDWIDTH,
        8e-6,
        link * 1e9 * _OF_PEAK_LINK,
        0,
        20e-6,
    )
    network = "ndr" if link >= 450 else "hdr" if link >= 300 else "100gbe"
    return on_network(
        Hardware(f"the table's {gpu.lower()}", True, devices, per_host, memory * 1e9, speeds), network
    )


def on_network(hardware: Hardware, network: str) -> Hardware:
    """Return `hardware` with another network between hosts: a name from `NETWORKS`, or a number of Gbit/s."""
    try:
        gigabits = NETWORKS.get(network.lower()) or float(network)
    except ValueError:
        gigabits = 0
    if not 0 < gigabits < 1e9:
        raise BadInput(
            f"--network should be a host's Gbit/s, or one of {', '.join(NETWORKS)}, not {network!r}"
        )
    speeds = replace(hardware.speeds, between_hosts=gigabits * 1e9 / 8 * _OF_PEAK_LINK)
    source = hardware.source.partition(", on ")[0]
    several = hardware.devices > hardware.per_host
    return replace(
        hardware, speeds=speeds, source=f"{source}, on {gigabits:g} Gbit/s a host" if several else source
    )

"""Oarlock beside DDP, its wrappers, DeepSpeed and the no-communication ceiling."""

import contenders
from measuring import Peer, options_for, peak_memory, print_table, ratio, speeds_of, spread
from workloads import WORKLOADS

CONTENDERS = {
    "Stock DDP": contenders.stock_ddp,
    "Accelerate": Peer("accelerate"),
    "Fabric": Peer("fabric"),
    "DeepSpeed, stage 0": Peer("deepspeed", (0,)),
    "Tuned DDP": contenders.tuned_ddp,
    "Ceiling": contenders.ceiling,
    "Oarlock": contenders.ours,
}


def rows(task, options):
    speeds = speeds_of(CONTENDERS, task, options)
    for name, each in speeds.items():
        weighed = not isinstance(CONTENDERS[name], Peer)
        memory = f"{peak_memory(CONTENDERS[name], task, options.nproc, steps=6):,.0f}" if weighed else ""
        yield name, spread(each, 1), ratio(speeds["Oarlock"], each) if name != "Oarlock" else "", memory


if __name__ == "__main__":
    options = options_for(__doc__, WORKLOADS)
    for workload in options.workloads:
        head = [workload, "Samples/s", "Oarlock's ratio to it", "Peak MiB"]
        print_table(head, list(rows(WORKLOADS[workload](options.device), options)))

"""Each ZeRO stage beside stock FSDP2 and the same stage of DeepSpeed."""

from functools import partial

import contenders
from measuring import Peer, options_for, print_table, ratio, speeds_of, spread
from workloads import WORKLOADS, LargeGpt

STAGES = (1, 2, 3)
CONTENDERS = {
    "FSDP2": contenders.stock_fsdp2,
    **{f"zero={stage}": partial(contenders.ours, layout=f"zero={stage}") for stage in STAGES},
    **{f"DeepSpeed {stage}": Peer("deepspeed", (stage,)) for stage in STAGES},
}

if __name__ == "__main__":
    workloads = WORKLOADS | {"large": LargeGpt}  # that of sharded_memory.py
    options = options_for(__doc__, workloads)
    for workload in options.workloads:
        speeds, rows = speeds_of(CONTENDERS, workloads[workload](options.device), options), []
        for stage in STAGES:
            ours, others = speeds[f"zero={stage}"], (speeds["FSDP2"], speeds.get(f"DeepSpeed {stage}"))
            rows.append(
                [f"`zero={stage}`", spread(ours, 1), *(ratio(ours, each) if each else "" for each in others)]
            )
        print_table([workload, "Samples/s", "Ratio to stock FSDP2", "To DeepSpeed's stage"], rows)

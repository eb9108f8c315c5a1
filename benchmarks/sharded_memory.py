"""Peak memory of a rank under each ZeRO stage, beside the ZeRO paper's formula: 100M parameters, AdamW, float32."""

import argparse
from functools import partial

import contenders
import torch
from measuring import peak_memory
from workloads import IdleGpt, LargeGpt


def formula(stage, ranks):
    """Bytes a parameter: 4 for the weight, 4 for its gradient and 8 for AdamW; each stage divides one more."""
    return sum(size / ranks if stage >= first else size for size, first in ((8, 1), (4, 2), (4, 3)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", type=int, default=4)
    parser.add_argument("--stages", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    with torch.device("meta"):
        parameters = sum(each.numel() for each in LargeGpt().model().parameters())
    rows = [
        (f"zero={stage}", stage, partial(contenders.ours, layout=f"zero={stage}")) for stage in options.stages
    ]
    print(
        f"| {parameters / 1e6:.0f}M parameters | peak above idle, MiB | formula | ratio |\n|---|---|---|---|"
    )
    for name, stage, contender in [*rows, ("stock FSDP2", 3, contenders.stock_fsdp2)]:
        peak, idle = (
            peak_memory(contender, task(options.device), options.nproc, options.steps, max)
            for task in (LargeGpt, IdleGpt)
        )
        expected = parameters * formula(stage, options.nproc) / 2**20
        print(
            f"| {name} | {peak - idle:,.0f} | {expected:,.0f} | {(peak - idle) / expected:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()

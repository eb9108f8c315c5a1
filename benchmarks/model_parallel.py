"""Tensor and pipeline parallelism of the GPT, beside the same layouts in stock PyTorch."""

from functools import partial

import contenders
from measuring import options_for, print_table, ratio, speeds_of, spread
from workloads import Gpt

if __name__ == "__main__":
    options = options_for(__doc__, ["gpt"])
    batch, tp, pp = options.nproc * Gpt.per_rank, f"tp={options.nproc}", f"pp={options.nproc}"
    ours = partial(contenders.ours, batch_size=batch)
    all_four = {
        tp: partial(ours, layout=tp),
        f"stock {tp}": contenders.stock_tensor_parallel,
        pp: partial(ours, layout=pp, micro_batch_size=batch // contenders.MICRO_BATCHES),
        f"stock {pp}": contenders.stock_pipeline,
    }
    speeds = speeds_of(all_four, Gpt(options.device), options)
    print_table(
        ["gpt", "Samples/s", "Ratio to stock PyTorch"],
        [
            [f"`{each}`", spread(speeds[each], 1), ratio(speeds[each], speeds[f"stock {each}"])]
            for each in (tp, pp)
        ],
    )

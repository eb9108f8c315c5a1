"""Fine-tune SmolLM2-135M on a CPU: `text` beside TRL's SFTTrainer, with and without recomputation.

Both train on the same sequences, 2 a step, in float32 with AdamW and clipping at 1, and take turns. TRL's defaults
are bf16 and recomputation, so those two are set. Its loss stays at its default, which never holds all logits.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from pydoc_data.topics import topics

import environments
from measuring import highest_rss, print_table, ratio, spread
from torch.utils.data import Subset
from turns import Pipes, Turns

import oarlock
from oarlock.comm import host
from oarlock.tasks.text import Text

MODEL, ROWS, LR = "HuggingFaceTB/SmolLM2-135M", 2, 2e-5


class Sequences(Text):
    """The first `count` of the text. It ticks as a step begins, since a callback changes how Oarlock's loop runs."""

    def __init__(self, folder, context, count, tick=None):
        super().__init__(Path(folder, "text.txt"), model=MODEL, context=context, val_fraction=0)
        self.count, self.tick = count, tick

    def dataset(self, split):
        return Subset(super().dataset(split), range(self.count)) if split == "train" else None

    def collate(self, samples):
        self.tick()
        return super().collate(samples)


def ours(folder, sequences, recomputes, tick):
    oarlock.train(
        Sequences(folder, len(sequences[0]), len(sequences), tick),
        device="cpu",
        batch_size=ROWS,
        lr=LR,
        weight_decay=0,
        recompute="full" if recomputes else "none",
        output_dir=f"{folder}/oarlock-{recomputes}",
    )


def sft_trainer(folder, sequences, recomputes, tick):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Tick(TrainerCallback):
        def on_step_begin(self, *_, **__):
            tick()

    config = SFTConfig(
        f"{folder}/trl-{recomputes}",
        use_cpu=True,
        per_device_train_batch_size=ROWS,
        learning_rate=LR,
        bf16=False,
        activation_checkpointing=recomputes,
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_dict({"input_ids": sequences})
    SFTTrainer(MODEL, config, train_dataset=data, callbacks=[Tick()]).train()


CONTENDERS = {"Oarlock": ours, "TRL": sft_trainer}


def start(name, folder, recomputes, options):
    """A new interpreter, so that neither's memory has pages of the other's libraries."""
    python = environments.python_of("trl") if name == "TRL" else Path(sys.executable)
    pipes = Pipes(name, 1)
    turns = Turns(*pipes.theirs, options.steps, options.rounds)
    variables = environments.variables_of(python) | {"OMP_NUM_THREADS": str(options.threads)}
    variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    variables |= dict.fromkeys(("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"), "1")
    order = json.dumps([name, folder, recomputes, asdict(turns), os.getpid()])
    process = subprocess.Popen(
        [python, __file__, "--order", order],
        pass_fds=(*turns.go, turns.times),
        env=variables,
        stdout=subprocess.DEVNULL,
    )
    pipes.close_theirs()
    return process, pipes


def follow(name, folder, recomputes, turns, parent):
    host.die_with_parent(parent)
    sequences = json.loads(Path(folder, "sequences.json").read_text())
    CONTENDERS[name](folder, sequences, recomputes, Turns(**turns).clock("cpu", rank=0))


def row(folder, recomputes, options):
    processes, pipes, speeds = {}, {}, {name: [] for name in CONTENDERS}
    try:
        for name in CONTENDERS:
            processes[name], pipes[name] = start(name, folder, recomputes, options)
            pipes[name].wait(1)
        for _ in range(options.rounds):
            for name in CONTENDERS:
                pipes[name].wake(1)
                speeds[name].append(ROWS * options.context * options.steps / pipes[name].wait(1))
        peaks = [highest_rss(each.pid) / 2**20 for each in processes.values()]
    finally:
        # Before either saves its model.
        for process in processes.values():
            process.kill()
            process.wait()
    return (
        "Both" if recomputes else "Neither",
        *(spread(each, 0) for each in speeds.values()),
        ratio(*speeds.values()),
        *(f"{peak:,.0f}" for peak in peaks),
        f"{peaks[0] / peaks[1]:.2f}",
    )


def write_data(folder, options):
    """Python's own help text, and for TRL the sequences that `text` cuts from it."""
    Path(folder, "text.txt").write_text("\n".join(topics.values()), encoding="utf-8")
    steps = Turns([], 0, options.steps, options.rounds).total_steps
    # A step to spare, so that no epoch ends.
    sequences = Sequences(folder, options.context, ROWS * (steps + 1)).dataset("train")
    Path(folder, "sequences.json").write_text(json.dumps([ids.tolist() for ids, _ in sequences]))


def main(options):
    with tempfile.TemporaryDirectory() as folder:
        write_data(folder, options)
        print_table(
            [
                "Recomputing",
                "Oarlock, tokens/s",
                "TRL's",
                "Ratio (target: 1.5)",
                "Oarlock, peak MiB",
                "TRL's",
                "Ratio (target: 0.75 at most)",
            ],
            (row(folder, mode == "full", options) for mode in options.recompute),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recompute", nargs="+", choices=["none", "full"], default=["none", "full"])
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--threads", type=int, default=host.cores())
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=1, help="timed steps in each turn")
    parser.add_argument("--order", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.order:
        follow(*options.order)
    else:
        main(options)

"""`chat` beside TRL on SmolLM2-135M-Instruct, with LoRA of rank 16 in float32: speed and memory, or each step's loss.

For `speed`, every batch has 8 conversations of the same widely varying lengths, and the contenders take turns.
For `losses`, both start from the same adapter, and see the same batches in the same order.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from pydoc_data.topics import topics

import environments
import turns as taking_turns
from measuring import highest_rss, print_table, ratio, spread
from turns import Pipes, Turns

import oarlock
from oarlock import extras
from oarlock.comm import host
from oarlock.tasks.text.chat.task import Chat

MODEL, RANK, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 2e-4
# A step takes many seconds.
taking_turns.WARM_UP = 1
WORDS = " ".join(topics.values()).split()
LENGTHS = (6, 10, 16, 26, 40, 64, 104, 170)
"""In words. Half of them are the assistant's."""
# The model's own text. TRL would also train on the line break after the end-of-turn token, so the last one is left out.
MARKED = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>"
    "{% for m in messages %}{{ '\\n<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ '\\n<|im_start|>assistant\\n' }}{% endif %}"
)
OF_TRL = {
    "TRL, default batching": {"per_device_train_batch_size": 8},
    "TRL, padding-free": {"per_device_train_batch_size": 8, "padding_free": True, "max_length": None},
    "TRL, one at a time": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
}


def said(role, words, start):
    return {"role": role, "content": " ".join(WORDS[start : start + words])}


def chat(folder, kind=Chat):
    return kind(f"{folder}/data.jsonl", MODEL, lora=RANK, val_fraction=0)


def ours(folder, recomputes, tick, **settings):
    class Ticking(Chat):
        """A callback would change how Oarlock's loop runs."""

        def collate(self, samples):
            tick()
            return super().collate(samples)

    recipe = {
        "lr": LR,
        "epochs": 1,
        "shuffle": False,
        "recompute": "full" if recomputes else "none",
        "print_freq": 1,
    }
    run = oarlock.train(
        chat(folder, Ticking), device="cpu", output_dir=tempfile.mkdtemp(dir=folder), **recipe, **settings
    )
    return [json.loads(line)["loss"] for line in (run.output_dir / "metrics.jsonl").read_text().splitlines()]


def of_trl(folder, recomputes, tick, is_dpo=False, **settings):
    import peft
    import transformers
    import trl
    from datasets import Dataset

    class Tick(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            tick()

    settings |= {
        "learning_rate": LR,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
    }
    settings |= {"use_cpu": True, "bf16": False, "activation_checkpointing": recomputes, "report_to": "none"}
    data = Dataset.from_list(list(map(json.loads, Path(folder, "data.jsonl").read_text().splitlines())))
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    model = peft.PeftModel.from_pretrained(model, f"{folder}/first", is_trainable=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = MARKED
    kind, config = (trl.DPOTrainer, trl.DPOConfig) if is_dpo else (trl.SFTTrainer, trl.SFTConfig)
    trainer = kind(
        model,
        args=config(tempfile.mkdtemp(dir=folder), **settings),
        train_dataset=data,
        processing_class=tokenizer,
        callbacks=[Tick()],
    )
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def start(name, folder, options, settings, turns=None):
    """A new interpreter, so that nobody's memory has pages of another's libraries."""
    python = Path(sys.executable) if name == "Oarlock" else environments.python_of("trl")
    variables = environments.variables_of(python) | {
        "OMP_NUM_THREADS": str(options.threads),
        "CUDA_VISIBLE_DEVICES": "",
    }
    variables |= dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "TQDM_DISABLE"), "1") | {
        "XDG_CACHE_HOME": folder,
        "HF_HOME": hub_home(),
    }
    order = json.dumps([name, folder, settings, turns and asdict(turns), os.getpid()])
    ends = (*turns.go, turns.times) if turns else ()
    return subprocess.Popen(
        [python, __file__, "--order", order], pass_fds=ends, env=variables, stdout=subprocess.DEVNULL
    )


def hub_home():
    from huggingface_hub import constants

    return constants.HF_HOME


def follow(name, folder, settings, turns, parent):
    host.die_with_parent(parent)
    extras.import_bitsandbytes()
    tick = Turns(**turns).clock("cpu", rank=0) if turns else lambda: None
    losses = (ours if name == "Oarlock" else of_trl)(folder, tick=tick, **settings)
    Path(folder, f"{name}.json").write_text(json.dumps(losses))


def prepare(folder, records):
    """Returns the task."""
    Path(folder, "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    with oarlock.Engine(task := chat(folder), device="cpu") as engine:
        engine.export(f"{folder}/first")
    return task


def speed(folder, options):
    batch = [
        {"messages": [said("user", words // 2, 900), said("assistant", words // 2, 2000)]}
        for words in LENGTHS
    ]
    task = prepare(folder, batch * (Turns([], 0, 1, options.rounds).total_steps + 1))
    lengths = [len(task.dataset("train")[index][0][0]) + 1 for index in range(len(batch))]
    print(f"A batch has conversations of {lengths} tokens.")
    contenders = {"Oarlock": {}} | {
        name: each | {"assistant_only_loss": True} for name, each in OF_TRL.items()
    }
    for mode in options.recompute:
        processes, pipes, speeds = {}, {}, {name: [] for name in contenders}
        try:
            for name, settings in contenders.items():
                pipes[name] = Pipes(name, 1)
                turns = Turns(*pipes[name].theirs, 1, options.rounds)
                processes[name] = start(
                    name, folder, options, settings | {"recomputes": mode == "full"}, turns=turns
                )
                pipes[name].close_theirs()
                pipes[name].wait(1)
            for name in list(contenders) * options.rounds:
                pipes[name].wake(1)
                speeds[name].append(sum(lengths) / pipes[name].wait(1))
            peaks = {name: highest_rss(each.pid) / 2**20 for name, each in processes.items()}
        finally:
            for process in processes.values():
                process.kill()
                process.wait()
        print_table(
            [f"Recomputation: {mode}", "Real tokens/s", "Oarlock's ratio", "Peak MiB", "Oarlock's ratio"],
            (
                [
                    name,
                    spread(each, 0),
                    ratio(speeds["Oarlock"], each),
                    f"{peaks[name]:,.0f}",
                    f"{peaks['Oarlock'] / peaks[name]:.2f}",
                ]
                for name, each in speeds.items()
            ),
        )


def losses(folder, options):
    draw = random.Random(0)

    def turn(role):
        return [said(role, draw.choice(LENGTHS[:3]) // 2, draw.randrange(len(WORDS) - 99))]

    kinds = {
        "SFT": (lambda: {"messages": turn("user") + turn("assistant")}, {"assistant_only_loss": True}),
        "DPO": (
            lambda: {"prompt": turn("user"), "chosen": turn("assistant"), "rejected": turn("assistant")},
            {"is_dpo": True},
        ),
    }
    rows = []
    for kind, (record, theirs) in kinds.items():
        prepare(folder, [record() for _ in range(40)])
        found = []
        for name, settings in (
            ("Oarlock", {"batch_size": 2}),
            ("TRL", theirs | {"per_device_train_batch_size": 2}),
        ):
            assert start(name, folder, options, settings | {"recomputes": False}).wait() == 0
            found.append(json.loads(Path(folder, f"{name}.json").read_text()))
        gap = max(abs(a - b) for a, b in zip(*found, strict=True))
        rows.append(
            [kind, str(len(found[0])), *(f"{each[0]:.4f} to {each[-1]:.4f}" for each in found), f"{gap:.1e}"]
        )
    print_table(["", "Steps", "Oarlock's loss", "TRL's", "Largest difference"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["speed", "losses"], default="speed")
    parser.add_argument("--recompute", nargs="+", choices=["none", "full"], default=["none", "full"])
    parser.add_argument("--threads", type=int, default=host.cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--order", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.order:
        follow(*options.order)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            {"speed": speed, "losses": losses}[options.what](scratch, options)

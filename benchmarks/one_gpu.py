"""One GPU: Oarlock beside three PyTorch loops, on the same model, batch and optimizer, in bf16.

`plain` has autocast and a fused optimizer. `tuned` adds what an expert would: torch.compile over the model and the
loss, channels-last, cuDNN's search, and CUDA graphs for the small ResNet. `liger` is `plain` with Liger's kernels.
`--device cpu` rehearses it all on shrunken models, and its figures mean nothing.
"""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import environments
import peft
import torch
from measuring import print_table, spread
from stopwatch import Finished, OneBatch, Stopwatch, by_oarlock
from torch.nn import functional as F
from torchvision.models import resnet
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import oarlock
from oarlock.launch import local
from oarlock.parallel import compile as compiling
from oarlock.planner.hardware import GPUS

CONTENDERS = ("plain", "tuned", "liger", "oarlock")
WARM_UP, LAPS = 12, 3
# Generating C++ for each model would take most of a rehearsal's time.
BACKENDS = {"cuda": "inductor", "cpu": "aot_eager"}


class Workload(OneBatch):
    rows: int
    length: int
    """A sequence's tokens, or an image's side."""
    lap = 10
    """Steps, enough for half a second or more."""
    has_images = has_liger = wants_graphs = False

    def __init__(self, device):
        self.is_rehearsal = device == "cpu"
        if self.is_rehearsal:
            self.rows, self.length = 2, 32 if self.has_images else 8
        super().__init__(
            device, Stopwatch(device, *(2, 1, 2) if self.is_rehearsal else (WARM_UP, self.lap, LAPS))
        )

    @property
    def units(self):
        """A step's images or tokens."""
        return self.rows * (1 if self.has_images else self.length)


class ResNet50(Workload):
    rows, length, classes, has_images = 256, 224, 1000, True
    block, depths = resnet.Bottleneck, (3, 4, 6, 3)

    def model(self):
        return resnet.ResNet(self.block, (1, 1, 1, 1) if self.is_rehearsal else self.depths, self.classes)

    def batch(self):
        images = torch.randn(self.rows, 3, self.length, self.length, device=self.device)
        return images, torch.randint(self.classes, (self.rows,), device=self.device)

    def loss(self, output, batch):
        return F.cross_entropy(output, batch[1])

    def defaults(self):
        return {"optimizer": "sgd", "lr": 0.01, "momentum": 0.9}

    def plain_optimizer(self, weights):
        return torch.optim.SGD(weights, lr=0.01, momentum=0.9, fused=True)


class ResNet18(ResNet50):
    """So small that launching its kernels takes longer than running them."""

    rows, length, classes, lap, wants_graphs = 128, 32, 10, 250, True
    block, depths = resnet.BasicBlock, (2, 2, 2, 2)


class LanguageModel(Workload):
    logits_on_demand = True
    full_size: tuple[int, int, int, int]

    @property
    def size(self):
        """The vocabulary, the layers, the width and the heads."""
        return (512, 1, 64, 4) if self.is_rehearsal else self.full_size

    def batch(self):
        return tuple(
            torch.randint(self.size[0], (self.rows, self.length), device=self.device) for _ in range(2)
        )

    def loss(self, output, batch):
        labels = batch[1].flatten()
        total = F.cross_entropy(output.logits.flatten(0, 1).float(), labels, reduction="sum")
        return oarlock.Mean(total, (labels != -100).sum())

    def defaults(self):
        return {"optimizer": "adamw", "lr": 1e-4, "clip_norm": 1.0}

    def plain_optimizer(self, weights):
        return torch.optim.AdamW(weights, lr=1e-4, fused=True)


class Gpt2(LanguageModel):
    rows, length, full_size = 16, 1024, (50304, 12, 768, 12)

    def model(self):
        sizes = dict(zip(("vocab_size", "n_layer", "n_embd", "n_head"), self.size, strict=True))
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0, use_cache=False)
        with torch.device(self.device):
            return GPT2LMHeadModel(config)


class Llama(LanguageModel):
    """Llama 3.2 1B's shape."""

    rows, length, full_size, has_liger = 4, 2048, (128256, 16, 2048, 32), True

    def model(self):
        vocabulary, layers, width, heads = self.size
        config = LlamaConfig(
            vocab_size=vocabulary,
            num_hidden_layers=layers,
            hidden_size=width,
            intermediate_size=4 * width,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            tie_word_embeddings=True,
            use_cache=False,
        )
        with torch.device(self.device):
            return LlamaForCausalLM(config)

    def flops_per_token(self):
        """As PaLM and torchtitan count: 6 for each weight of a matrix product, and attention without its mask."""
        vocabulary, layers, width, _ = self.size
        # Queries and output; keys and values, a quarter as wide; the MLP's three, four times as wide.
        in_a_block = (2 + 2 / 4 + 3 * 4) * width**2
        return 6 * (layers * in_a_block + vocabulary * width) + 12 * layers * width * self.length


class Lora(Llama):
    def model(self):
        return peft.get_peft_model(
            super().model().bfloat16(), peft.LoraConfig(r=16, target_modules="all-linear")
        )


WORKLOADS = {"gpt2": Gpt2, "llama1b": Llama, "lora1b": Lora, "resnet50": ResNet50, "resnet18": ResNet18}


def by_hand(task, contender):
    is_tuned = contender == "tuned"
    model = task.model().to(task.device).train()
    if channels_last := is_tuned and task.has_images:
        torch.backends.cudnn.benchmark = True
        model.to(memory_format=torch.channels_last)
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = task.plain_optimizer(weights)

    def forward_loss(inputs, labels):
        if contender == "liger":
            return model(inputs, shift_labels=labels).loss
        if channels_last:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        loss = task.loss(model(inputs), (inputs, labels))
        return loss.total / loss.count if isinstance(loss, oarlock.Mean) else loss

    if is_tuned:
        mode = "reduce-overhead" if task.wants_graphs and not task.is_rehearsal else None
        forward_loss = torch.compile(forward_loss, backend=BACKENDS[task.device], mode=mode)
    with contextlib.suppress(Finished):
        for inputs, labels in task.dataset("train"):
            torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast(task.device, torch.bfloat16):
                loss = forward_loss(inputs, labels)
            loss.backward()
            if limit := task.defaults().get("clip_norm"):
                torch.nn.utils.clip_grad_norm_(weights, limit)
            optimizer.step()
            optimizer.zero_grad()
    return task.stopwatch.readings()


def patch_in_liger(options):
    if options.liger_folder:
        sys.path.insert(0, options.liger_folder)
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    # Triton's interpreter cannot run these two.
    apply_liger_kernel_to_llama(**dict.fromkeys(("rms_norm", "swiglu"), options.device == "cuda"))


def measure(workload, contender, options):
    """Runs in a process of its own."""
    task = WORKLOADS[workload](options.device)
    if contender == "liger":
        patch_in_liger(options)
    if contender == "oarlock":
        compiling.BACKEND = BACKENDS[task.device]
        settings = {"precision": "bf16", "compile": True}
        if task.wants_graphs and not task.is_rehearsal:
            settings["cuda_graphs"] = True
        readings = by_oarlock(task, **settings | dict(each.split("=", 1) for each in options.settings))
    else:
        readings = by_hand(task, contender)
    speeds = [task.units / seconds for seconds in readings["seconds"]]
    gpu = "a rehearsal's H100" if task.is_rehearsal else torch.cuda.get_device_name()
    return readings | {"speeds": speeds, "speed": statistics.median(speeds), "gpu": gpu}


def measure_all(options):
    """The readings by workload and contender. Those of one that failed, say for lack of memory, are None."""
    results = {}
    for workload in options.workloads:
        for contender in options.contenders:
            if contender == "liger" and not WORKLOADS[workload].has_liger:
                continue
            try:
                (readings,) = local.run(partial(measure, workload, contender, options), 1)
                news = f"{readings['speed']:,.0f} a second, {readings['peak'] / 2**30:.1f} GiB"
            except (oarlock.TrainingFailed, oarlock.BadInput) as error:
                readings, news = None, f"failed: {error}"
            print(f"{workload}, {contender}: {news}", file=sys.stderr)
            results[workload, contender] = readings
    return results


def peak_tflops(gpu):
    """The data sheet's figure for dense bf16, or None for a GPU that the planner's table lacks."""
    words = re.findall(r"\w+", gpu.lower().replace("rtx ", "rtx"))
    return next((GPUS[word][2] for word in words if word in GPUS), None)


def print_results(results, options):
    def figures(readings):
        if readings is None:
            return "failed", "", ""
        return spread(readings["speeds"], 0), *(f"{readings[key] / 2**30:.1f}" for key in ("peak", "highest"))

    def ours_to(workload, other, key):
        ours, theirs = results.get((workload, "oarlock")), results.get((workload, other))
        return f"{ours[key] / theirs[key]:.2f}" if ours and theirs else ""

    def mfu(workload):
        if workload != "llama1b" or not (ours := results.get((workload, "oarlock"))):
            return ""
        if not (peak := options.peak_tflops or peak_tflops(ours["gpu"])):
            return f"give --peak-tflops for {ours['gpu']}"
        share = ours["speed"] * Llama(options.device).flops_per_token() / (peak * 1e12)
        return f"{share:.1%} of {peak:g} TFLOPS ({ours['gpu']})"

    print_table(
        ["Workload", "Contender", "Tokens or images/s", "Peak GiB", "With the warm-up"],
        ((*names, *figures(readings)) for names, readings in results.items()),
    )
    print_table(
        [
            "Oarlock's",
            "Speed to plain",
            "To tuned (target: 0.98)",
            "To Liger",
            "Peak memory to Liger's (target: 1.0 at most)",
            "MFU (target: 40%)",
        ],
        (
            (
                workload,
                *(ours_to(workload, other, "speed") for other in ("plain", "tuned", "liger")),
                ours_to(workload, "liger", "peak"),
                mfu(workload),
            )
            for workload in options.workloads
        ),
    )


def find_liger(options):
    """The folder to import Liger from, unless it is in this environment. Leaves Liger out if it cannot be had."""
    is_wanted = "liger" in options.contenders and any(WORKLOADS[each].has_liger for each in options.workloads)
    if not is_wanted or find_spec("liger_kernel"):
        return None
    try:
        return str(environments.packages_of("liger"))
    except subprocess.CalledProcessError:
        print("Liger could not be installed, and is left out", file=sys.stderr)
        options.contenders = [each for each in options.contenders if each != "liger"]
        return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--settings", nargs="+", default=[], metavar="KEY=VALUE", help="more for Oarlock")
    parser.add_argument(
        "--peak-tflops", type=float, help="dense bf16; the default is for the SXM model of the GPU"
    )
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("no GPU was found; rehearse with --device cpu")
    if options.device == "cpu" and "TRITON_INTERPRET" not in os.environ:
        # It lets Liger's kernels run on a CPU. Triton reads it on import, which has already happened.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"TRITON_INTERPRET": "1"})
    options.liger_folder = find_liger(options)
    print_results(results := measure_all(options), options)
    sys.exit(None in results.values())

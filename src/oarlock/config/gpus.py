"""The data sheets of known GPUs, for the planner and for MFU."""

import re

# GB, dense TFLOPS in float32 and in half precision, GB/s of memory, GB/s each way to the other GPUs of a host
GPUS = {
    "b200": (180, 75, 2250, 7700, 900),
    "h200": (141, 67, 989, 4800, 450),
    "h100": (80, 67, 989, 3350, 450),
    "a100": (80, 19.5, 312, 2039, 300),
    "a100-40gb": (40, 19.5, 312, 1555, 300),
    "v100": (32, 15.7, 125, 900, 150),
    "l40s": (48, 91.6, 362, 864, 16),
    "a10": (24, 31.2, 125, 600, 16),
    "l4": (24, 30.3, 121, 300, 16),
    "t4": (16, 8.1, 65, 320, 8),
    "rtx4090": (24, 82.6, 165, 1008, 16),
    "rtx3090": (24, 35.6, 71, 936, 16),
}
WITHOUT_BF16 = ("v100", "t4")
# Slower builds of those: TFLOPS in float32 and in half precision.
_VARIANTS = {
    ("h100", "pcie"): (51, 756),
    ("h100", "nvl"): (60, 835),
    ("h200", "nvl"): (60, 835),
    ("v100", "pcie"): (14, 112),
}
_OTHER_CHIPS = {"laptop", "mig", "ti", "d"}


def peak_flops(device_name: str, precision: str) -> float | None:
    """By CUDA's name for a GPU, in "fp32", "tf32", "bf16" or "fp16". None if that is not known."""
    words = set(re.findall(r"[a-z0-9]+", device_name.lower().replace("rtx ", "rtx")))
    if len(known := words & GPUS.keys()) != 1 or words & _OTHER_CHIPS:
        return None
    (name,) = known
    single, half = next(
        (_VARIANTS[name, word] for word in words if (name, word) in _VARIANTS), GPUS[name][1:3]
    )
    tf32 = single if name in WITHOUT_BF16 else half / 2
    teraflops = {"fp32": single, "tf32": tf32, "bf16": half, "fp16": half}.get(precision)
    return teraflops and teraflops * 1e12

"""Convert a DeepSpeed configuration to settings. Values that it leaves "auto" come from the flags and the task."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import hjson

from oarlock.compat.deepspeed import optimization
from oarlock.compat.keys import Conversion, Keys, flattened
from oarlock.config import files, resolve
from oarlock.config.layout import AUTO, Layout
from oarlock.config.training import Values
from oarlock.errors import BadInput

_ZERO = "zero_optimization"
_ZERO_TUNING = """
    contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions
    allgather_bucket_size allgather_sequential overlap_comm load_from_fp32_weights elastic_checkpoint sub_group_size
    cpu_offload_use_pin_memory ignore_unused_parameters round_robin_gradients memory_efficient_linear legacy_stage1
    zero_hpz_partition_size mics_hierarchical_params_gather pipeline_loading_checkpoint override_module_apply
    log_trace_cache_warnings enable_sanity_checks leaf_module parameter_alignment retain_gpu_grad_partition_until_step
"""
_STAGE_3_TUNING = """
    prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters max_reuse_distance
    gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save module_granularity_threshold
    use_all_reduce_for_fetch_params
"""
_OFFLOAD_TUNING = (
    "nvme_path pin_memory buffer_count buffer_size max_in_cpu pipeline_read pipeline_write fast_init ratio"
)
_WITHOUT_EFFECT = """
    wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger tensorboard csv_monitor wandb comet
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer activation_checkpointing checkpoint aio sparse_gradients
    disable_allgather graph_harvesting timers prescale_gradients gradient_predivide_factor
    use_data_before_expert_parallelism
"""


def expanded(
    explicit: Values, ranks: Callable[[], int], owns: tuple[bool, bool], say: Callable[[str], None]
) -> Values:
    """Replace the `deepspeed` setting with its file's settings. The other explicit settings win over them."""
    if "deepspeed" not in explicit:
        return explicit
    rest = {name: value for name, value in explicit.items() if name != "deepspeed"}
    conversion = read(explicit["deepspeed"], rest, ranks(), owns)
    for remark in conversion.remarks:
        say(remark)
    return conversion.values


def read(
    path: Path, flags: Values, ranks: int | None, owns: tuple[bool, bool] = (False, False)
) -> Conversion:
    """Convert the file, and lay `flags` over it. `owns` says whether the task has its own optimizer and schedule."""
    content = dict(flattened(parse(path)))
    automatic = dict.fromkeys(key for key, value in content.items() if value == "auto")
    keys = Keys(str(path), {key: value for key, value in content.items() if key not in automatic})
    if automatic:
        keys.remarks.append(f"left to the flags, the task and the defaults: {', '.join(automatic)}")
    layout = Layout.parse(flags.get("layout", ""))
    values = _batches(keys, flags, ranks and max(1, ranks // layout.ranks_per_sample), layout.dp)
    ranks = values.pop("dp_ranks") * layout.ranks_per_sample
    values |= _sharding(keys, flags, layout, ranks)
    values |= optimization.precision(keys, flags)
    values |= optimization.optimizer_and_schedule(keys, flags, automatic, owns)
    values |= {
        "clip_norm": keys.take("gradient_clipping", float),
        "print_freq": keys.take("steps_per_print", int),
    }
    if "gradient_clipping" not in content:
        values["clip_norm"] = 1.0
        keys.remarks.append(
            "gradient_clipping is absent, which is 1 since DeepSpeed 0.19.3; for none, set it to 0"
        )
    keys.no_effect(*_WITHOUT_EFFECT.split())
    keys.only_if("gradient_allreduce_op", "mean", "and Oarlock always takes the mean")
    keys.only_if("communication_data_type", "fp32", "and Oarlock sums in full precision; see --compress")
    keys.only_if("data_types.grad_accum_dtype", "fp32", "and Oarlock sums in full precision")
    sections = [
        key.partition(".")[0] for key in keys.left if key.count(".") == 1 and key.endswith(".enabled")
    ]
    for section in sections:
        if keys.take(f"{section}.enabled", bool):
            keys.refuse(section, "is enabled, and Oarlock has nothing like it; switch it off")
    keys.no_effect(*sections)
    remarks = keys.finish("is not a key that Oarlock knows; remove it, if it does not change the result")
    merged = resolve.layered(resolve.checked(values, str(path)), flags)
    return Conversion(merged | resolve.only(values, frozenset({"layout"})), remarks)


def parse(path: Path) -> dict[str, Any]:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content = {}
        for key, value in pairs:
            if key in content:
                raise BadInput(f"{path} gives {key} twice; remove one")
            content[key] = value
        return content

    try:
        content = hjson.loads(files.text_of(path, "DeepSpeed file"), object_pairs_hook=once_each)
    except hjson.HjsonDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}, is not JSON: {error.msg}") from None
    except (RecursionError, IndexError, OverflowError):
        content = None
    if not isinstance(content, dict) or not content:
        raise BadInput(f'{path} should hold one JSON object, such as {{"train_batch_size": 32}}')
    files.check_nesting(content, path)
    return content


def _batches(keys: Keys, flags: Values, dp_ranks: int | None, stated: int | None) -> Values:
    """Solve batch = micro-batch x accumulation steps x data-parallel ranks for the sizes that the file omits."""
    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    batch, micro, steps = sizes = [keys.take(name, int) for name in names]
    for name, size in zip(names, sizes, strict=True):
        if size is not None and size < 1:
            keys.refuse(name, f"is {size}, and should be 1 or more")
    if not (dp_ranks or stated or (batch and micro and steps)):
        keys.remarks.append("the batch sizes are those for one rank; for more, give --nproc")
    dp_ranks = dp_ranks or stated or (max(1, batch // (micro * steps)) if batch and micro and steps else 1)
    is_replaced = bool(flags.keys() & {"batch_size", "batch_size_per_rank", "micro_batch_size"})
    if not (batch or micro) and steps:
        batch = flags.get("batch_size") or flags.get("batch_size_per_rank", 0) * dp_ranks
        micro = None if batch else flags.get("micro_batch_size")
    if batch and (micro or steps):
        micro = micro or max(1, batch // (dp_ranks * (steps or 1)))
        if not is_replaced and batch != micro * (steps or max(1, batch // (dp_ranks * micro))) * dp_ranks:
            product = (
                f"{micro} a micro-batch, times {steps or 'a whole number of'} steps, times {dp_ranks} ranks"
            )
            keys.refuse(
                names[0], f"is {batch}, which is not {product}; change --nproc, or one of the three sizes"
            )
    elif micro:
        batch = micro * (steps or 1) * dp_ranks
    elif steps and steps > 1:
        keys.refuse(names[2], "needs a batch size to go with it; give --batch-size or --micro-batch-size")
    return {"batch_size": batch or None, "micro_batch_size": micro, "dp_ranks": dp_ranks}


def _sharding(keys: Keys, flags: Values, layout: Layout, ranks: int) -> Values:
    """Convert `zero_optimization` to the `layout` and `offload` settings."""
    stage = keys.take(f"{_ZERO}.stage", int) or int(bool(keys.take(_ZERO, bool)))
    if stage not in range(4):
        keys.refuse(f"{_ZERO}.stage", f"is {stage}, and should be 0, 1, 2 or 3")
        stage = 0
    offload = None
    for section, old, ours in [
        ("optimizer", "cpu_offload", "optimizer"),
        ("param", "cpu_offload_param", "parameters"),
    ]:
        device = keys.take(key := f"{_ZERO}.offload_{section}.device", str)
        if device not in (None, "none", "cpu"):
            keys.refuse(key, f'is {device!r}, and Oarlock offloads to the host\'s memory only; use "cpu"')
        if keys.take(f"{_ZERO}.{old}", bool) or device == "cpu":
            offload = ours
        keys.no_effect(*(f"{_ZERO}.offload_{section}.{name}" for name in _OFFLOAD_TUNING.split()))
    keys.no_effect(*(f"{_ZERO}.{name}" for name in _ZERO_TUNING.split()))
    keys.no_effect(
        *(f"{_ZERO}.{prefix}{name}" for name in _STAGE_3_TUNING.split() for prefix in ("stage3_", ""))
    )
    for name in ("weights", "nontrainable_weights", "gradients"):
        keys.only_if(
            f"{_ZERO}.zero_quantized_{name}", False, "and Oarlock does not round within a ZeRO group"
        )
    group = keys.take(f"{_ZERO}.mics_shard_size", int) or 0
    if flags.get("layout") == AUTO:
        keys.remarks.append("--layout auto takes the place of zero_optimization")
        return {}
    if stage and "layout" in flags and not layout.zero:
        keys.remarks.append(
            f"its ZeRO stage {stage} is added to --layout; for none, set the stage to 0 in the file"
        )
    layout = replace(
        layout, zero=layout.zero or stage, shard=layout.shard or (group if stage and group > 0 else None)
    )
    if offload == "parameters" and (layout.zero < 2 or ranks == layout.tp * layout.pp):
        offload = "optimizer"
        keys.remarks.append(
            "parameters are offloaded only where they are sharded over ranks, so the optimizer alone is"
        )
    return {"offload": offload} | ({"layout": str(layout)} if str(layout) else {})

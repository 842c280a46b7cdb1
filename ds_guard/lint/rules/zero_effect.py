"""Settings that are read, and change nothing."""

from __future__ import annotations

from ds_guard.config.schema import Key
from ds_guard.config.values import ABSENT, INVALID, UNKNOWN
from ds_guard.knowledge.frontends import TRANSFORMERS
from ds_guard.lint.reviews import training
from ds_guard.lint.rule import Reports, advice, remove, rule, set_to, warning
from ds_guard.lint.rules.examples import config, zero
from ds_guard.lint.run import Run, Setting

ZERO = "zero_optimization"
# The stages that use a key, besides the stage3_ keys.
_STAGES = {
    "sub_group_size": (3,),
    "zero_hpz_partition_size": (3,),
    "zero_quantized_weights": (3,),
    "zero_quantized_nontrainable_weights": (3,),
    "zero_quantized_gradients": (3,),
    "mics_shard_size": (3,),
    "round_robin_gradients": (1, 2),
}
# Copied from config to config, and harmless where they are not used.
_LEFTOVER_STAGES = {
    "allgather_partitions": (),
    "allgather_bucket_size": (1, 2),
    "reduce_bucket_size": (1, 2, 3),
    "reduce_scatter": (1, 2, 3),
    "overlap_comm": (1, 2, 3),
    "contiguous_gradients": (1, 2, 3),
}
_NEVER_USED = ("disable_allgather", "pipeline.stages", "pipeline.partition", "pipeline.seed_layers")
_SWITCHED = (
    "fp16",
    "bf16",
    "torch_autocast",
    "tensorboard",
    "wandb",
    "comet",
    "csv_monitor",
    "flops_profiler",
    "comms_logger",
)


def _zero_settings(run: Run) -> list[Setting]:
    if run.stage is UNKNOWN:
        return []
    return [
        s for s in run.written_settings if len(s.path) == 2 and s.path[0] == ZERO and s.value is not INVALID
    ]


def stages_using(key: Key) -> tuple[int, ...] | None:
    """Return None for a key that is not bound to some stages."""
    return (3,) if (key.alias or key.name).startswith("stage3_") else _STAGES.get(key.name)


def _asks_for_nothing(setting: Setting) -> bool:
    is_size = setting.key.name in ("zero_hpz_partition_size", "mics_shard_size")
    return setting.value is False or setting.value is ABSENT or (is_size and setting.value in (-1, 0, 1))


@rule("warning", zero(2, offload_param={"device": "cpu"}), zero(2))
def wrong_stage(run: Run) -> Reports:
    """A ZeRO setting that this stage does not use.

    Parameter offload, NVMe, ZeRO++ and the `stage3_` keys need stage 3; optimizer offload needs stage 1 or
    above. An absent stage is 0, which turns ZeRO off. That is a warning, and so is an offload that leaves
    everything on the GPU. Parameter offload beside a working optimizer offload is advice, since the stage
    offloads all that it can. So is any other key of another stage.
    """
    settings, stage = _zero_settings(run), run.at(f"{ZERO}.stage")
    if settings and not run.has(f"{ZERO}.stage"):
        yield warning(stage, "zero_optimization has no stage, so ZeRO is off", 'add "stage": 1, 2 or 3')
        return
    for setting in settings:
        stages = stages_using(setting.key)
        if stages and run.stage not in stages and not _asks_for_nothing(setting):
            message = f"{setting.path[-1]} has no effect at ZeRO stage {run.stage}"
            help = f"delete it, or use stage {stages[-1]}"
            yield advice(
                setting.path, message, help, on_key=True, also=stage, fix=remove(setting.path, safe=False)
            )
    if run.stage in (0, 1, 2):
        yield from _offloads(run)


def _offloads(run: Run) -> Reports:
    also = run.at(f"{ZERO}.stage")
    for what, old_name, first_stage in (("param", "cpu_offload_param", 3), ("optimizer", "cpu_offload", 1)):
        device = run.offload(what)
        path = run.at(f"{ZERO}.{old_name}" if run.value(f"{ZERO}.{old_name}") else f"{ZERO}.offload_{what}")
        if device in ("cpu", "nvme") and run.stage < first_stage:
            message = f"{path[-1]} has no effect at ZeRO stage {run.stage}"
            help, fix = f"use stage {max(2, first_stage)}, or delete it", remove(path, safe=False)
            if run.stage > 0 and run.offload("optimizer") in ("cpu", "nvme"):
                report, label = advice, "only the optimizer is offloaded"
            else:
                report, label = warning, "nothing is offloaded"
            yield report(path, message, help, on_key=True, also=also, fix=fix, label=label)
        elif device == "nvme":
            message, help = "NVMe offload needs ZeRO stage 3", 'use stage 3, or "cpu"'
            yield warning(
                (*path, "device"), message, help, also=also, label="the optimizer never reaches the drive"
            )


@rule("warning", config(fp16={"loss_scale": 0}), config(fp16={"enabled": False, "loss_scale": 0}))
def not_enabled(run: Run) -> Reports:
    """A block has settings, but lacks the key that switches it on."""
    for name in _SWITCHED:
        block = run.data.get(name)
        if block and isinstance(block, dict) and "enabled" not in block and name in run.release.keys:
            path, help = (name, "enabled"), 'add "enabled": true, or false to say that it is off'
            yield warning(
                path, f"{name} is off, since it has no enabled key", help, fix=set_to(path, True, safe=False)
            )
    for name in (f"{ZERO}.offload_param", f"{ZERO}.offload_optimizer"):
        if run.value(name) and not run.has(f"{name}.device"):
            message = f"{run.at(name)[-1]} has no device, so nothing is offloaded"
            yield warning(run.at(f"{name}.device"), message, 'add "device": "cpu"')


@rule(
    "warning",
    config(activation_checkpointing={"contiguous_memory_optimization": True}),
    config(activation_checkpointing={"partition_activations": True}),
    reviews=[training.checkpoints_in_another_way],
)
def activation_checkpointing(run: Run) -> Reports:
    """The `activation_checkpointing` block does not turn checkpointing on, or lacks what it needs.

    It only tunes `deepspeed.checkpointing`, which the model must call. Transformers models use torch's
    checkpointing, through the Trainer's `gradient_checkpointing`.
    """
    block = "activation_checkpointing"
    if not run.has(block):
        return
    tuned = [
        f"{block}.{name}"
        for name in ("partition_activations", "cpu_checkpointing", "contiguous_memory_optimization")
    ]
    if run.is_for_hugging_face and any(map(run.value, tuned)):
        message, help = (
            "this block does not checkpoint activations",
            "pass gradient_checkpointing=True to the Trainer",
        )
        yield warning((block,), message, help, on_key=True, only=TRANSFORMERS)
    elif run.value(tuned[2]) and (run.is_off(tuned[0]) or run.is_off(f"{block}.number_checkpoints")):
        message = "contiguous_memory_optimization needs partition_activations and number_checkpoints"
        label = "deepspeed.checkpointing.configure fails unless the script gives them"
        yield warning(run.at(tuned[2]), message, "add both, or set it to false", label=label)


@rule("advice", zero(2, allgather_partitions=True), zero(2))
def leftover_key(run: Run) -> Reports:
    """A harmless key that changes nothing here."""
    unused = [run.settings[name] for name in _NEVER_USED if run.has(name)]
    for setting in _zero_settings(run):
        stages = stages_using(setting.key) if _asks_for_nothing(setting) else None
        stages = _LEFTOVER_STAGES.get(setting.key.name, stages)
        if stages is not None and run.stage not in stages:
            unused.append(setting)
    for setting in unused:
        # Scripts often set the stage, and read the pipeline block themselves.
        path, is_never_used = setting.path, setting.key.name in ("allgather_partitions", "disable_allgather")
        fix = remove(path, safe=is_never_used)
        yield advice(path, f"{path[-1]} changes nothing here", "delete it", on_key=True, fix=fix)

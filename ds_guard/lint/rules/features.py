"""Features that exclude each other, or lack a setting that they need."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ds_guard.config import changes
from ds_guard.config.raw_values import BATCH_KEYS, dtype_name
from ds_guard.config.values import UNKNOWN, is_number, show
from ds_guard.lint.reviews import training
from ds_guard.lint.rule import Phase, Reports, error, rule, warning
from ds_guard.lint.rules.examples import SAVES, config, zero
from ds_guard.lint.run import Run

ZERO = "zero_optimization"
STAGE = f"{ZERO}.stage"
_SAMPLING = "data_efficiency.data_sampling"
_RANDOM_LTD = "data_efficiency.data_routing.random_ltd"
_NOT_OFFLOADED = "an optimizer that is not offloaded"
_SUMMED = {"gradient_allreduce_op": "sum"}


class _Feature(NamedTuple):
    key: str
    title: str
    phase: Phase
    excludes: Sequence[tuple[object, str, str]]
    """Whether the other thing is present, its key, and its name."""


def _has_block(run: Run, name: str) -> bool:
    return isinstance(run.value(name), dict)


def _features(run: Run) -> Iterator[_Feature]:
    """The features that are on, and that exclude others."""
    stage = f"ZeRO stage {run.stage}"
    excludes: list[tuple[object, str, str]]
    zenflow = (_has_block(run, f"{ZERO}.zenflow"), f"{ZERO}.zenflow", "ZenFlow")
    deepcompile = (run.value("compile.deepcompile"), "compile.deepcompile", "DeepCompile")
    if str(run.value("gradient_allreduce_op")).lower() == "sum":
        excludes = [(run.stage == 3, STAGE, stage), zenflow, deepcompile]
        yield _Feature("gradient_allreduce_op", "summing gradients", "config", excludes)
    if run.value(f"{ZERO}.compute_grad_norm") is False:
        key, title, clipping = (
            f"{ZERO}.compute_grad_norm",
            "compute_grad_norm false",
            run.value("gradient_clipping"),
        )
        yield _Feature(key, title, "config", [(run.stage in (0, 3), STAGE, stage)])
        in_fp32 = dtype_name(run.value("data_types.grad_accum_dtype")) == "fp32"
        excludes = [
            (
                is_number(clipping) and clipping > 0,
                "gradient_clipping",
                f"a gradient_clipping of {show(clipping)}",
            ),
            (run.offload("optimizer") in ("cpu", "nvme"), f"{ZERO}.offload_optimizer", "optimizer offload"),
            (
                run.stage == 1 and run.dtype == "bf16" and in_fp32,
                "data_types.grad_accum_dtype",
                "fp32 gradients in bf16",
            ),
            zenflow,
        ]
        yield _Feature(key, title, "initialize", excludes if run.stage in (1, 2) else [])
    if run.has("managed_gradient_accumulation") and run.is_off("managed_gradient_accumulation"):
        overlaps = run.stage in (0, 1) and run.value(f"{ZERO}.overlap_comm")
        excludes = [(overlaps, f"{ZERO}.overlap_comm", f"overlap_comm at {stage}"), deepcompile]
        yield _Feature("managed_gradient_accumulation", "unmanaged accumulation", "initialize", excludes)
    if zenflow[0]:
        on_gpu = run.stage in (1, 2) and run.offload("optimizer") == "none"
        excludes = [(run.stage == 0, STAGE, stage), (on_gpu, f"{ZERO}.offload_optimizer", _NOT_OFFLOADED)]
        yield _Feature(zenflow[1], "ZenFlow", "training", excludes)
    if _has_block(run, f"{ZERO}.reflow"):
        yield _Feature(f"{ZERO}.reflow", "Reflow", "config", [zenflow, deepcompile, *_reflow_excludes(run)])
    if run.value("amp.enabled"):
        excludes = [
            (run.stage in (1, 2, 3), STAGE, stage),
            (run.dtype in ("fp16", "bf16"), f"{run.dtype}.enabled", run.dtype),
        ]
        yield _Feature("amp.enabled", "Apex amp", "initialize", excludes)
    if is_number(size := run.value("tensor_parallel.autotp_size")) and size > 1:
        excludes = [
            (run.stage == 3 and not run.release.since(changes.AUTOTP_AT_STAGE_3), STAGE, stage),
            (run.value("quantization.subchannel.enabled"), "quantization.subchannel.enabled", "quantization"),
        ]
        yield _Feature("tensor_parallel.autotp_size", "AutoTP", "initialize", excludes)
    splits = is_number(size := run.value("sequence_parallel_size")) and size > 1
    if (
        splits
        and "autosp" in (run.value("compile.passes") or ())
        and run.release.since(changes.AUTOSP_CHECKED)
    ):
        excludes = [
            (run.stage in (2, 3), STAGE, stage),
            (run.is_off(deepcompile[1]), deepcompile[1], "DeepCompile off"),
        ]
        yield _Feature("compile.passes", "AutoSP", "initialize", excludes)
    if run.value("elasticity.enabled") and not run.written(("elasticity", "ignore_non_elastic_batch_info")):
        excludes = [(name in run.data, name, name) for name in BATCH_KEYS]
        yield _Feature("elasticity.enabled", "elasticity", "config", excludes)


def _reflow_excludes(run: Run) -> list[tuple[object, str, str]]:
    offload = f"{ZERO}.offload_optimizer"
    accumulation = dtype_name(run.value("data_types.grad_accum_dtype"))
    switches = ["torch_autocast.enabled", f"{offload}.super_offload"]
    switches += [f"{dtype}.{dtype}_master_weights_and_grads" for dtype in ("fp16", "bf16")]
    return [
        (run.stage in (0, 1, 2), STAGE, f"ZeRO stage {run.stage}"),
        (run.offload("optimizer") == "none", offload, _NOT_OFFLOADED),
        (run.value(f"{offload}.ratio") not in (1, UNKNOWN), f"{offload}.ratio", "partial offload"),
        (run.dtype == "fp32", "bf16.enabled", "fp32"),
        (str(run.value("optimizer.type")).lower() == "muon", "optimizer.type", "Muon"),
        (
            accumulation and run.dtype not in (accumulation, UNKNOWN),
            "data_types.grad_accum_dtype",
            "a second dtype",
        ),
        *((run.value(name), name, name) for name in switches),
    ]


@rule("error", zero(3, **SAVES) | _SUMMED, zero(2) | _SUMMED, reviews=[training.code_builds_no_pipeline])
def incompatible_features(run: Run) -> Reports:
    """Two features that DeepSpeed refuses to combine.

    This covers summed gradients, `compute_grad_norm`, unmanaged accumulation, ZenFlow, Reflow, AutoTP, AutoSP
    and, in the releases that have them, Apex amp and elasticity. A `pipeline` block with ZeRO-2 or ZeRO-3 is
    a warning, since only a PipelineModule makes it matter, and advice in a project that builds none.
    """
    for feature in _features(run):
        if present := [(key, name) for is_present, key, name in feature.excludes if is_present]:
            message = f"{feature.title} does not work with {' or '.join(name for _, name in present)}"
            help = "turn one of them off"
            yield error(feature.phase, run.at(feature.key), message, help, also=run.at(present[0][0]))
    if run.data.get("pipeline") and run.stage in (2, 3) and run.caller is None:
        message, label = (
            f"pipeline parallelism does not work with ZeRO stage {run.stage}",
            "a PipelineModule fails",
        )
        yield warning(
            ("pipeline",),
            message,
            "use stage 1, or delete the block",
            on_key=True,
            also=run.at(STAGE),
            label=label,
        )


@rule(
    "error",
    config(data_efficiency={"data_sampling": {"dynamic_batching": {"enabled": True}}}),
    config(data_efficiency={"data_sampling": {"dynamic_batching": {"enabled": True, "max_tokens": 4096}}}),
)
def missing_setting(run: Run) -> Reports:
    """A feature is switched on without a key that it needs."""
    needs: list[tuple[str, str, Phase]] = []
    if run.has("data_efficiency"):
        if run.value(f"{_SAMPLING}.dynamic_batching.enabled"):
            needs.append((f"{_SAMPLING}.dynamic_batching", "max_tokens", "config"))
        if run.value(f"{_SAMPLING}.curriculum_learning.enabled"):
            needs.append((f"{_SAMPLING}.curriculum_learning", "curriculum_metrics", "config"))
        if run.value(f"{_RANDOM_LTD}.enabled"):
            names = ("total_layer_num", "random_ltd_layer_num", "random_ltd_schedule")
            needs += [(_RANDOM_LTD, name, "initialize") for name in names]
    for name in ("amp", "curriculum_learning", "progressive_layer_drop"):
        if _has_block(run, name):
            needs.append((name, "enabled", "config"))
    for block, name, phase in needs:
        path = run.at(block)
        if name not in run.value(block):
            yield error(phase, (*path, name), f"{path[-1]} needs {name}", f'add "{name}"')


@rule(
    "error",
    config(quantization={"subchannel": {"forward": {"block_size": 100}}}),
    config(quantization={"subchannel": {"forward": {"block_size": 128}}}),
)
def feature_value(run: Run) -> Reports:
    """A value that ZenFlow, sub-channel quantization or `keep_in_fp32_modules` refuses."""
    if _has_block(run, f"{ZERO}.zenflow"):
        yield from _zenflow(run)
    for gemm in ("forward", "dx", "dw") if run.has("quantization") else ():
        yield from _gemm(run, f"quantization.subchannel.{gemm}")
    name = "data_types.keep_in_fp32_modules"
    if isinstance(patterns := run.value(name), list) and not all(isinstance(one, str) for one in patterns):
        yield error(
            "config", run.at(name), "keep_in_fp32_modules must hold texts", "list module name patterns"
        )


def _zenflow(run: Run) -> Reports:
    names = [f"{ZERO}.zenflow.{name}" for name in ("select_strategy", "select_interval", "update_interval")]
    strategy, select, update = map(run.value, names)
    if strategy not in ("auto", "step", "epoch", UNKNOWN):
        yield error(
            "config", run.at(names[0]), f"select_strategy cannot be {show(strategy)}", 'use "step" or "epoch"'
        )
    for name, interval in zip(names[1:], (select, update), strict=True):
        if isinstance(interval, str) and interval != "auto":
            yield error(
                "config", run.at(name), f"{run.at(name)[-1]} cannot be {show(interval)}", "use a whole number"
            )
    if is_number(update) and update < 1 and run.release.since(changes.ZENFLOW_INTERVAL_CHECKED):
        yield error("config", run.at(names[2]), "update_interval must be at least 1", "use 4")
    if (strategy == "auto" and is_number(select)) or (strategy in ("step", "epoch") and select == "auto"):
        message = "select_strategy and select_interval must be given together"
        yield error("initialize", run.at(names[1]), message, "give both, or neither", also=run.at(names[0]))
    elif strategy == "step" and is_number(select) and is_number(update) and 0 != select < update:
        message = "select_interval must be at least update_interval"
        yield error("initialize", run.at(names[1]), message, f"use {update} or more", also=run.at(names[2]))


def _gemm(run: Run, block: str) -> Reports:
    kind, size, rotation = (
        run.value(f"{block}.{name}") for name in ("format", "block_size", "hadamard_size")
    )
    if size not in (0, 32, 64, 128, 256, UNKNOWN) or (size == 0 and kind == "int8"):
        help = "use 32, 64, 128 or 256, or 0 with an FP8 format"
        yield error("config", run.at(f"{block}.block_size"), f"block_size cannot be {size}", help)
    elif (
        rotation
        and is_number(size)
        and (size or kind != "none")
        and rotation not in [2**n for n in range(1, 9) if 2**n <= size]
    ):
        message, help = f"hadamard_size cannot be {rotation}", "use 0, or a power of two up to block_size"
        yield error("config", run.at(f"{block}.hadamard_size"), message, help)


@rule("warning", config(autotuning={"enabled": True}), config(autotuning={"enabled": False}))
def autotuning_enabled(run: Run) -> Reports:
    """With autotuning enabled, the engine exits after a few profiled steps.

    That is right for the launcher's `--autotuning` trials, and ends any other run.
    """
    if run.value("autotuning.enabled") and run.caller is None:
        message, help = "this config is for autotuning trials", "disable it for the real run"
        yield warning(
            run.at("autotuning.enabled"), message, help, label="the process exits after a few steps"
        )

"""Which dtypes go together."""

from __future__ import annotations

from typing import Any

from ds_guard.config import changes
from ds_guard.config.raw_values import dtype_name
from ds_guard.config.values import UNKNOWN, show
from ds_guard.lint.derived.optimizer_class import optimizer_class
from ds_guard.lint.reviews import usage
from ds_guard.lint.rule import Reports, advice, error, error_or_warning, remove, rule, set_to, warning
from ds_guard.lint.rules.examples import BF16, config, zero
from ds_guard.lint.run import Run

_BF16_MASTER = BF16 | {"bf16_master_weights_and_grads": True}


def may_use_bf16_optimizer(run: Run) -> bool:
    """ZeRO-1 in bf16 with fp32 gradients has an optimizer of its own, without the ZeRO optimizer's checks."""
    in_fp32 = dtype_name(run.value("data_types.grad_accum_dtype")) == "fp32"
    return run.stage == 1 and in_fp32 and run.dtype in ("bf16", UNKNOWN) and run.offload("optimizer") != "cpu"


@rule("error", config(fp16={"enabled": True}, bf16=BF16), config(fp16={"enabled": False}, bf16=BF16))
def fp16_and_bf16(run: Run) -> Reports:
    """fp16 and bf16 are both enabled. Setting both to "auto" is fine: the front end picks one."""
    if run.value("fp16.enabled") and run.value("bf16.enabled"):
        path, help = run.at("fp16.enabled"), "disable one; bf16 is the safer where the GPU has it"
        fix = set_to(path, False, safe=False)
        yield error(
            "config", path, "fp16 and bf16 cannot both be enabled", help, also=run.at("bf16.enabled"), fix=fix
        )


@rule(
    "error",
    config(bf16=BF16, data_types={"grad_accum_dtype": "fp32"}),
    zero(1) | {"bf16": BF16, "data_types": {"grad_accum_dtype": "fp32"}},
)
def dtype_mismatch(run: Run) -> Reports:
    """A dtype does not go with the model's precision.

    Without ZeRO, gradients are accumulated in the model's own dtype, and `param_dtype` can only repeat it.
    """
    if run.dtype == "bf16" and str(run.value("communication_data_type")).lower() == "fp16":
        message, label = "bf16 gradients are reduced in fp16", "without loss scaling, small ones become zero"
        yield warning(("communication_data_type",), message, 'use "bf16" or "fp32"', label=label)
    if run.dtype is UNKNOWN or not run.has("data_types"):
        return
    asked = dtype_name(run.value("data_types.param_dtype"))
    if asked and asked != run.dtype:
        message = f"param_dtype is {asked}, but the model is in {run.dtype}"
        yield error(
            "initialize",
            run.at("data_types.param_dtype"),
            message,
            "enable that precision, or delete the key",
        )
    asked = dtype_name(run.value("data_types.grad_accum_dtype"))
    if asked == "int8" and run.stage in (1, 2, 3):
        on_gpu = run.stage == 1 and run.offload("optimizer") == "none"
        crashes = on_gpu and run.release.since(changes.INT8_GRADIENTS_CRASH)
        path, message = run.at("data_types.grad_accum_dtype"), "int8 cannot hold gradients"
        yield error_or_warning("training" if crashes else None, path, message, 'use "fp32"')
    if asked and run.stage == 0 and asked not in _accumulation_dtypes(run):
        path = run.at("data_types.grad_accum_dtype")
        message = f"without ZeRO, a model in {run.dtype} cannot accumulate gradients in {asked}"
        if (run.dtype, asked) == ("bf16", "fp32"):
            message += f" (removed in DeepSpeed {changes.BF16_FP32_ACCUMULATION_NEEDS_ZERO})"
        yield error(
            "initialize", path, message, "use ZeRO stage 1, or delete the key", fix=remove(path, safe=False)
        )


def _accumulation_dtypes(run: Run) -> list[Any]:
    if run.dtype != "bf16":
        return [run.dtype]
    in_pipeline = run.caller.has_own_groups if run.caller else "pipeline" in run.data
    allowed = {
        "bf16": in_pipeline or run.release.since(changes.BF16_ACCUMULATES_IN_BF16),
        "fp32": not run.release.since(changes.BF16_FP32_ACCUMULATION_NEEDS_ZERO),
    }
    return [name for name, works in allowed.items() if works]


@rule(
    "error",
    zero(2) | {"bf16": _BF16_MASTER},
    zero(2) | {"bf16": _BF16_MASTER | {"bf16_optimizer_states": True}},
)
def master_weights(run: Run) -> Reports:
    """16-bit master weights without what they need.

    They need ZeRO, and optimizer offload with DeepSpeed's CPU Adam. With `bf16_optimizer_states`, bf16 master
    weights also work without offload.
    """
    states = "bf16.bf16_optimizer_states"
    if run.value(states) and run.is_off("bf16.bf16_master_weights_and_grads"):
        message = "bf16_optimizer_states needs bf16_master_weights_and_grads"
        yield error("config", run.at(states), message, "enable both, or neither")
    stages = (1, 2, 3) if run.release.since(changes.MASTER_WEIGHTS_AT_EVERY_STAGE) else (2,)
    for name in ("fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads"):
        if not run.value(name) or run.stage is UNKNOWN:
            continue
        path, offload = run.at(name), run.offload("optimizer")
        if run.stage not in stages:
            message = f"{path[-1]} does not work at ZeRO stage {run.stage}"
            yield error(
                "config",
                path,
                message,
                "use stage 2, or delete the key",
                also=run.at("zero_optimization.stage"),
            )
        elif may_use_bf16_optimizer(run) or (name[:4] == "bf16" and run.value(states) and offload == "none"):
            continue
        elif offload == "none" or optimizer_class(run) not in (None, "DeepSpeedCPUAdam"):
            message = f"{path[-1]} needs optimizer offload with DeepSpeed's CPU Adam"
            yield error(
                "initialize", path, message, "offload an Adam or AdamW without torch_adam, or delete the key"
            )


@rule(
    "error",
    config(torch_autocast={"enabled": True, "dtype": "bf16", "lower_precision_safe_modules": ["Linear"]}),
    config(
        torch_autocast={"enabled": True, "dtype": "bf16", "lower_precision_safe_modules": ["torch.nn.Linear"]}
    ),
)
def autocast(run: Run) -> Reports:
    """`torch_autocast` names modules that cannot be imported, or joins a mode that it excludes."""
    if not run.has("torch_autocast"):
        return
    name = "torch_autocast.lower_precision_safe_modules"
    modules, is_on = run.value(name), run.value("torch_autocast.enabled")
    help = 'list full import paths, such as ["torch.nn.Linear"]'
    if isinstance(modules, list) and not all(isinstance(module, str) for module in modules):
        yield error("config", run.at(name), "lower_precision_safe_modules must hold texts", help)
    elif (
        is_on and isinstance(modules, (list, str, dict)) and any("." not in str(module) for module in modules)
    ):
        yield error("initialize", run.at(name), f"DeepSpeed cannot import {show(modules)}", help)
    if not is_on:
        return
    path = run.at("torch_autocast.enabled")
    excluded = ["zero_optimization.zero_quantized_weights"]
    if not run.release.since(changes.AUTOCAST_JOINS_HALF_PRECISION):
        excluded += ["fp16.enabled", "bf16.enabled"]
    for other in filter(run.value, excluded):
        yield error("initialize", path, f"torch_autocast excludes {other}", "disable one", also=run.at(other))
    if dtype_name(run.value("torch_autocast.dtype")) in ("fp32", "int8"):
        yield warning(run.at("torch_autocast.dtype"), "autocast only lowers to bf16 or fp16", 'use "bf16"')


@rule(
    "warning",
    zero(2) | {"bf16": BF16 | {"check_grad_overflow": False}},
    zero(2) | {"bf16": BF16},
    reviews=[usage.named_for_inference],
)
def overflow_check(run: Run) -> Reports:
    """In bf16, nothing stops a non-finite gradient from reaching the weights.

    `bf16.check_grad_overflow` covers ZeRO-1 and ZeRO-2. It was added in 0.17.1, and its default changed to
    true in 0.19.3. ZeRO-3 has checked since 0.19.8. `ds_guard.initialize` checks on every release.
    Where the release has no key for the check, the finding is only advice.
    """
    if run.is_off("bf16.enabled") or run.stage not in (1, 2, 3):
        return
    name, label = "bf16.check_grad_overflow", "one bad gradient is written into the weights"
    since = changes.EVERY_STAGE_CHECKS_GRADIENTS
    if run.stage == 3 or may_use_bf16_optimizer(run) or name not in run.release.keys:
        if not run.release.since(since):
            message = f"DeepSpeed {run.release.name} does not check these bf16 gradients (added in {since})"
            yield advice(run.at("bf16.enabled"), message, "upgrade, or use ds_guard.initialize", label=label)
    elif run.is_off(name):
        message = "the check for non-finite bf16 gradients is off"
        if not run.has(name):
            message += " (its default changed in 0.19.3)"
        fix = set_to(run.at(name), True, safe=False)
        yield warning(run.at(name), message, 'set "check_grad_overflow": true', fix=fix, label=label)

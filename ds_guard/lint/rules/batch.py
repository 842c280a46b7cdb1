"""train_batch_size = micro-batch x accumulation steps x data-parallel ranks."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ds_guard.config import changes
from ds_guard.config.raw_values import BATCH_KEYS
from ds_guard.config.values import UNKNOWN, is_finite, is_number, show
from ds_guard.lint.finding import Finding
from ds_guard.lint.options import LintOptions
from ds_guard.lint.reviews import training
from ds_guard.lint.rule import Phase, Reports, error, error_or_warning, rule, set_to, warning
from ds_guard.lint.rules.examples import config
from ds_guard.lint.rules.hugging_face import using_accelerate
from ds_guard.lint.run import Run

TOTAL, MICRO, STEPS = BATCH_KEYS
_ONE_RANK = LintOptions(world_size=1, frontend="deepspeed")


@rule(
    "error",
    {STEPS: 2},
    config(**{STEPS: 2}),
    reviews=[training.code_adds_a_batch_size, training.needs_no_batch_size],
)
def batch_size(run: Run) -> Reports:
    """No batch size is given, or one of the three batch keys is not a positive whole number."""
    if run.value("elasticity.enabled"):
        return
    if run.value(TOTAL) is None and run.value(MICRO) is None:
        message = f"neither {MICRO} nor {TOTAL} is given"
        yield error("config", (MICRO,), message, f'add "{MICRO}", as a number or, for Transformers, "auto"')
    for name in BATCH_KEYS:
        value = run.value(name)
        if is_number(value) and not value > 0:
            yield error("config", (name,), f"{name} must be above 0", "use a positive whole number")
        elif value == math.inf and not _infinities_balance(run):
            yield error("config", (name,), f"{name} must be finite", "use a positive whole number")
        elif isinstance(value, float) and not value.is_integer():
            message = f"{name} is {show(value)}, which is no whole number"
            yield warning((name,), message, "use a whole number", label="batches are not formed as written")


@rule(
    "error",
    config(**{STEPS: 3, TOTAL: 12}),
    config(**{STEPS: 3, TOTAL: 6}),
    options=_ONE_RANK,
)
def batch_mismatch(run: Run) -> Reports:
    """The batch sizes do not fit each other or the number of ranks.

    train_batch_size must equal train_micro_batch_size_per_gpu x gradient_accumulation_steps x the number of
    data-parallel ranks. Without `--world-size` the rule asks whether any number of ranks can fit. Sequence
    parallelism in the config is divided out; for model or pipeline parallelism that is set up in code, pass
    the data-parallel size as the world size.
    """
    total, micro, steps = (run.value(name) for name in BATCH_KEYS)
    if not _is_size(total) or run.value("elasticity.enabled"):
        return
    if not all(value is None or value is UNKNOWN or _is_size(value) for value in (micro, steps)):
        return
    ranks = run.data_parallel_size
    if not _fits(total, micro, steps, ranks):
        report = _mismatch(total, micro, steps, ranks)
        if (
            ranks
            and run.caller is None
            and "pipeline" in run.data
            and _fits_fewer(total, micro, steps, ranks)
        ):
            label = "it fits only if pipeline stages take the other ranks"
            report = replace(report, severity="warning", phase=None, label=label)
        yield report
    elif STEPS not in run.data and run.is_for_hugging_face and not _fits(total, micro, 1, ranks):
        report = _mismatch(total, micro, 1, ranks)
        yield replace(
            report, message=f"{report.message} (an absent {STEPS} is taken as 1)", only=using_accelerate(run)
        )


def _infinities_balance(run: Run) -> bool:
    total, *factors = (run.value(name) for name in BATCH_KEYS)
    return total is None or (total == math.inf and math.inf in factors and None not in factors)


def _is_size(value: Any) -> bool:
    return is_finite(value) and 0 < value < 2**200


def bad_sequence_size_fails(run: Run) -> bool:
    """Earlier releases swallow the exception, and groups that the caller brings leave the key unread."""
    has_own_groups = run.caller is not None and run.caller.has_own_groups
    return run.release.since(changes.SEQUENCE_SIZE_CHECKED) and not has_own_groups


def _fits(total: float, micro: Any, steps: Any, ranks: float | None) -> bool:
    """An absent or unknown factor may be any positive whole number."""
    known = [factor for factor in (micro, steps, ranks) if factor]
    product = math.prod(known)
    return bool(total == product if len(known) == 3 else total % product == 0)


def _fits_fewer(total: float, micro: Any, steps: Any, ranks: float) -> bool:
    stages = (count for count in range(2, min(int(ranks), 4096) + 1) if ranks % count == 0)
    return any(_fits(total, micro, steps, ranks / count) for count in stages)


def _mismatch(total: float, micro: Any, steps: Any, ranks: float | None) -> Finding:
    factors = {MICRO: micro, STEPS: steps, "data-parallel ranks": ranks}
    known = {name: value for name, value in factors.items() if value}
    product = math.prod(known.values())
    terms = " x ".join(f"{name} ({value:.10g})" for name, value in known.items())
    relation = "is not" if len(known) == 3 else "is no multiple of"
    message = f"{TOTAL} ({total:.10g}) {relation} {terms}"
    if not ranks:
        message += ", so no world size fits"
    help = f"use {'' if len(known) == 3 else 'a multiple of '}{product:.10g}"
    if micro:
        help += f", or delete {TOTAL} and let DeepSpeed work it out"
    fix = set_to((TOTAL,), int(product), safe=False) if len(known) == 3 and product == int(product) else None
    return error("config", (TOTAL,), message, help, also=(MICRO if micro else STEPS,), fix=fix)


@rule(
    "error",
    config(sequence_parallel_size=2, data_parallel_size=1),
    config(sequence_parallel_size=1, data_parallel_size=1),
    options=_ONE_RANK,
)
def parallel_size(run: Run) -> Reports:
    """Sequence, tensor, expert or ZeRO++ groups cannot be formed from the ranks."""
    world = run.world_size
    sequence, data = run.value("sequence_parallel_size"), run.value("data_parallel_size")
    own_groups = run.caller is not None and run.caller.has_own_groups
    if is_number(sequence) and not _is_size(sequence):
        phase: Phase | None = "config" if bad_sequence_size_fails(run) else None
        message = "sequence_parallel_size must be a positive whole number"
        yield error_or_warning(phase, ("sequence_parallel_size",), message, "use 1 to turn it off")
    if world is None:
        return
    if _is_size(sequence) and _is_size(data) and sequence * data != world and not own_groups:
        message = f"sequence_parallel_size x data_parallel_size is {sequence * data}, with {world} ranks"
        phase = "initialize" if sequence * data > world else None
        help = "make their product the world size"
        yield error_or_warning(
            phase, ("sequence_parallel_size",), message, help, also=("data_parallel_size",)
        )
    sizes = {
        "tensor_parallel.autotp_size": True,
        "expert_parallel.autoep_size": run.value("expert_parallel.enabled"),
        "zero_optimization.zero_hpz_partition_size": run.stage == 3,
        "zero_optimization.mics_shard_size": run.stage == 3,
    }
    for name, applies in sizes.items():
        size = run.value(name)
        if applies and _is_size(size) and world % size:
            path = run.at(name)
            message = f"{path[-1]} ({size}) does not divide the world size ({world})"
            if size > world and "hpz" in name:
                yield warning(
                    path, message, "use the number of GPUs in a node", label=f"it is cut to {world}"
                )
            else:
                yield error("initialize", path, message, f"use a divisor of {world}")

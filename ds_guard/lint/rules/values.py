"""Values of the wrong type, outside their range, or not among the choices."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from ds_guard.config import changes
from ds_guard.config.conversion import broken_bound, convert, expected, one_of
from ds_guard.config.raw_values import BATCH_KEYS, CHOICES, dtype_name, raw_type
from ds_guard.config.values import INVALID, UNKNOWN, is_finite, is_number, kind_of, show, unquoted
from ds_guard.knowledge.frontends import EVERY, FILLED, PLAIN
from ds_guard.knowledge.versions import Versions
from ds_guard.lint.finding import Finding
from ds_guard.lint.rule import Phase, Reports, advice, error, error_or_warning, rule, set_to, warning
from ds_guard.lint.rules.batch import bad_sequence_size_fails
from ds_guard.lint.rules.examples import config, zero
from ds_guard.lint.run import Run, Setting, dotted, is_auto
from ds_guard.lint.spelling import nearest

_NOUNS = {"dict": "an object", "bool": "true or false", "float": "a number"}
_THROUGH_INT = [f"data_efficiency.data_sampling.dynamic_batching.{end}_batch_size" for end in ("min", "max")]
_PROFILER_NUMBERS = ("profile_step", "module_depth", "top_modules", "recompute_fwd_factor")


@rule("error", config(gradient_clipping="1.0"), config(gradient_clipping=1.0))
def wrong_type(run: Run) -> Reports:
    """A value of the wrong type, such as a number in quotes.

    Outside its pydantic blocks DeepSpeed converts nothing: a quoted number crashes where it is first used,
    and the text "false" counts as true. In Hjson, Python's `False` is such a text.
    """
    for setting in run.written_settings:
        key = setting.key
        if setting.value is INVALID and _is_rounded_by_release(run, setting):
            label = f"the pinned release rounds it; DeepSpeed refuses it from {changes.PYDANTIC_2} on"
            yield replace(_wrong(setting, expected(key), None, label), severity="advice")
        elif setting.value is INVALID and "choice" not in key.types:
            yield _wrong(setting, expected(key), "config")
        elif key.raw and setting.value is not UNKNOWN and (report := _wrong_raw(run, setting)):
            yield report


def _is_rounded_by_release(run: Run, setting: Setting) -> bool:
    """Pydantic 1, in the releases before the data, takes a fraction for a whole number."""
    is_older = Versions.parse(f"<{changes.PYDANTIC_2}").covers(
        run.release.packages.get("deepspeed", Versions())
    )
    return is_older and "int" in setting.key.types and is_finite(setting.written)


def _wrong_raw(run: Run, setting: Setting) -> Finding | None:
    key, value = setting.key, setting.value
    wanted = raw_type(key)
    if wanted == "choice" or (wanted == "dict" and isinstance(value, dict)):
        return None
    if key.path == "optimizer.params" and run.value("optimizer.type") is None:
        return None
    noun = _NOUNS.get(wanted or "", "text" if key.path == "optimizer.type" else "of another type")
    if kind_of(value) in key.refuses and not (
        setting.path == ("bfloat16",) and run.data.get("bf16") is not None
    ):
        return _wrong(setting, noun, "config")
    if key.path in _THROUGH_INT and not _int_takes(value):
        return _wrong(setting, "a whole number", "config")
    if key.path == "sequence_parallel_size" and not is_number(value):
        return _wrong(setting, noun, "config" if bad_sequence_size_fails(run) else None)
    if wanted == "float" and not is_number(value) and (value is not None or key.default is not None):
        report = _wrong(setting, noun, _first_use(run, key.path))
        if key.path == "steps_per_print" and run.is_for_hugging_face:
            return replace(report, only=PLAIN)
        return report
    if wanted == "float" and isinstance(value, bool):
        report = _wrong(setting, noun, None, f"it counts as {int(value)}")
        # False turns clipping off, and true gives its usual threshold.
        return replace(report, severity="advice") if key.path == "gradient_clipping" else report
    if wanted == "bool" and value is not None and not is_number(value) and not is_auto(value):
        report = _wrong(setting, noun, None, f"it counts as {show(bool(value))}")
        return replace(report, severity="advice") if str(value).lower() == "true" else report
    return None


def _int_takes(value: Any) -> bool:
    try:
        int(value)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def _first_use(run: Run, name: str) -> Phase | None:
    """When DeepSpeed first computes with a raw number, if it ever does."""
    block, _, last = name.rpartition(".")
    if name in BATCH_KEYS:
        return None if run.value("elasticity.enabled") else "config"
    if name in ("gradient_clipping", "steps_per_print"):
        return "training"
    if name == "gradient_predivide_factor":
        return "training" if predivides(run) else None
    if block == "flops_profiler" and last in _PROFILER_NUMBERS and run.value("flops_profiler.enabled"):
        return "training"
    if block == "aio" and run.stage == 3 and "nvme" in (run.offload("optimizer"), run.offload("param")):
        return "initialize"
    if block == "fp16" and run.value("fp16.enabled") and last in ("loss_scale", "loss_scale_window"):
        return "training" if last == "loss_scale" or run.value("fp16.loss_scale") == 0 else None
    return None


def predivides(run: Run) -> bool:
    """Whether gradients are reduced by the code that divides by gradient_predivide_factor."""
    if run.value("prescale_gradients") or str(run.value("gradient_allreduce_op")).lower() == "sum":
        return False
    return bool(run.stage == 0 or (run.stage in (1, 2) and run.is_off("zero_optimization.reduce_scatter")))


def _wrong(setting: Setting, noun: str, phase: Phase | None, label: str = "") -> Finding:
    path, key, written = setting.path, setting.key, setting.written
    message = f"{path[-1]} must be {noun}, not {'the text ' * isinstance(written, str)}{show(written)}"
    meant = _meant(setting)
    if meant is not INVALID:
        is_rounded = isinstance(written, float)
        fix = set_to(path, meant, safe=not is_rounded or key.path.startswith("zero_optimization."))
        is_quoted = isinstance(written, str) and not key.block
        help = f"write {json.dumps(meant)}" + (", without quotes" if is_quoted else "")
        return error_or_warning(phase, path, message, help, fix=fix, label=label)
    default = "" if key.default is None or key.block else f", or delete the key to get {show(key.default)}"
    return error_or_warning(phase, path, message, f"write {noun}{default}", label=label)


def _meant(setting: Setting) -> Any:
    """The one value that was clearly meant, or INVALID."""
    key, written = setting.key, setting.written
    if "device" in key.members:
        return {"device": written} if written in key.members["device"].choices else INVALID
    if key.block:
        return {"enabled": written} if isinstance(written, bool) and "enabled" in key.members else INVALID
    meant = unquoted(written)
    if "int" in key.types and isinstance(written, float) and is_finite(written) and 1 <= written < 2**63:
        meant = int(written)
    if meant is INVALID or not key.raw:
        return meant if meant is INVALID else convert(key, meant)
    wanted = raw_type(key)
    if isinstance(meant, bool) or wanted == "bool":
        return bool(meant) if wanted == "bool" and meant in (0, 1) else INVALID
    return meant if wanted == "float" and meant is not None else INVALID


@rule("error", zero(2, offload_optimizer={"device": "gpu"}), zero(2, offload_optimizer={"device": "none"}))
def invalid_choice(run: Run) -> Reports:
    """A value that is not among the key's choices."""
    for setting in run.written_settings:
        key, value = setting.key, setting.value
        if value is INVALID and "choice" in key.types:
            yield _not_a_choice(setting, key.choices, "config")
        elif key.path in CHOICES and value is not UNKNOWN:
            words, any_case = CHOICES[key.path]
            word = value.lower() if any_case and isinstance(value, str) else value
            if kind_of(value) in key.refuses and word not in words:
                yield _not_a_choice(setting, words, "config")
            elif value is not None and word not in words:
                yield _not_a_choice(setting, words, _choice_is_read(run, key.path))


def _choice_is_read(run: Run, name: str) -> Phase | None:
    unread = {
        "data_types.buffer_dtype": run.dtype == "fp32",
        "data_types.grad_accum_dtype": not run.trains and run.stage == 0 and run.dtype != "bf16",
        "sparse_attention.mode": False,
    }
    if name.startswith("expert_parallel."):
        return "initialize" if run.value("expert_parallel.enabled") else None
    return None if unread.get(name) else "initialize"


def _not_a_choice(setting: Setting, choices: Any, phase: Phase | None) -> Finding:
    written = setting.written
    message = f"{setting.path[-1]} cannot be {show(written)}"
    meant = _meant_choice(written, choices) if isinstance(written, str) else []
    if len(meant) == 1:
        help, fix = f"did you mean {show(meant[0])}?", set_to(setting.path, meant[0])
        return error_or_warning(phase, setting.path, message, help, fix=fix)
    return error_or_warning(phase, setting.path, message, f"use {one_of(choices[:5])}")


def _meant_choice(written: str, choices: Any) -> list[Any]:
    word = written.removesuffix(",").lower()  # Hjson keeps the comma after unquoted text
    same = [choice for choice in choices if choice in (word, dtype_name(word), unquoted(written))]
    # "gpu" and "fp64" are close to a choice, and mean something else.
    if same or len(word) <= 4:
        return same[:1]
    return nearest(word, (choice for choice in choices if isinstance(choice, str)))


@rule("error", config(steps_per_print=0), config(steps_per_print=100))
def out_of_range(run: Run) -> Reports:
    """A number outside the range that DeepSpeed accepts, or a zero that it divides by."""
    for setting in run.written_settings:
        if not setting.key.raw and (bound := broken_bound(setting.key, setting.value)):
            message = f"{setting.path[-1]} must be {bound}, not {show(setting.written)}"
            default = show(setting.key.default)
            yield error("config", setting.path, message, f"use such a value; the default is {default}")
    if run.value("steps_per_print") == 0:
        help = "use a large number to print rarely"
        only = PLAIN if run.is_for_hugging_face else EVERY
        message, label = "steps_per_print must not be 0", "DeepSpeed divides by this in the first step"
        yield error("training", ("steps_per_print",), message, help, only=only, label=label)
    if run.value("gradient_predivide_factor") == 0:
        path, message = ("gradient_predivide_factor",), "gradient_predivide_factor must not be 0"
        yield error_or_warning(
            "training" if predivides(run) else None, path, message, "use 1.0 (the default)"
        )
    clipping = run.value("gradient_clipping")
    if is_number(clipping) and not clipping >= 0:
        message = f"a gradient_clipping of {show(clipping)} turns clipping off"
        yield warning(("gradient_clipping",), message, "use 1.0 to clip, or 0 to say that it is off")


@rule("advice", zero(2, overlap_comm="true"), zero(2, overlap_comm=True))
def quoted_value(run: Run) -> Reports:
    """A number or a bool in quotes, in a block that converts it."""
    for path, _, written, value in run.written_settings:
        if isinstance(written, str) and is_finite(value):
            value = int(value) if isinstance(value, float) and value.is_integer() else value
            # The front ends read some keys themselves, and convert nothing.
            fix = set_to(path, value, safe=run.frontends == PLAIN or dotted(path) not in FILLED)
            yield advice(path, f"{path[-1]} is in quotes", f"write {show(value)}", fix=fix)

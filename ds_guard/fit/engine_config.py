"""The config that DeepSpeed gets for a job, in the form that the tracer takes."""

from __future__ import annotations

from typing import Any

from ds_guard.config.values import UNKNOWN, as_bool
from ds_guard.errors import UsageError
from ds_guard.fit import likely
from ds_guard.fit.assumption import Assumption
from ds_guard.fit.frameworks.training import Training
from ds_guard.knowledge.frontends import FILLED_FROM_THE_MODEL, HUGGING_FACE
from ds_guard.launch.trainer_arguments import as_text
from ds_guard.lint.filling import MICRO, PRECISIONS, STEPS, TOTAL, mixed_precision
from ds_guard.lint.job import Job

# These write files, open connections or depend on the length of the run, and hold no tensors.
_NOT_TRACED = (
    *("tensorboard", "wandb", "comet", "csv_monitor", "flops_profiler", "comms_logger", "autotuning"),
    *("scheduler", "wall_clock_breakdown", "memory_breakdown", "dump_state", "steps_per_print"),
    *("checkpoint", "nebula", "datastates_ckpt", "curriculum_learning", "data_efficiency", TOTAL),
)


def engine_config(
    job: Job,
    training: Training,
    world_size: int,
    micro_batch: int | None,
    accumulation: int | None,
    assumed: list[Assumption],
) -> dict[str, Any]:
    """Adds to `assumed` what the job leaves open."""
    run = job.run
    config = {key: value for key, value in _known(run.data).items() if key not in _NOT_TRACED}
    micro, steps = _batch(job, world_size)
    micro, steps = micro_batch or micro or training.batch.micro_batch, accumulation or steps
    steps = steps or training.batch.accumulation
    if not steps and (rows := training.batch.rows_a_step):
        steps = -(-rows // ((micro or 1) * world_size))
    assumed += [likely.micro_batch()] * (not micro) + [likely.accumulation()] * (not steps)
    config[MICRO], config[STEPS] = micro or 1, steps or 1
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    if all(run.value(f"{name}.enabled") for name in PRECISIONS):
        raise UsageError("the job turns on both fp16 and bf16")
    dtype = _precision(job, training, assumed)
    for name in PRECISIONS:
        config[name] = _block(config, name) | {"enabled": name == dtype}
    config["zero_optimization"] = _zero(job, _block(config, "zero_optimization"), assumed) | training.zero
    if run.value("gradient_clipping") is UNKNOWN or "gradient_clipping" in job.filled:
        config["gradient_clipping"] = (
            1.0 if run.value("gradient_clipping") is UNKNOWN else run.value("gradient_clipping")
        )
    return config


def _precision(job: Job, training: Training, assumed: list[Assumption]) -> str:
    run = job.run
    is_left_to_accelerate = job.frontends <= HUGGING_FACE and not mixed_precision(job).is_known
    is_absent = run.data.keys().isdisjoint((*PRECISIONS, "bfloat16"))
    if run.dtype is not UNKNOWN and not (run.dtype == "fp32" and is_absent and is_left_to_accelerate):
        return str(run.dtype)
    flagged = [name for name in PRECISIONS if job.argument(name, as_bool).value]
    if named := next(iter(flagged), None) or job.accelerate_option("mixed_precision", as_text, None).value:
        return str(named) if named in PRECISIONS else "fp32"
    if training.precision and job.written(f"{training.precision}.enabled") is not False:
        return training.precision
    dtype = "fp16" if run.is_off("bf16.enabled") and "fp16" in run.data else "bf16"
    assumed.append(Assumption(f"{dtype}, since the precision is left open"))
    return dtype


def _known(block: dict[Any, Any]) -> dict[str, Any]:
    return {
        key: _known(value) if isinstance(value, dict) else value
        for key, value in block.items()
        if value is not UNKNOWN and (value != "auto" or key in FILLED_FROM_THE_MODEL)
    }


def _block(config: dict[str, Any], name: str) -> dict[str, Any]:
    return dict(config[name]) if isinstance(config.get(name), dict) else {}


def _batch(job: Job, world_size: int) -> tuple[int | None, int | None]:
    """The micro-batch and the accumulation steps, as DeepSpeed works them out."""
    written = {key: job.run.value(key) for key in (MICRO, STEPS, TOTAL)}
    for key, value in written.items():
        if (
            value is not None
            and value is not UNKNOWN
            and (not isinstance(value, (int, float)) or not 1 <= value < 2**31)
        ):
            raise UsageError(f"{key} must be a whole number of at least 1, not {value!r}")
    micro, steps, total = (int(value) if value else None for value in written.values())
    if total and not (micro and steps):
        share, rest = divmod(total, world_size * (micro or steps or 1))
        if rest:
            raise UsageError(
                f"{TOTAL} is {total}, which does not divide among {world_size} ranks and their micro-batches"
            )
        micro, steps = (micro, share) if micro else (share, steps or 1)
    return micro, steps or (None if written[STEPS] is UNKNOWN else 1)


def _zero(job: Job, block: dict[str, Any], assumed: list[Assumption]) -> dict[str, Any]:
    stage = job.run.stage
    if stage is UNKNOWN:
        if job.written("zero_optimization.stage") not in ("auto", UNKNOWN) or isinstance(
            job.written("zero_optimization"), str
        ):
            raise UsageError("the ZeRO stage must be 0, 1, 2 or 3")
        stage = 2
        assumed.append(likely.stage())
    zero = {key: value for key, value in block.items() if not key.startswith("cpu_offload")} | {
        "stage": stage
    }
    for what in ("optimizer", "param"):
        options = _block(zero, f"offload_{what}")
        zero.pop(f"offload_{what}", None)
        if job.run.offload(what) == "cpu" and stage >= (3 if what == "param" else 1):
            zero[f"offload_{what}"] = options | {
                "device": "cpu",
                "pin_memory": bool(job.run.value(f"zero_optimization.offload_{what}.pin_memory")),
            }
    if groups := job.filled.get("zero_optimization.zero_hpz_partition_size"):
        zero["zero_hpz_partition_size"] = groups.value
    return zero

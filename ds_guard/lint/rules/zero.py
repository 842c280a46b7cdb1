"""What the ZeRO optimizers refuse."""

from __future__ import annotations

from ds_guard.config.values import UNKNOWN, is_number, show
from ds_guard.knowledge.frontends import AUTO
from ds_guard.lint.derived.optimizer_class import optimizer_class
from ds_guard.lint.reviews import saving, usage
from ds_guard.lint.rule import Reports, advice, error, remove, rule, set_to, warning
from ds_guard.lint.rules.examples import SAVES, zero
from ds_guard.lint.rules.precision import may_use_bf16_optimizer
from ds_guard.lint.run import Run

ZERO = "zero_optimization"
_PRESCALED = {"prescale_gradients": True}


@rule("error", zero(2, allgather_bucket_size=1001), zero(2, allgather_bucket_size=1000))
def bucket_size(run: Run) -> Reports:
    """At stages 1 and 2, `allgather_bucket_size` must be even; and ZeRO divides by `reduce_bucket_size`."""
    if (
        run.value(f"{ZERO}.reduce_bucket_size") == 0
        and run.stage in (1, 2, 3)
        and not may_use_bf16_optimizer(run)
    ):
        path, help = run.at(f"{ZERO}.reduce_bucket_size"), "use 5e8 (the default)"
        yield error("initialize", path, "reduce_bucket_size must be above 0", help)
    size = run.value(f"{ZERO}.allgather_bucket_size")
    if run.stage in (1, 2) and is_number(size) and size % 2 and not may_use_bf16_optimizer(run):
        path, message = run.at(f"{ZERO}.allgather_bucket_size"), "allgather_bucket_size must be even"
        yield error("initialize", path, message, f"use {show(size + 1)}", fix=set_to(path, size + 1))


@rule("error", zero(2) | _PRESCALED, zero(2, reduce_scatter=False) | _PRESCALED)
def reduce_scatter(run: Run) -> Reports:
    """A setting that does not go with `reduce_scatter`, which is on by default.

    At stages 2 and 3 it excludes `prescale_gradients` and a `gradient_predivide_factor` other than 1.
    Quantized gradients need it.
    """
    if run.stage not in (2, 3):
        return
    name, also = f"{ZERO}.reduce_scatter", run.at(f"{ZERO}.stage")
    if run.value(name) and str(run.value("gradient_allreduce_op")).lower() != "sum":
        factor = run.value("gradient_predivide_factor")
        is_plain = factor is UNKNOWN or factor == 1
        faults = {
            "prescale_gradients": run.value("prescale_gradients"),
            "gradient_predivide_factor": not is_plain,
        }
        for key in filter(faults.get, faults):
            message = f"{key} does not work with reduce_scatter at ZeRO stage {run.stage}"
            help = 'delete it, or set "reduce_scatter": false'
            yield error("initialize", (key,), message, help, also=also, fix=remove((key,), safe=False))
    if run.stage == 3 and run.value(f"{ZERO}.zero_quantized_gradients") and run.is_off(name):
        message, also = (
            "zero_quantized_gradients needs reduce_scatter",
            run.at(f"{ZERO}.zero_quantized_gradients"),
        )
        yield error("initialize", run.at(name), message, "set it to true", also=also)


@rule("error", zero(1, legacy_stage1=True), zero(1))
def legacy_stage1(run: Run) -> Reports:
    """`legacy_stage1` asks for an implementation that no supported release has."""
    if run.value(f"{ZERO}.legacy_stage1") and run.stage in (1, 2, 3) and not may_use_bf16_optimizer(run):
        path = run.at(f"{ZERO}.legacy_stage1")
        yield error("initialize", path, "legacy_stage1 is no longer supported", "delete it", fix=remove(path))


@rule(
    "error",
    zero(3, offload_param={"device": "nvme"}, **SAVES),
    zero(3, offload_param={"device": "cpu", "pin_memory": False}, **SAVES),
)
def nvme_offload(run: Run) -> Reports:
    """NVMe offload lacks its path, or has no buffers or threads to swap with."""
    if run.stage != 3:
        return
    on_nvme = [f"{ZERO}.offload_{what}" for what in ("param", "optimizer") if run.offload(what) == "nvme"]
    for block in on_nvme:
        if run.value(f"{block}.nvme_path") is None:
            message, help = "NVMe offload needs nvme_path", 'add "nvme_path": a directory on the NVMe drive'
            yield error(
                "initialize", run.at(f"{block}.nvme_path"), message, help, also=run.at(f"{block}.device")
            )
    sizes = [f"{block}.{name}" for block in on_nvme for name in ("buffer_count", "buffer_size")]
    if on_nvme:
        sizes += [
            f"aio.{name}" for name in ("block_size", "queue_depth", "thread_count", "intra_op_parallelism")
        ]
    for name in sizes:
        if run.value(name) == 0:
            path, help = run.at(name), f"use {show(run.release.keys[name].default)} (the default)"
            if name.endswith(("thread_count", "intra_op_parallelism")):
                yield error(
                    "initialize", path, f"{path[-1]} must not be 0", help, label="DeepSpeed divides by this"
                )
            else:
                yield warning(path, f"with a {path[-1]} of 0 nothing can be swapped", help)


@rule(
    "error",
    zero(2, offload_optimizer={"device": "none", "ratio": 0.5}),
    zero(2, offload_optimizer={"device": "none", "ratio": 1.0}),
)
def partial_offload(run: Run) -> Reports:
    """An offload `ratio` below 1 needs ZeRO stage 3 and DeepSpeed's CPU Adam."""
    name = f"{ZERO}.offload_optimizer.ratio"
    ratio = run.value(name)
    if not is_number(ratio) or ratio == 1:
        return
    if run.stage in (0, 1, 2):
        message = "partial offload needs ZeRO stage 3"
        yield error(
            "config", run.at(name), message, "use stage 3, or a ratio of 1", also=run.at(f"{ZERO}.stage")
        )
    elif run.offload("optimizer") in ("cpu", "nvme") and optimizer_class(run) not in (
        None,
        "DeepSpeedCPUAdam",
    ):
        help = "use Adam or AdamW without torch_adam, or a ratio of 1"
        yield error(
            "initialize",
            run.at(name),
            "partial offload needs DeepSpeed's CPU Adam",
            help,
            also=("optimizer", "type"),
        )


@rule("warning", zero(3, elastic_checkpoint=True, **SAVES), zero(3, **SAVES))
def elastic_checkpoint(run: Run) -> Reports:
    """At ZeRO stage 3, `elastic_checkpoint` trains, and then fails at the first checkpoint."""
    if run.stage == 3 and run.value(f"{ZERO}.elastic_checkpoint"):
        path, message = run.at(f"{ZERO}.elastic_checkpoint"), "ZeRO stage 3 has no elastic checkpoints"
        help = "delete it; universal checkpoints can change the number of ranks"
        yield warning(path, message, help, fix=remove(path), label="save_checkpoint raises")


@rule(
    "warning",
    zero(3),
    zero(3, **SAVES),
    reviews=[
        usage.named_for_inference,
        saving.saves_only_checkpoints,
        usage.may_be_for_inference,
        saving.gathers_the_weights,
        saving.saves_an_adapter,
        saving.is_not_the_trainers,
    ],
)
def zero3_save(run: Run) -> Reports:
    """At ZeRO stage 3, saving the model writes no whole weights.

    Each rank holds only its shard, so `save_16bit_model` writes nothing and the Trainer falls back to a
    sharded checkpoint. Gathering costs memory on rank 0; for a model too large for that, ignore this rule and
    rebuild the weights with `zero_to_fp32.py`. A key that is written as false is a decision, and only advice.
    So is an absent one under PEFT, since the Trainer gathers an adapter by itself from Transformers 5 on.
    Under Accelerate, `save_pretrained` also needs `state_dict=accelerator.get_state_dict(model)`.
    """
    name, old_name = (
        f"{ZERO}.gather_16bit_weights_on_model_save",
        f"{ZERO}.stage3_gather_fp16_weights_on_model_save",
    )
    if run.stage == 3 and run.trains and run.is_off(name) and run.is_off(old_name):
        path = run.at(name)
        message, help = "ZeRO stage 3 saves no whole weights", f'set "{path[-1]}": true'
        fix = None if run.has(old_name) else set_to(path, True, safe=False)
        # Lightning saves sharded checkpoints whatever the key says.
        report = advice if run.has(name) and run.written(path) is False else warning
        yield report(path, message, help, fix=fix, only=AUTO, label="save_16bit_model writes nothing")

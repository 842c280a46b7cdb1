"""What LLaMA-Factory, axolotl, ms-swift and Lightning refuse with DeepSpeed. It rests on their source."""

from __future__ import annotations

from collections.abc import Iterator

from ds_guard.config.values import as_bool, as_int, show
from ds_guard.knowledge.frontends import LIGHTNING
from ds_guard.launch.trainer_arguments import Value, as_text
from ds_guard.lint.derived import tuning
from ds_guard.lint.job import Job, key_in
from ds_guard.lint.rules.launch.examples import ZERO_3, plain_config, trainer_config
from ds_guard.lint.rules.launch.report import LaunchReports, advice, launch_rule, refusal, warning

_LLAMAFACTORY = (
    "model_name_or_path: Qwen/Qwen3-8B\nstage: sft\nfinetuning_type: full\ndeepspeed: ds.json\n%s\n"
)
_NOT_WITH_ZERO_3 = ("predict_with_generate", "pissa_init", "pure_bf16", "use_unsloth", "use_kt")
_DEQUANTIZED = ("mxfp4", "fp8")


@launch_rule(
    "error",
    {"sft.yaml": _LLAMAFACTORY % "pure_bf16: true"} | trainer_config(zero_optimization=ZERO_3),
    {"sft.yaml": _LLAMAFACTORY % "bf16: true"},
)
def llamafactory_conflict(job: Job) -> LaunchReports:
    """A setting that LLaMA-Factory refuses with DeepSpeed, or with this ZeRO stage.

    Stage 3 rules out `predict_with_generate`, `pissa_init`, `pure_bf16`, Unsloth, KTransformers, a model that
    is already quantized, and any quantization but 4-bit bitsandbytes. BAdam needs stage 3, and GaLore and
    APOLLO work with no stage. On one GPU, the launch needs `FORCE_TORCHRUN=1`.

    The rule rests on the source of LLaMA-Factory 0.9.5, and is not tested by running it.
    """
    if job.launch.framework != "llamafactory" or not job.uses_deepspeed:
        return
    label = "LLaMA-Factory refuses to start"
    for name in ("use_galore", "use_apollo"):
        if (switch := job.argument(name, as_bool)).value:
            causes = (switch, job.argument("deepspeed", as_text))
            yield refusal(job, causes, f"{name} does not work with DeepSpeed", "delete one of the two", label)
    if (badam := job.argument("use_badam", as_bool)).value:
        if (mode := job.argument("badam_mode", as_text)).value == "ratio":
            yield refusal(
                job, (mode, badam), "BAdam by ratio does not work with DeepSpeed", "use layer", label
            )
        elif job.stage.value in (0, 1, 2):
            yield refusal(job, (badam, job.stage), "BAdam needs ZeRO stage 3", "use stage 3", label)
    for what, causes_ in _ruled_out_by_zero3(job) if job.stage.value == 3 else ():
        message = f"{what} does not work with ZeRO stage 3"
        yield refusal(job, (*causes_, job.stage), message, "use stage 2, or do without it", label)
    devices = job.visible_devices
    is_started_alone = (job.launch.launcher or "").startswith(("llamafactory", "lmf"))
    if (
        is_started_alone
        and devices.given
        and len(devices.value or ()) == 1
        and not job.variable("FORCE_TORCHRUN")
    ):
        message = "on one GPU, LLaMA-Factory starts without torchrun, which DeepSpeed needs"
        yield warning(devices.given, message, "set FORCE_TORCHRUN=1", label)


def _ruled_out_by_zero3(job: Job) -> Iterator[tuple[str, tuple[Value, ...]]]:
    for name in _NOT_WITH_ZERO_3:
        if (switch := job.argument(name, as_bool)).value:
            yield name, (switch,)
    stored = key_in(job.launch.model, "quantization_config")
    bits = job.argument("quantization_bit", as_int)
    if stored and stored.value and isinstance(stored.value, dict):
        if stored.value.get("quant_method") not in _DEQUANTIZED:
            yield (
                "a model that is already quantized",
                (job.argument("model_name_or_path", as_text), Value(True, stored)),
            )
    elif bits.is_known:
        method = job.argument("quantization_method", as_text, "bnb")
        if method.value in ("hqq", "eetq"):
            yield f"quantization by {method.value}", (method, bits)
        elif bits.value != 4:
            yield f"quantization to {bits.value} bits", (bits,)


_AXOLOTL = "base_model: Qwen/Qwen3-8B\nmicro_batch_size: 2\ndeepspeed: ds.json\noptimizer: %s\n"


@launch_rule(
    "error",
    {"axolotl.yaml": _AXOLOTL % "muon"} | trainer_config(),
    {"axolotl.yaml": _AXOLOTL % "adamw_torch"},
)
def axolotl_conflict(job: Job) -> LaunchReports:
    """A setting that axolotl refuses with DeepSpeed, or batch sizes that it cannot work with.

    It refuses FSDP, ReLoRA, `ple_cpu_offload`, and the Muon, PoLoRA, Q-GaLore and flash optimizers; and
    `batch_size` beside `gradient_accumulation_steps`.

    The rule rests on the source of axolotl 0.19.0, and is not tested by running it.
    """
    if job.launch.framework != "axolotl":
        return
    label = "axolotl refuses the recipe"
    sizes = [job.argument(name, as_int) for name in ("batch_size", "gradient_accumulation_steps")]
    if all(size.value for size in sizes):
        message = "batch_size and gradient_accumulation_steps exclude each other"
        yield refusal(job, sizes, message, "delete batch_size", label)
    named = job.argument("deepspeed", bool)
    if not named.value:
        return
    switches = {"fsdp": bool, "relora": as_bool, "ple_cpu_offload": as_bool}
    refused = {name: job.argument(name, convert) for name, convert in switches.items()}
    optimizer = job.argument("optimizer", as_text)
    if optimizer.value in ("muon", "polora", "q_galore_adamw8bit") or str(optimizer.value).startswith(
        "flash_"
    ):
        refused[f"the optimizer {optimizer.value}"] = optimizer
    for what, value in refused.items():
        if value.value:
            yield refusal(
                job, (value, named), f"{what} does not work with DeepSpeed", "delete one of the two", label
            )


_SWIFT = (
    "CUDA_VISIBLE_DEVICES=0,1,2,3 NPROC_PER_NODE=%d \\\n  swift sft --model Qwen/Qwen3-8B --deepspeed zero2\n"
)


@launch_rule("error", {"launch.sh": _SWIFT % 2}, {"launch.sh": _SWIFT % 4})
def swift_devices(job: Job) -> LaunchReports:
    """ms-swift is given more GPUs than processes, so it splits the model, which it refuses with DeepSpeed.

    Without `NPROC_PER_NODE` it starts one process. That is a warning, since the variable may be set outside
    the script. A launch that generates with vLLM or LMDeploy may keep GPUs for that, and is not reported.
    The rule rests on the source of ms-swift 4.6.0, and is not tested by running it.
    """
    devices, processes = job.visible_devices, job.variable("NPROC_PER_NODE")
    if job.launch.launcher != "swift" or not job.uses_deepspeed or not devices.given or not devices.value:
        return
    if job.variable("SWIFT_SINGLE_DEVICE_MODE") or job.argument("use_ray", as_bool).value:
        return
    if tuning.may_keep_gpus_for_generation(job):
        return
    count, label = len(devices.value), "ms-swift refuses to start"
    help = f"set NPROC_PER_NODE={count}"
    if processes is None:
        is_elsewhere = job.launch.command is not None and "NPROC_PER_NODE" in job.launch.command.unexported
        if (
            count > 1
            and not is_elsewhere
            and not any("NPROC_PER_NODE" in name or name == "ENV" for name in job.launch.arguments.given)
        ):
            # A page leaves out what its reader has set, or quotes a command that failed.
            report = advice if job.options.is_example else warning
            yield report(
                devices.given, f"without NPROC_PER_NODE, one process gets all {count} GPUs", help, label
            )
    elif (started := as_int(processes.value)) and started < count:
        message = f"NPROC_PER_NODE is {started}, and {count} GPUs are visible"
        yield refusal(job, (Value(started, processes), devices), message, help, label)


_LIGHTNING = """\
trainer:
  devices: %s
  strategy:
    class_path: lightning.pytorch.strategies.DeepSpeedStrategy
    init_args:
      config: ds.json
"""


@launch_rule("error", {"fit.yaml": _LIGHTNING % "[2, 3]"} | plain_config(), {"fit.yaml": _LIGHTNING % "2"})
def lightning_conflict(job: Job) -> LaunchReports:
    """A setting that Lightning's DeepSpeed strategy refuses.

    It runs only on CUDA, and cannot clip gradients by value. From 2.0.5 on it takes only the first devices,
    in their order. The rule rests on the source of Lightning 2.6.6, and is not tested by running it.
    """
    if job.frontends != LIGHTNING:
        return
    label = "Lightning refuses to start"
    if (algorithm := job.argument("trainer.gradient_clip_algorithm", as_text)).value == "value":
        yield refusal(job, (algorithm,), "DeepSpeed cannot clip gradients by value", "use norm", label)
    if (accelerator := job.argument("trainer.accelerator", as_text)).value in ("cpu", "mps", "tpu"):
        message = f"the DeepSpeed strategy does not run on {accelerator.value}"
        yield refusal(job, (accelerator,), message, "use gpu", label)
    devices = job.argument("trainer.devices", lambda value: value)
    ids = devices.value if isinstance(devices.value, list) else []
    is_checked = not job.pins_before("lightning", "2.0.5")
    if is_checked and all(type(one) is int for one in ids) and ids != list(range(len(ids))):
        message = f"the devices {show(ids)} are not numbered as the ranks are"
        help = f"set CUDA_VISIBLE_DEVICES={','.join(map(str, ids))}, and devices to {len(ids)}"
        yield refusal(job, (devices,), message, help, label)

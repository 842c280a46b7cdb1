"""What a launch says about how its model is trained, under the names that scripts and frameworks use."""

from __future__ import annotations

import re
from typing import Any

from ds_guard.config.values import INVALID, UNKNOWN, as_bool, as_int
from ds_guard.launch.trainer_arguments import Convert, Value, as_text
from ds_guard.lint.job import Job

METHODS = ("finetuning_type", "tuner_type", "train_type", "sft_type", "adapter")
LORA_SWITCHES = ("use_peft", "use_lora", "lora_enable", "use_peft_lora", "use_qlora", "lora")
LORA_RANKS = ("lora_r", "lora_rank", "lora_dim")
_LORA_BY_DEFAULT = ("llamafactory", "swift")
FOUR_BIT_SWITCHES = ("load_in_4bit", "q_lora", "use_qlora", "use_4bit_quantization", "use_4bit")
_BITS = ("quantization_bit", "quant_bits", "bits")
FLASH_SWITCHES = ("flash_attention", "use_flash_attn", "use_flash_attention_2", "flash_attn")
_ATTENTIONS = {"sdpa": "sdpa", "eager": "eager", "disabled": "eager", "fa2": "flash", "fa3": "flash"}
_MAY_FREEZE = re.compile(
    r"lora|peft|adapter|freez|frozen|trainable|tune_|_tuning|galore|badam|apollo|lisa|^fix_|prefix_|pre_seq"
    r"|virtual_tokens|ptuning"
)
_MAY_FREEZE_IN_CODE = re.compile(r"lora|peft|requires_grad|freez|frozen", re.IGNORECASE)
_MAY_SHRINK = re.compile(r"quant|[48]_?bit|^bits$|q_?lora|gptq|awq|fp8|num_hidden_layers|config_overrides")
_MAY_SHRINK_IN_CODE = re.compile(
    r"quantiz|[48]_?bit|bitsandbytes|unsloth|num_hidden_layers *=", re.IGNORECASE
)
OFF = ("false", "none", "null", "no", "0", "")


def first(job: Job, names: tuple[str, ...], convert: Convert) -> Value:
    """The first of several spellings that the launch gives."""
    values = (job.argument(name, convert) for name in names)
    return next((value for value in values if value.given), Value())


def gradient_checkpointing(job: Job) -> Value:
    """TRL, LLaMA-Factory and ms-swift turn it on by default."""
    if (off := first(job, ("disable_gradient_checkpointing", "no_gradient_checkpointing"), as_bool)).is_known:
        return off._replace(value=not off.value)
    given = first(job, ("activation_checkpointing", "gradient_checkpointing"), _as_switch)
    return given if given.given else Value(job.trainer.uses_trl or job.launch.framework in _LORA_BY_DEFAULT)


def uses_lora(job: Job) -> bool:
    if (method := first(job, METHODS, as_text)).value:
        return "lora" in method.value
    if (switch := first(job, LORA_SWITCHES, as_bool)).given:
        return bool(switch.value)
    if job.launch.framework or job.trainer.uses_trl:
        return job.launch.framework in _LORA_BY_DEFAULT
    return bool(first(job, LORA_RANKS, as_int).value)


def surely_uses_lora(job: Job) -> bool:
    """A rank alone says nothing, since a script may have a switch of any name."""
    has_switch = first(job, (*METHODS, *LORA_SWITCHES), as_text).given
    return bool(job.launch.framework or has_switch) and uses_lora(job)


def quantized_bits(job: Job) -> int | None:
    if first(job, FOUR_BIT_SWITCHES, as_bool).value or job.launch.arguments.text("adapter") == "qlora":
        return 4
    bits = 8 if job.argument("load_in_8bit", as_bool).value else first(job, _BITS, as_int).value
    return int(bits) if bits and bits < 16 else None


def attention(job: Job) -> Value:
    """ "sdpa", "eager" or "flash"."""
    named = first(job, ("attn_implementation", "attn_impl", "flash_attn"), as_text)
    if named.value and (name := "flash" if "flash" in named.value else _ATTENTIONS.get(named.value)):
        return named._replace(value=name)
    switch = first(job, FLASH_SWITCHES, as_bool)
    return switch._replace(value="flash") if switch.value else Value()


def ignores_do_train(job: Job) -> bool:
    """Return whether the script is seen to train, whatever `do_train` says."""
    script = job.launch.script
    if script is None or not script.frontends:
        return False
    return script.code.uses("train") and not script.code.uses("do_train")


def only_evaluates(job: Job) -> bool:
    if ignores_do_train(job):
        return False
    trains, *others = (job.argument(name, as_bool) for name in ("do_train", "do_eval", "do_predict"))
    return not trains.value and (trains.given is not None or any(other.value for other in others))


def may_freeze_weights(job: Job) -> bool:
    if (
        uses_lora(job)
        or not job.launch.arguments.is_complete
        or _is_hinted(job, _MAY_FREEZE, _MAY_FREEZE_IN_CODE)
    ):
        return True
    method = first(job, METHODS, as_text)
    return method.given is not None and method.value != "full"


def may_shrink_weights(job: Job) -> bool:
    """It may be quantised, or built smaller than its `config.json` says."""
    saved = job.launch.model.data if job.launch.model else {}
    is_open = not job.launch.arguments.is_complete and job.launch.script is None
    return bool(quantized_bits(job) or saved.get("quantization_config") or is_open) or _is_hinted(
        job, _MAY_SHRINK, _MAY_SHRINK_IN_CODE
    )


def _is_hinted(job: Job, in_flags: re.Pattern[str], in_code: re.Pattern[str]) -> bool:
    flags, script = job.launch.arguments.given.items(), job.launch.script
    words = [word.text for word in job.launch.command.words] if job.launch.command else []
    # A script that cannot be read has only its name to go by.
    if any(
        in_flags.search(word.rpartition("/")[2].lower().replace("tune_", ""))
        for word in words
        if word.endswith(".py")
    ):
        return True
    if any(
        in_flags.search(name) and (one.value is UNKNOWN or str(one.value).lower() not in OFF)
        for name, one in flags
    ):
        return True
    return script is not None and bool(in_code.search(" ".join([script.source, *script.imports])))


def _as_switch(value: Any) -> Any:
    """axolotl also takes words such as `offload`."""
    switch = as_bool(value)
    return True if switch is INVALID and isinstance(value, str) else switch


def may_keep_gpus_for_generation(job: Job) -> bool:
    """Return whether ms-swift generates with an engine, to which early releases give GPUs of its own."""
    engines = (job.argument(name, as_bool).value for name in ("use_vllm", "use_lmdeploy"))
    return job.launch.framework == "swift" and any(engines) and "vllm_mode" not in job.launch.arguments.given

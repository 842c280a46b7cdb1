"""What a launch says about how its model is trained, under the names that scripts and frameworks use."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from ds_guard.config.values import INVALID, UNKNOWN, as_bool, as_float, as_int
from ds_guard.lint.knowledge.trainer_arguments import Convert, Value, as_text

if TYPE_CHECKING:
    from ds_guard.lint.job import Job

_LENGTHS = (
    *("max_seq_length", "max_length", "model_max_length", "cutoff_len", "sequence_len", "block_size"),
    *("max_seq_len", "seq_length", "seq_len", "max_source_length"),
)
_METHODS = ("finetuning_type", "tuner_type", "train_type", "sft_type", "adapter")
_LORA_SWITCHES = ("use_peft", "use_lora", "lora_enable", "use_peft_lora", "use_qlora", "lora")
_LORA_BY_DEFAULT = ("llamafactory", "swift")
_FOUR_BIT_SWITCHES = ("load_in_4bit", "q_lora", "use_qlora", "use_4bit_quantization", "use_4bit")
_BITS = ("quantization_bit", "quant_bits", "bits")
_FLASH_SWITCHES = ("flash_attention", "use_flash_attn", "use_flash_attention_2", "flash_attn")
_ATTENTIONS = {"sdpa": "sdpa", "eager": "eager", "disabled": "eager", "fa2": "flash", "fa3": "flash"}
_MAY_FREEZE = re.compile(r"lora|peft|adapter|freez|frozen|trainable|tune_|_tuning|galore|badam|apollo|lisa")
_MAY_FREEZE_IN_CODE = re.compile(r"lora|peft|requires_grad|freez|frozen", re.IGNORECASE)
_MAY_SHRINK = re.compile(r"quant|[48]_?bit|^bits$|q_?lora|gptq|awq|fp8|num_hidden_layers|config_overrides")
_MAY_SHRINK_IN_CODE = re.compile(
    r"quantiz|[48]_?bit|bitsandbytes|unsloth|num_hidden_layers *=", re.IGNORECASE
)
_OFF = ("false", "none", "null", "no", "0", "")


def first(job: Job, names: tuple[str, ...], convert: Convert) -> Value:
    """The first of several spellings that the launch gives."""
    values = (job.argument(name, convert) for name in names)
    return next((value for value in values if value.given), Value())


def sequence_length(job: Job) -> Value:
    return first(job, _LENGTHS, as_int)


def gradient_checkpointing(job: Job) -> Value:
    """TRL, LLaMA-Factory and ms-swift turn it on by default."""
    if (off := first(job, ("disable_gradient_checkpointing", "no_gradient_checkpointing"), as_bool)).is_known:
        return off._replace(value=not off.value)
    is_default = job.trainer.uses_trl or job.launch.framework in _LORA_BY_DEFAULT
    return job.argument("gradient_checkpointing", _as_switch, is_default)


def uses_lora(job: Job) -> bool:
    if (method := first(job, _METHODS, as_text)).value:
        return "lora" in method.value
    if (switch := first(job, _LORA_SWITCHES, as_bool)).given:
        return bool(switch.value)
    if job.launch.framework or job.trainer.uses_trl:
        return job.launch.framework in _LORA_BY_DEFAULT
    return bool(lora_rank(job).value)


def lora_rank(job: Job) -> Value:
    return first(job, ("lora_r", "lora_rank", "lora_dim"), as_int)


def lora_dropout(job: Job) -> float:
    default = 0.05 if job.trainer.uses_trl or job.launch.framework == "swift" else 0.0
    value = job.argument("lora_dropout", as_float)
    return float(value.value) if value.is_known else default


def lora_targets(job: Job) -> tuple[str, ...] | None:
    """None for PEFT's default, which is TRL's."""
    given = first(job, ("lora_target_modules", "lora_target", "target_modules"), lambda value: value).value
    names = tuple(
        re.findall(r"[\w.-]+", " ".join(map(str, given)) if isinstance(given, list) else str(given or ""))
    )
    if names and names not in (("all",), ("ALL",)) and not job.argument("lora_target_linear", as_bool).value:
        return names
    return None if job.trainer.uses_trl and not names else ("all-linear",)


def quantized_bits(job: Job) -> int | None:
    if first(job, _FOUR_BIT_SWITCHES, as_bool).value or job.launch.arguments.text("adapter") == "qlora":
        return 4
    bits = 8 if job.argument("load_in_8bit", as_bool).value else first(job, _BITS, as_int).value
    return int(bits) if bits and bits < 16 else None


def attention(job: Job) -> Value:
    """ "sdpa", "eager" or "flash"."""
    named = first(job, ("attn_implementation", "attn_impl", "flash_attn"), as_text)
    if named.value and (name := "flash" if "flash" in named.value else _ATTENTIONS.get(named.value)):
        return named._replace(value=name)
    switch = first(job, _FLASH_SWITCHES, as_bool)
    return switch._replace(value="flash") if switch.value else Value()


def freezes_some_weights(job: Job) -> bool:
    flags = job.launch.arguments.given.items()
    asked = any(
        name.startswith(("freeze", "unfrozen")) and str(one.value).lower() not in _OFF for name, one in flags
    )
    return not uses_lora(job) and (asked or first(job, _METHODS, as_text).value == "freeze")


def may_freeze_weights(job: Job) -> bool:
    if (
        uses_lora(job)
        or not job.launch.arguments.is_complete
        or _is_hinted(job, _MAY_FREEZE, _MAY_FREEZE_IN_CODE)
    ):
        return True
    method = first(job, _METHODS, as_text)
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
    if any(
        in_flags.search(name) and (one.value is UNKNOWN or str(one.value).lower() not in _OFF)
        for name, one in flags
    ):
        return True
    return script is not None and bool(in_code.search(" ".join([script.document.text, *script.imports])))


def _as_switch(value: Any) -> Any:
    """axolotl also takes words such as `offload`."""
    switch = as_bool(value)
    return True if switch is INVALID and isinstance(value, str) else switch

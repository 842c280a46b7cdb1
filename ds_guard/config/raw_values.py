"""What DeepSpeed does with values that it takes as they stand, where extraction cannot see it."""

from __future__ import annotations

from typing import NamedTuple

from ds_guard.config.schema import Key
from ds_guard.config.values import is_number


class Choices(NamedTuple):
    words: tuple[str, ...]
    any_case: bool = True


_DTYPES = Choices(
    (
        *("fp32", "bf16", "fp16", "int8"),
        *("float32", "bfloat16", "float16", "float", "half"),
        *("torch.float32", "torch.bfloat16", "torch.float16", "torch.int8"),
    ),
    any_case=False,
)
_WIRE_DTYPES = Choices(("fp32", "bf16", "fp16"))
CHOICES = {
    "communication_data_type": _WIRE_DTYPES,
    "seq_parallel_comm_data_type": _WIRE_DTYPES,
    "seq_parallel_communication_data_type": _WIRE_DTYPES,
    "gradient_allreduce_op": Choices(("mean", "sum")),
    "log_level": Choices(("debug", "info", "warning", "error", "critical")),
    "torch_autocast.dtype": _DTYPES,
    "data_types.grad_accum_dtype": _DTYPES,
    "data_types.param_dtype": _DTYPES,
    "data_types.buffer_dtype": _DTYPES,
    "checkpoint.tag_validation": Choices(("warn", "ignore", "fail")),
    "checkpoint.writer.type": Choices(("fast", "python", "mock")),
    "checkpoint.writer.data_parallel": Choices(("replica", "socket", "machine")),
    "sparse_attention.mode": Choices(("dense", "fixed", "variable", "bigbird", "bslongformer"), False),
    "expert_parallel.score_apply": Choices(("auto", "pre", "post"), False),
    "expert_parallel.score_func": Choices(("auto", "softmax", "sigmoid"), False),
}
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_NUMBERS_WITHOUT_DEFAULT = {
    *BATCH_KEYS,
    "steps_per_print",
    "sequence_parallel_size",
    "data_parallel_size",
    "vocabulary_size",
    "activation_checkpointing.number_checkpoints",
}


def raw_type(key: Key) -> str | None:
    """What a raw key is meant to hold: "dict", "bool", "float", "choice", or None if that is open."""
    if key.block:
        return "dict"
    if key.path in CHOICES:
        return "choice"
    if isinstance(key.default, bool):
        return "bool"
    return "float" if is_number(key.default) or key.path in _NUMBERS_WITHOUT_DEFAULT else None


def dtype_name(word: object) -> str | None:
    """The short name of any of DeepSpeed's spellings of a dtype."""
    if not isinstance(word, str):
        return None
    short = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
    name = word.removeprefix("torch.")
    return short.get(name, name) if name in _DTYPES.words else None

"""The values that a launch gives the Trainer's arguments, and how far each can be trusted."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from ds_guard.config.values import INVALID, UNKNOWN, as_bool, as_float, as_int
from ds_guard.launch.launch import Arguments, Given, Launch

Convert = Callable[[Any], Any]


class Value(NamedTuple):
    """What an argument holds when the Trainer starts."""

    value: Any = UNKNOWN
    given: Given | None = None
    """None for a default."""
    is_sure: bool = True
    """False where a script that cannot be seen through may make it something else."""

    @property
    def is_known(self) -> bool:
        return self.value is not UNKNOWN


def as_text(value: Any) -> Any:
    return value if isinstance(value, str) else INVALID


def _as_strategy(value: Any) -> Any:
    return "no" if value is False else as_text(value)  # YAML reads an unquoted `no` as false


# Each argument's type, and its default where Transformers 4 and 5 agree on one.
ARGUMENTS: dict[str, tuple[Convert, Any]] = {
    "per_device_train_batch_size": (as_int, 8),
    "per_device_eval_batch_size": (as_int, 8),
    "gradient_accumulation_steps": (as_int, 1),
    "max_grad_norm": (as_float, 1.0),
    "learning_rate": (as_float, 5e-5),
    "adam_beta1": (as_float, 0.9),
    "adam_beta2": (as_float, 0.999),
    "adam_epsilon": (as_float, 1e-8),
    "weight_decay": (as_float, 0.0),
    "warmup_steps": (as_float, 0),
    "max_steps": (as_int, -1),
    "lr_scheduler_type": (as_text, "linear"),
    "optim": (as_text, UNKNOWN),
    "eval_strategy": (_as_strategy, "no"),
    "save_strategy": (_as_strategy, "steps"),
    "logging_strategy": (_as_strategy, "steps"),
    "eval_steps": (as_float, None),
    "save_steps": (as_float, 500),
    "logging_steps": (as_float, 500),
    "dataloader_num_workers": (as_int, 0),
    "dataloader_prefetch_factor": (as_int, None),
    **dict.fromkeys(("fp16", "bf16", "fp16_full_eval", "bf16_full_eval"), (as_bool, False)),
    **dict.fromkeys(("do_train", "do_eval", "do_predict", "auto_find_batch_size"), (as_bool, False)),
    **dict.fromkeys(("load_best_model_at_end", "save_only_model"), (as_bool, False)),
}
_OLD_NAMES = {"eval_strategy": "evaluation_strategy"}
_AXOLOTL_NAMES = {
    "per_device_train_batch_size": "micro_batch_size",
    "lr_scheduler_type": "lr_scheduler",
    "optim": "optimizer",
}
# ms-swift and axolotl work out most defaults while they run, so only these are known.
_OWN_DEFAULTS: dict[str | None, dict[str, Any]] = {
    "swift": {
        "per_device_train_batch_size": 1,
        "max_grad_norm": 1.0,
        "adam_beta1": 0.9,
        "adam_beta2": 0.95,
        "adam_epsilon": 1e-8,
        "weight_decay": 0.1,
        "fp16_full_eval": False,
        "bf16_full_eval": False,
    },
    "axolotl": {"fp16_full_eval": False, "bf16_full_eval": False},
}
_CHANGED_BY_TRL = ("learning_rate", "bf16", "logging_steps", "per_device_train_batch_size")


def read(arguments: Arguments, name: str, convert: Convert, default: Any = UNKNOWN) -> Value:
    """One flag or key. A value that does not convert is unknown."""
    given = arguments.given.get(name)
    if given is None or given.value is None:
        return Value(default if arguments.is_complete else UNKNOWN)
    value = UNKNOWN if given.value is UNKNOWN else convert(given.value)
    return Value(UNKNOWN if value is INVALID else value, given)


class TrainerArguments:
    """`arguments[name]` is the `Value` of one of `ARGUMENTS`."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._arguments = launch.arguments
        self._values: dict[str, Value] = {}

    def __getitem__(self, name: str) -> Value:
        if name not in self._values:
            self._values[name] = self._precision(name) if name in ("fp16", "bf16") else self._find(name)
        return self._values[name]

    def _find(self, name: str) -> Value:
        own_name = _AXOLOTL_NAMES.get(name, name) if self._launch.framework == "axolotl" else name
        for spelling in (own_name, _OLD_NAMES.get(name, own_name)):
            if (found := read(self._arguments, spelling, ARGUMENTS[name][0])).given:
                return found._replace(is_sure=self.takes_flags_as_they_are)
        return self._default(name)

    def _default(self, name: str) -> Value:
        framework, given = self._launch.framework, self._arguments.given
        if (
            not self._arguments.is_complete
            or any(name.startswith(flag) and flag not in ARGUMENTS for flag in given)  # argparse abbreviates
            or (name == "warmup_steps" and "warmup_ratio" in given)
            or (name in _CHANGED_BY_TRL and self.uses_trl)
        ):
            return Value()
        if framework in _OWN_DEFAULTS:
            return Value(_OWN_DEFAULTS[framework].get(name, UNKNOWN))
        return Value(ARGUMENTS[name][1], is_sure=framework == "llamafactory" or self.has_stock_parser)

    def _precision(self, name: str) -> Value:
        found = self._find(name)
        if self._launch.framework == "swift" and found.given is None:
            dtype = read(self._arguments, "torch_dtype", as_text)
            if chosen := {"float16": "fp16", "bfloat16": "bf16"}.get(dtype.value):
                return Value(chosen == name, dtype.given)
        if self._launch.framework == "axolotl":
            bf16 = self._find("bf16")
            if name == "fp16" and bf16.value:
                return bf16._replace(value=False)
            if name == "bf16" and not bf16.value and "bfloat16" in self._arguments.given:
                return Value()
            if name == "fp16" and not found.value and not bf16.is_known:
                return Value()  # `bf16: auto` falls back on fp16
        return found

    @cached_property
    def uses_trl(self) -> bool:
        imports = self._launch.script.imports if self._launch.script else ()
        return self._launch.framework == "trl" or any(name.partition(".")[0] == "trl" for name in imports)

    @property
    def takes_flags_as_they_are(self) -> bool:
        """False for a script that builds the Trainer's arguments by hand."""
        return self._launch.script is None or not self._launch.script.has_own_parser

    @property
    def has_stock_parser(self) -> bool:
        return self._launch.script is not None and self._launch.script.arguments.parser == "stock"

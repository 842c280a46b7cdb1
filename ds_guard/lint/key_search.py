"""Works out which key was meant by one that DeepSpeed does not read."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ds_guard.config.conversion import convert
from ds_guard.config.document import KeyPath
from ds_guard.config.schema import Key, Release
from ds_guard.config.values import ABSENT, INVALID, show
from ds_guard.lint.run import Run, Stray, dotted, is_auto
from ds_guard.lint.spelling import nearest

# A stray key is sent to another block only if the file has that block, or it is one of these.
_COMMON_BLOCKS = ("", "zero_optimization", "fp16", "data_types", "activation_checkpointing", "checkpoint")
# Guessing is slow, and a file with more unknown keys than this is no config.
_MAX_GUESSES = 100
_MEANINGLESS_ALONE = ("enabled", "type", "params")
# With one of these off, the rest of a block counts for nothing.
_SWITCHES = {"enabled": False, "device": "none"}
_PARAMS = {
    "optimizer.params": ("lr", "betas", "eps", "weight_decay", "momentum", "torch_adam", "adam_w_mode"),
    "scheduler.params": (
        "warmup_min_lr",
        "warmup_max_lr",
        "warmup_num_steps",
        "warmup_type",
        "total_num_steps",
    ),
}
# What Adam and AdamW both take for a parameter that is left out.
_ADAM_DEFAULTS = {"eps": 1e-8, "betas": [0.9, 0.999], "adam_w_mode": True, "torch_adam": False}
# What other tools call a setting.
_OTHER_NAMES = {
    "batch_size": "train_micro_batch_size_per_gpu",
    "micro_batch_size": "train_micro_batch_size_per_gpu",
    "train_micro_batch_size": "train_micro_batch_size_per_gpu",
    "per_device_train_batch_size": "train_micro_batch_size_per_gpu",
    "global_batch_size": "train_batch_size",
    "gradient_accumulation_dtype": "data_types.grad_accum_dtype",
    "max_grad_norm": "gradient_clipping",
    "clip_grad": "gradient_clipping",
    "gradient_clip_val": "gradient_clipping",
    "learning_rate": "optimizer.params.lr",
    "lr_scheduler": "scheduler",
    "float16": "fp16",
    "zero": "zero_optimization",
    "zero_stage": "zero_optimization.stage",
    "zero3_save_16bit_model": "zero_optimization.stage3_gather_16bit_weights_on_model_save",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_param_device": "zero_optimization.offload_param.device",
    "tensor_parallel_size": "tensor_parallel.autotp_size",
    "comms_config": "comms_logger",
    "initial_scale": "fp16.initial_scale_power",
}


class Guess(NamedTuple):
    paths: list[KeyPath]
    """Where the key belongs, best first."""
    is_sure: bool
    """There is one clear answer, and that place is free."""


_GUESSES = WeakKeyDictionary[Run, dict[KeyPath, Guess]]()


def guess(run: Run, stray: Stray) -> Guess:
    """Return the keys that a stray one may stand for. Rules and reviews share each answer."""
    made = _GUESSES.setdefault(run, {})
    if stray.path not in made:
        is_worth_it = len(made) < _MAX_GUESSES or homes(run, str(stray.path[-1]), stray.path[:-1])
        made[stray.path] = _guess(run, stray) if is_worth_it else Guess([], False)
    return made[stray.path]


def _guess(run: Run, stray: Stray) -> Guess:
    name, block = str(stray.path[-1]), stray.path[:-1]
    siblings = [(*block, word) for word in nearest(name, _spellings(stray.parent))]
    free_siblings = [path for path in siblings if _is_free(run, path)]
    elsewhere = homes(run, name, block)
    if block[-1:] == (name,) and "enabled" in stray.parent.members and isinstance(stray.written, bool):
        return Guess([(*block, "enabled")], _is_free(run, (*block, "enabled")))  # "fp16": {"fp16": true}
    if name in _OTHER_NAMES and not elsewhere:
        return Guess([tuple(_OTHER_NAMES[name].split("."))], False)
    if free_siblings and not elsewhere:
        fitting = [path for path in free_siblings if _fits(stray, stray.parent.members.get(str(path[-1])))]
        return Guess(fitting or free_siblings, len(fitting) == 1)
    if elsewhere:
        home = run.release.keys.get(dotted(elsewhere[0][:-1]), run.release.root)
        # A key of one offload block, in the other, was more likely copied than misplaced.
        is_copied = stray.parent.name.startswith("offload_") and home.name.startswith("offload_")
        is_clear = len(elsewhere) == 1 and not is_copied and _fits(stray, home.members.get(name))
        return Guess(elsewhere, is_clear and _is_free(run, elsewhere[0]))
    if siblings:
        return Guess(siblings, False)
    close = nearest(name, _homes_by_name(run.release)) if len(name) > 7 else []
    far = [path for word in close for path in homes(run, word, block)]
    far = [path for path in far if _fits(stray, run.release.keys.get(dotted(path)))]
    return Guess(
        far or [(*block, word) for word in _spellings(stray.parent) if _ends_otherwise(name, word)], False
    )


def _ends_otherwise(name: str, key: str) -> bool:
    """Return whether a long name differs from a key only within its last word."""
    stem, _, last = key.rpartition("_")
    return len(stem) > 15 and name.rpartition("_")[0] == stem and name.startswith(f"{stem}_{last[:4]}")


def did_you_mean(stray: Stray, paths: list[KeyPath]) -> str:
    names = [show(path[-1] if path[:-1] == stray.path[:-1] else dotted(path)) for path in paths[:3]]
    return f"did you mean {' or '.join(names)}?"


def is_named_as_comment(name: object) -> bool:
    return str(name).startswith(("_", "#", "//"))


def is_switched_off(value: Any) -> bool:
    """Return whether a value asks for nothing, as false, null, 0 and a disabled block do."""
    if isinstance(value, dict):
        return value.get("enabled") is False or not value
    return value is None or (isinstance(value, int | float) and value in (0, -1))


def happens_anyway(run: Run, written: Any, homes: Sequence[KeyPath]) -> bool:
    """Return whether the run does what an ignored key asks for. `homes` are the keys it may stand for."""
    if not homes:
        return is_switched_off(written) and type(written) not in (int, float)  # 0 may name a GPU or a seed
    return all(_has_value(run, home, written) for home in homes)


def key_at(run: Run, path: KeyPath) -> Key | None:
    return run.release.keys.get(dotted(path[:-1]), run.release.root).members.get(str(path[-1]))


def _has_value(run: Run, path: KeyPath, written: Any) -> bool:
    if path[:-1] == ("optimizer", "params") and run.written(path) is ABSENT:
        default = _ADAM_DEFAULTS.get(str(path[-1]), ABSENT)
        is_adam = str(run.optimizer_type).lower() in ("adam", "adamw")
        return is_adam and type(written) is type(default) and written == default
    if not isinstance(written, dict):
        key = key_at(run, path)
        own = (run.written(path), run.value(key.path) if key else ABSENT)
        return any(_is_same(written, value) for value in own)
    switch = {name: off for name, off in _SWITCHES.items() if _is_same(written.get(name), off)}
    return dotted(path) in run.release.keys and all(
        _has_value(run, (*path, name), value) for name, value in (switch or written).items()
    )


def _is_same(one: Any, other: Any) -> bool:
    """A config that is given as a dict may hold objects that cannot be compared, such as arrays."""
    return all(isinstance(value, str | int | float | None) for value in (one, other)) and bool(one == other)


def homes(run: Run, name: str, block: KeyPath) -> list[KeyPath]:
    """The other blocks in which DeepSpeed would read a key of this name."""
    found: list[KeyPath] = []
    for parent in _homes_by_name(run.release).get(name, ()):
        path = tuple(parent.split(".")) if parent else ()
        owner = path[:1] if parent in _PARAMS else path
        if block not in (path, (*path, name)) and (
            isinstance(run.written(owner), dict) or parent in _COMMON_BLOCKS
        ):
            found.append((*path, name))
    return found


def _is_free(run: Run, path: KeyPath) -> bool:
    blocks = [run.written(path[:length]) for length in range(1, len(path))]
    return run.written(path) is ABSENT and all(block is ABSENT or isinstance(block, dict) for block in blocks)


def _fits(stray: Stray, key: Key | None) -> bool:
    """Whether the value suits the key, which tells "bp16" with a loss_scale from "bp16" without."""
    if key is None or is_auto(stray.written):
        return True
    if not key.block:
        return key.raw or convert(key, stray.written) is not INVALID
    if not isinstance(stray.written, dict):
        return False
    return key.path not in ("fp16", "bf16") or all(name in key.members for name in stray.written)


@lru_cache(maxsize=512)
def _spellings(parent: Key) -> tuple[str, ...]:
    names = tuple(name for name, key in parent.members.items() if not key.refused)
    return names if parent.path else (*names, "ds_guard")


@lru_cache(maxsize=64)
def _homes_by_name(release: Release) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for parent in (release.root, *release.keys.values()):
        for name in (*_spellings(parent), *_PARAMS.get(parent.path, ())) if parent.block else ():
            if name not in _MEANINGLESS_ALONE and parent.path != "bfloat16":
                found.setdefault(name, []).append(parent.path)
    return found

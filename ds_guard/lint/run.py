"""A config as DeepSpeed will understand it, with what is known of the run around it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ds_guard.config import changes
from ds_guard.config.conversion import broken_bound, convert
from ds_guard.config.document import Document, KeyPath
from ds_guard.config.schema import Key, Release
from ds_guard.config.values import ABSENT, INVALID, UNKNOWN, is_finite, kind_of
from ds_guard.knowledge.frontends import HUGGING_FACE, LIGHTNING, LIGHTNING_ADDS, fillers
from ds_guard.lint.finding import dotted as dotted
from ds_guard.lint.spelling import nearest

# Deeper than any key that DeepSpeed reads; it also ends the walk of a dict that holds itself.
_MAX_DEPTH = 8


@dataclass(frozen=True)
class Caller:
    """What the arguments of `deepspeed.initialize` say. The linter alone knows none of it."""

    data_parallel_size: float | None
    """As its mpu or mesh gives it. It counts only with `has_own_groups`."""
    has_optimizer: bool
    has_scheduler: bool
    has_own_groups: bool
    """An mpu, a mesh or a pipeline module decides how the ranks are grouped."""


class Setting(NamedTuple):
    path: KeyPath
    key: Key
    written: Any
    value: Any
    """After conversion: INVALID if that fails, ABSENT for a dropped "auto", UNKNOWN for a filled one."""


class Stray(NamedTuple):
    """A key that the release does not read where it stands."""

    path: KeyPath
    parent: Key
    written: Any


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


class Run:
    def __init__(
        self,
        document: Document,
        release: Release,
        frontends: frozenset[str],
        world_size: int | None = None,
        caller: Caller | None = None,
        filled: Mapping[str, Any] | None = None,
        model_ranks: int | None = 1,
    ) -> None:
        """`filled` holds what a launch makes the front end write into the config, by dotted key.

        `model_ranks` is how many ranks share one copy of the model, through groups that are formed outside
        the config. None if that is unknown.
        """
        self.document = document
        self.data: dict[Any, Any] = document.data if isinstance(document.data, dict) else {}
        self.release = release
        self.frontends = frontends
        copies, left_over = divmod(world_size, model_ranks) if world_size and model_ranks else (None, 0)
        self.world_size = None if left_over else copies
        """The ranks that the config's own settings divide."""
        self.caller = caller
        self.filled = filled or {}
        self.written_settings: list[Setting] = []
        self.settings: dict[str, Setting] = {}
        """By the path that the release's schema uses, whichever alias was written."""
        self.strays: dict[KeyPath, Stray] = {}
        self._values = dict(release.defaults)
        if frontends == LIGHTNING:
            self._values.update(dict.fromkeys(LIGHTNING_ADDS, UNKNOWN))
        self._params: dict[str, dict[str, Any]] = {}
        self._read_block((), release.root, self.data)
        self._values.update(self.filled)

    def _read_block(self, path: KeyPath, parent: Key, block: dict[Any, Any]) -> None:
        for name, written in block.items():
            here = (*path, name)
            key = parent.members.get(name)
            if key is None or key.refused:
                self.strays[here] = Stray(here, parent, written)
                # The config is refused, so the key that was meant never gets its default.
                for meant in nearest(str(name), parent.members) if parent.block == "strict" else ():
                    if meant not in block:
                        self._values[parent.members[meant].path] = UNKNOWN
            elif not key.needs_enabled or block.get("enabled"):
                setting = Setting(here, key, written, self._understand(here, key, written))
                self.written_settings.append(setting)
                self.settings[key.path] = setting
                if setting.value is not ABSENT:
                    is_wrong = setting.value is INVALID or (not key.raw and broken_bound(key, setting.value))
                    self._values[key.path] = UNKNOWN if is_wrong else setting.value
                if key.block and isinstance(written, dict) and not self._is_shadowed(here):
                    inner = self.release.keys["bf16"] if here == ("bfloat16",) else key
                    self._read_block(here, inner, written)

    def _is_shadowed(self, path: KeyPath) -> bool:
        return path == ("bfloat16",) and self.data.get("bf16") is not None

    def _understand(self, path: KeyPath, key: Key, written: Any) -> Any:
        if kind_of(written) is None or self.is_filled(path, written):
            return UNKNOWN
        if key.raw:
            return written
        return ABSENT if is_auto(written) else convert(key, written)

    def is_filled(self, path: KeyPath, written: Any) -> bool:
        return is_auto(written) and not self.frontends.isdisjoint(fillers(dotted(path), self.data))

    def value(self, name: str) -> Any:
        """What DeepSpeed uses for a key: its default if absent, None if the release lacks it."""
        return self._values.get(name)

    def is_off(self, name: str) -> bool:
        """Surely off. `not run.value(name)` also holds for a value that is not known yet."""
        value = self.value(name)
        return value is not UNKNOWN and not value

    def has(self, name: str) -> bool:
        return name in self.settings

    def setting_at(self, path: KeyPath) -> Setting | None:
        return next((setting for setting in self.written_settings if setting.path == path), None)

    def at(self, name: str) -> KeyPath:
        """The path of a key as it is written, or as it would be."""
        if name in self.settings:
            return self.settings[name].path
        parent, _, last = name.rpartition(".")
        key = self.release.keys.get(name)
        return (*(self.at(parent) if parent else ()), key.alias if key and key.alias else last)

    def written(self, path: KeyPath) -> Any:
        value: Any = self.data
        for part in path:
            if not isinstance(value, dict) or part not in value:
                return ABSENT
            value = value[part]
        return value

    def params(self, block: str) -> dict[str, Any]:
        """The `params` of the optimizer or the scheduler."""
        if block not in self._params:
            path = (block, "params")
            written = self.written(path)
            self._params[block] = {
                name: self.filled.get(f"{block}.params.{name}", UNKNOWN)
                if self.is_filled((*path, name), value) or kind_of(value) is None
                else value
                for name, value in (written.items() if isinstance(written, dict) else ())
                if isinstance(name, str)
            }
        return self._params[block]

    @cached_property
    def texts(self) -> list[tuple[KeyPath, str]]:
        """Every text value outside lists, under known keys or not."""
        return list(_texts((), self.data))

    @cached_property
    def is_for_hugging_face(self) -> bool:
        """The other front ends are ruled out, or the file counts on a front end to fill it."""
        if self.frontends <= HUGGING_FACE:
            return True
        return self.frontends >= HUGGING_FACE and any(self.is_filled(*text) for text in self.texts)

    @cached_property
    def stage(self) -> Any:
        block = self.data.get("zero_optimization", {})
        if isinstance(block, bool):
            return int(block)
        return self.value("zero_optimization.stage") if isinstance(block, dict) else UNKNOWN

    @cached_property
    def dtype(self) -> Any:
        """The dtype of the model's parameters: "fp16", "bf16", "fp32" or UNKNOWN."""
        switches = {name: self.value(f"{name}.enabled") for name in ("fp16", "bf16")}
        chosen = [name for name, value in switches.items() if value]
        if not chosen and UNKNOWN not in switches.values():
            is_open = self.frontends == LIGHTNING and not self.data.keys() >= switches.keys()
            return UNKNOWN if is_open else "fp32"
        return chosen[0] if len(chosen) == 1 else UNKNOWN

    @cached_property
    def data_parallel_size(self) -> float | None:
        """The number of ranks that DeepSpeed multiplies the batch by. None if it cannot be known."""
        if self.caller and self.caller.has_own_groups:
            return self.caller.data_parallel_size
        sequence, data = self.value("sequence_parallel_size"), self.value("data_parallel_size")
        if not (is_finite(sequence) and sequence > 0):
            return self.world_size
        if is_finite(data) and data > 0:
            return float(data)
        if self.world_size and self.release.since(changes.SEQUENCE_SIZE_DIVIDES_WORLD):
            return float(self.world_size / sequence)
        return self.world_size

    def offload(self, what: str) -> Any:
        """Where the "optimizer" or the "param" goes: "none", "cpu", "nvme" or UNKNOWN."""
        if self.value("zero_optimization.cpu_offload" + ("_param" if what == "param" else "")):
            return "cpu"
        return self.value(f"zero_optimization.offload_{what}.device")

    @property
    def optimizer_type(self) -> Any:
        """The optimizer that DeepSpeed builds from the config, or None."""
        return None if self.caller and self.caller.has_optimizer else self.value("optimizer.type")

    @property
    def scheduler_type(self) -> Any:
        """The scheduler that DeepSpeed builds from the config, or None."""
        replaced = self.caller and self.caller.has_scheduler
        return self.value("scheduler.type") if self.trains and not replaced else None

    @property
    def trains(self) -> bool:
        """False where `initialize` gets no optimizer from anywhere, as in ZeRO inference."""
        return self.caller is None or self.caller.has_optimizer or self.optimizer_type is not None


def _texts(path: KeyPath, block: dict[Any, Any]) -> Iterator[tuple[KeyPath, str]]:
    for name, value in block.items():
        if isinstance(value, str):
            yield (*path, name), value
        elif isinstance(value, dict) and len(path) < _MAX_DEPTH:
            yield from _texts((*path, name), value)

"""Where Transformers, PEFT, Accelerate and DeepSpeed export a model, and which files make one complete."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ds_guard.checkpoints.layout import Checkpoint, read_json, read_latest
from ds_guard.checkpoints.set_aside import was_set_aside

_WEIGHTS = re.compile(r"((diffusion_)?pytorch_|adapter_)?model([-._].*)?\.(safetensors|bin)")
_SHARD_NUMBER = re.compile(r"-\d{5}-of-(\d{5})(?=\.)")
_ADAPTER_CONFIG = "adapter_config.json"


@dataclass
class Export:
    """One model's or adapter's weights: a single file, or numbered shards and their index."""

    path: Path
    """The single file, or the name that the shards would have as one."""
    files: list[Path]
    """Those that exist."""

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def is_sharded(self) -> bool:
        return self.files != [self.path] and (bool(self.files) or os.path.lexists(self.index))

    @property
    def index(self) -> Path:
        """Transformers puts a variant, such as fp16, after `index`."""
        base, _, variant = self.path.stem.partition(".")
        with_variant = self.folder / f"{base}{self.path.suffix}.index.{variant}.json"
        return with_variant if with_variant.exists() else self.folder / f"{self.path.name}.index.json"

    def weight_map(self) -> dict[str, str] | None:
        """Return the shard of each tensor, or None without a readable index."""
        listed = (read_json(self.index) or {}).get("weight_map")
        is_readable = isinstance(listed, dict) and all(isinstance(name, str) for name in listed.values())
        return listed if is_readable else None

    def absent_shards(self) -> list[str]:
        """Return the shards that the numbers in the others' names call for."""
        expected = {
            _SHARD_NUMBER.sub(f"-{number:05d}-of-{match[1]}", file.name)
            for file in self.files[:1]
            if (match := _SHARD_NUMBER.search(file.name))
            for number in range(1, int(match[1]) + 1)
        }
        # A few writers count from 0, and so end one short.
        counts_from_0 = any("-00000-of-" in file.name for file in self.files)
        return [] if counts_from_0 else sorted(expected - {file.name for file in self.files})


def weight_files(folder: Path) -> list[Path]:
    """Return a folder's files that have the name of exported weights."""
    return sorted(file for file in folder.glob("*") if _WEIGHTS.fullmatch(file.name) and not file.is_dir())


def group_shards(files: Iterable[Path]) -> list[Export]:
    """Make one export of each single file, and one of each set of shards."""
    groups: dict[tuple[Path, bool], list[Path]] = {}
    for file in files:
        whole = file.with_name(_SHARD_NUMBER.sub("", file.name))
        groups.setdefault((whole, whole != file), []).append(file)
    return [Export(path, members) for (path, _), members in groups.items()]


def exports_in(folder: Path) -> list[Export]:
    """Return the exports in one folder, also those of which only the index or an adapter's config is left."""
    exports = group_shards(weight_files(folder))
    # Transformers leaves an earlier index in place when it saves a single file, and then does not read it.
    for index in sorted(folder.glob("*.index.json")):
        path = index.with_name(index.name.removesuffix(".index.json"))
        if _WEIGHTS.fullmatch(path.name) and not exports:
            exports.append(Export(path, []))
    for export in exports:
        if export.is_sharded and (listed := export.weight_map()):
            shards = (folder / name for name in sorted(set(listed.values())))
            export.files = [shard for shard in shards if os.path.isfile(shard)]
    # Where ZeRO-3 does not gather the weights, Trainer saves the engine in their place.
    if not exports and os.path.isfile(folder / _ADAPTER_CONFIG) and read_latest(folder) is None:
        exports.append(Export(folder / "adapter_model.safetensors", []))
    return exports


def exports_under(folder: Path, checkpoints: Iterable[Checkpoint] = ()) -> list[Export]:
    """Return the exports in a folder and in those directly inside it, but not those in `checkpoints`."""
    taken = {checkpoint.path for checkpoint in checkpoints}
    if folder in taken:
        return []
    inside = [one for one in sorted(folder.glob("*")) if os.path.isdir(one) and not one.name.startswith(".")]
    folders = [folder, *(one for one in inside if one not in taken and not was_set_aside(one))]
    return [export for one in folders for export in exports_in(one)]


def unusual_exports(folder: Path) -> list[Export]:
    """Return safetensors files of any name, or else the absent weights of a model whose config is there."""
    if files := sorted(file for file in folder.glob("*.safetensors") if not file.is_dir()):
        return group_shards(files)
    is_model = "architectures" in (read_json(folder / "config.json") or {})
    return [Export(folder / "model.safetensors", [])] if is_model else []

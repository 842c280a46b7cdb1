"""Where DeepSpeed and Trainer put checkpoints, and which files make one complete."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.shards import Shard

LATEST = "latest"
TRAINER_STATE = "trainer_state.json"
TRAINER_FOLDER = re.compile(r"checkpoint-(\d+)")
MODEL_STATES = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
ZERO_STATES = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt")
PIPELINE_LAYER = re.compile(r"layer_(\d+)-.*model_states\.pt")
SHARD_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")
_MAX_SHARDS = 2**20


@dataclass
class Description:
    """What a tag's first model file says about the whole tag."""

    step: int | None = None
    data_parallel: int = 1
    model_parallel: int = 1
    has_zero_states: bool = False
    is_node_local: bool = False
    config: Any = None


@dataclass
class Checkpoint:
    """One DeepSpeed tag, or one of Trainer's checkpoint-N folders with the tag inside it."""

    path: Path
    siblings: list[Checkpoint] = field(default_factory=list, repr=False, compare=False)

    @property
    def tag(self) -> str:
        return self.path.name

    @cached_property
    def is_trainer_folder(self) -> bool:
        if (self.path / TRAINER_STATE).exists():
            return True
        if not TRAINER_FOLDER.fullmatch(self.tag) or _holds_states(self.path):
            return False
        # Other scripts use the name too, so the state counts as missing only with some sign of Trainer.
        beside_others = any(self.path.parent.glob(f"checkpoint-*/{TRAINER_STATE}"))
        return beside_others or (self.path / "training_args.bin").exists() or not any(self.path.glob("*"))

    @cached_property
    def state_dir(self) -> Path | None:
        """The folder with DeepSpeed's own files."""
        if _holds_states(self.path):
            return self.path
        if tag := read_latest(self.path):
            return self.path / tag
        inside = [folder for folder in _folders(self.path) if _is_tag(folder)]
        if inside:
            return inside[-1]
        return None if self.is_trainer_folder or _has_trainer_name(self.path) else self.path

    @cached_property
    def files(self) -> list[Path]:
        folders = dict.fromkeys(folder for folder in (self.state_dir, self.path) if folder)
        files = [file for folder in folders for file in sorted(folder.glob("*"))]
        if self.state_dir:
            files += sorted(self.state_dir.glob("zero/*/*.pt"))  # a universal checkpoint
        files = [file for file in files if file.suffix in SHARD_SUFFIXES and not file.is_dir()]
        # Model files come first: they name the buffers and the parts of the flat partitions.
        return sorted(files, key=lambda file: not MODEL_STATES.fullmatch(file.name))

    @cached_property
    def description(self) -> Description:
        for path in self.files:
            if MODEL_STATES.fullmatch(path.name):
                try:
                    with path.open("rb") as file:
                        return _describe(Shard(path, file).root)
                except Exception:  # the scan says what is wrong with it
                    continue
        return Description()

    @cached_property
    def step(self) -> int | None:
        if self.is_trainer_folder and (match := TRAINER_FOLDER.fullmatch(self.tag)):
            return int(match[1])
        if self.description.step is not None:
            return self.description.step
        numbers = re.findall(r"\d{1,18}", self.tag)
        return int(numbers[-1]) if numbers else None

    @cached_property
    def modified(self) -> float:
        return max((path.stat().st_mtime for path in self.files if path.exists()), default=0.0)

    def missing_files(self) -> list[str]:
        missing = self._missing_trainer_files() if self.is_trainer_folder else []
        if self.state_dir:
            missing += [self.name_of(self.state_dir / name) for name in self._missing_states(self.state_dir)]
        return missing

    def name_of(self, file: Path) -> str:
        return str(file.relative_to(self.path))

    def _missing_trainer_files(self) -> list[str]:
        expected = {TRAINER_STATE}
        if self.state_dir and self.state_dir != self.path:
            expected.add(LATEST)
        for index in self.path.glob("*.index.json"):
            weights = (read_json(index) or {}).get("weight_map")
            expected.update(map(str, weights.values()) if isinstance(weights, dict) else ())
        missing = sorted(name for name in expected if not (self.path / name).exists())
        weights_saved = any(re.search("model|adapter", file.name) for file in self.path.glob("**/*"))
        return missing if weights_saved or self.state_dir else [*missing, "model.safetensors"]

    def _missing_states(self, folder: Path) -> list[str]:
        facts = self.description
        if facts.is_node_local or (folder / "zero").is_dir():
            return []
        present = {file.name for file in folder.glob("*_states.pt")}
        ranks = [(dp, mp) for mp in range(facts.model_parallel) for dp in range(facts.data_parallel)]
        if any(name.startswith("zero_") and MODEL_STATES.fullmatch(name) for name in present) or (
            _zero_stage(facts.config) == 3
        ):
            expected = {f"zero_pp_rank_{dp}_mp_rank_{mp:02d}_model_states.pt" for dp, mp in ranks}
        else:
            expected = {f"mp_rank_{mp:02d}_model_states.pt" for _, mp in ranks}
        if facts.has_zero_states or any(map(ZERO_STATES.fullmatch, present)):
            prefix = "bf16_" if any(name.startswith("bf16_") for name in present) else ""
            expected |= {f"{prefix}zero_pp_rank_{dp}_mp_rank_{mp:02d}_optim_states.pt" for dp, mp in ranks}
        return sorted((expected | self._layer_files_of_siblings()) - present)

    def _layer_files_of_siblings(self) -> set[str]:
        """No file lists a tag's pipeline layers or experts, but the run's previous tag has the same ones."""
        facts = self.description
        if self.state_dir is None or facts.config is None:
            return set()
        earlier = [other for other in self.siblings if (other.step or 0) < (self.step or 0)]
        for other in earlier[:1]:
            theirs = other.description
            same_run = (theirs.config, theirs.model_parallel) == (facts.config, facts.model_parallel)
            layers = {file.name for file in other.files if file.name.startswith(("layer_", "expp_"))}
            if same_run and layers >= {f.name for f in self.files if f.name.startswith(("layer_", "expp_"))}:
                return layers
        return set()


def find_checkpoints(directory: Path) -> list[Checkpoint]:
    """The checkpoints in a save directory, newest first; or the one that `directory` itself is."""
    if _holds_states(directory) or Checkpoint(directory).is_trainer_folder:
        nested = any(map(_has_trainer_name, _folders(directory)))
        if not nested:  # Trainer also writes its state beside the checkpoints when it has finished
            return [Checkpoint(directory)]
    latest = read_latest(directory)
    paths = {folder for folder in _folders(directory) if _is_tag(folder) or _has_trainer_name(folder)}
    found = [Checkpoint(path) for path in paths | ({directory / latest} if latest else set())]
    found.sort(key=lambda one: (-1 if one.step is None else one.step, one.modified, one.tag), reverse=True)
    for checkpoint in found:
        checkpoint.siblings = found
    return found


def read_latest(directory: Path) -> str | None:
    try:
        with open(directory / LATEST, encoding="utf-8") as file:
            tag = file.read(4096).strip()
    except (OSError, ValueError):
        return None
    return tag if tag.isprintable() and tag not in ("", ".", "..") and not tag.startswith("/") else None


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


def _describe(state: Any) -> Description:
    config = state.get("ds_config")
    data_parallel = int(state.get("dp_world_size", 1))
    model_parallel = int(state.get("mp_world_size", 1))
    if degrees := state.get("checkpoint_parallel_dimensions"):  # these leave sequence parallelism out
        model_parallel = min(model_parallel, math.prod(map(int, degrees.values())))
    if data_parallel * model_parallel > _MAX_SHARDS:
        raise ValueError("implausible world size")
    return Description(
        step=int(state["global_steps"]),
        data_parallel=data_parallel,
        model_parallel=model_parallel,
        has_zero_states=state.get("param_shapes") is not None,
        is_node_local=bool(_block(config, "checkpoint").get("use_node_local_storage")),
        config=config,
    )


def _block(config: Any, name: str) -> dict[str, Any]:
    block = config.get(name) if isinstance(config, dict) else None
    return block if isinstance(block, dict) else {}


def _zero_stage(config: Any) -> Any:
    return _block(config, "zero_optimization").get("stage")


def _folders(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*") if path.is_dir())


def _holds_states(folder: Path) -> bool:
    return any(folder.glob("*model_states.pt")) or any(folder.glob("*optim_states.pt"))


def _is_tag(folder: Path) -> bool:
    return bool(re.fullmatch(r"global_step\d+", folder.name)) or _holds_states(folder)


def _has_trainer_name(folder: Path) -> bool:
    return bool(TRAINER_FOLDER.fullmatch(folder.name))

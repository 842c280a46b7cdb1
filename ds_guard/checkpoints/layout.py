"""Where DeepSpeed and Trainer put checkpoints, and which files make one complete."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ds_guard.checkpoints.description import MODEL_STATES, ZERO_STATES, Description, RankFiles
from ds_guard.checkpoints.set_aside import original_name, was_set_aside
from ds_guard.checkpoints.shards import open_shard

LATEST = "latest"
TRAINER_STATE = "trainer_state.json"
TRAINER_FOLDER = re.compile(r"checkpoint-(\d+)")
PIPELINE_LAYER = re.compile(r"layer_(\d+)-.*model_states\.pt")
SHARD_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")
OFFLOAD_FOLDER = "offloaded_tensors"
_RANDOM_STATE = "rng_state_{}.pth"
_BEFORE_WEIGHTS = re.compile(r"(generation_)?config\.json|README\.md|\..*")
_TRAINER_FILE = re.compile(r"(pytorch_|adapter_)?model\b|optimizer\.|scheduler\.")


@dataclass
class Checkpoint:
    """One DeepSpeed tag, or one of Trainer's checkpoint-N folders with the tag inside it."""

    path: Path
    siblings: list[Checkpoint] = field(default_factory=list, repr=False, compare=False)

    @property
    def tag(self) -> str:
        return self.path.name

    @property
    def is_accelerates(self) -> bool:
        """Whether it is the tag that `save_state` writes, beside files of its own."""
        return self.path.name == "pytorch_model"

    @cached_property
    def is_trainer_folder(self) -> bool:
        if (self.path / TRAINER_STATE).exists():
            return True
        if not TRAINER_FOLDER.fullmatch(self.tag) or _holds_states(self.path):
            return False
        # Other scripts use the name too, so the state counts as missing only with some sign of Trainer.
        beside_others = any(self.path.parent.glob(f"checkpoint-*/{TRAINER_STATE}"))
        is_barely_begun = all(_BEFORE_WEIGHTS.fullmatch(file.name) for file in self.path.glob("*"))
        return beside_others or is_barely_begun or (self.path / "training_args.bin").exists()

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
    def offload_files(self) -> list[Path]:
        """The optimizer state that was on NVMe."""
        return sorted(self.state_dir.glob(f"{OFFLOAD_FOLDER}/**/*.swp")) if self.state_dir else []

    @cached_property
    def description(self) -> Description:
        models = [path for path in self.files if MODEL_STATES.fullmatch(path.name)]
        # A save under another ZeRO stage leaves the earlier one's model files in place.
        firsts = {path.name.startswith("zero_"): path for path in reversed(models)}.values()
        for path in [*sorted(firsts, key=modified_at, reverse=True), *models]:
            try:
                with open_shard(path) as shard:
                    return Description.of(shard.root)
            except Exception:  # the scan says what is wrong with it
                continue
        return Description()

    @cached_property
    def rank_files(self) -> list[RankFiles]:
        if self.state_dir is None or (self.state_dir / "zero").is_dir():
            return []
        return self.description.rank_files(self._states_present)

    @cached_property
    def _states_present(self) -> set[str]:
        return {file.name for file in self.state_dir.glob("*_states.pt")} if self.state_dir else set()

    @cached_property
    def _states_of_ranks(self) -> set[str]:
        return {name for files in self.rank_files for name in (files.model, files.optimizer) if name}

    @property
    def has_weights_only(self) -> bool:
        """Whether it is what Trainer saves with `save_only_model`."""
        return self.is_trainer_folder and self.state_dir is None and not any(self.path.glob("*optimizer*"))

    def saved_files(self) -> list[Path]:
        """What the last save wrote, without the user's own files and those of ranks that it did not have."""

        def is_saved(name: str) -> bool:
            if MODEL_STATES.fullmatch(name) or ZERO_STATES.fullmatch(name):
                return name in self._states_of_ranks
            return name.endswith("_states.pt") or bool(self.is_trainer_folder and _TRAINER_FILE.match(name))

        files = [file for file in self.files if is_saved(file.name)] + self.offload_files
        return files + list(self.path.glob(TRAINER_STATE))

    @cached_property
    def step(self) -> int | None:
        if self.is_trainer_folder and (match := TRAINER_FOLDER.fullmatch(original_name(self.path))):
            return int(match[1])
        if self.description.step is not None:
            return self.description.step
        numbers = re.findall(r"\d{1,18}", self.tag)
        return int(numbers[-1]) if numbers else None

    @cached_property
    def modified(self) -> float:
        return max(map(modified_at, self.files), default=modified_at(self.path))

    def missing_files(self) -> list[str]:
        missing = self._missing_trainer_files() if self.is_trainer_folder else []
        if self.state_dir:
            missing += [self.name_of(self.state_dir / name) for name in self._missing_states()]
        return missing

    def states_on_other_nodes(self) -> list[str]:
        """The files that node-local storage may hold elsewhere."""
        if not self.description.is_node_local:
            return []
        return sorted(self._states_of_ranks - self._states_present)

    @property
    def may_have_copies_elsewhere(self) -> bool:
        """Without ZeRO, node-local storage has no file for each rank, so it does not show its nodes."""
        facts = self.description
        return facts.is_node_local and not facts.has_zero_states and facts.data_parallel > 1

    def missing_random_states(self) -> list[str]:
        """Trainer's first rank finishes the folder without waiting for the others to write theirs."""
        facts = self.description
        if facts.is_node_local or not (self.path / _RANDOM_STATE.format(0)).exists():
            return []
        names = map(_RANDOM_STATE.format, range(facts.data_parallel * facts.model_parallel))
        return [name for name in names if not (self.path / name).exists()]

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

    def _missing_states(self) -> list[str]:
        if not self.rank_files:
            return []
        present = self._states_present
        if not self.description.is_node_local:
            return sorted((self._states_of_ranks | self._layer_files_of_siblings()) - present)
        # Under ZeRO-3 a rank's two files lie on one node. Otherwise a node has at least one rank's shard.
        pairs = [{files.model, files.optimizer} for files in self.rank_files if files.optimizer]
        if pairs and self.rank_files[0].model.startswith("zero_"):
            return sorted(name for pair in pairs if pair & present for name in pair - present)
        if pairs and not any(pair <= present for pair in pairs):
            return sorted(pairs[0] - present)
        return []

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
    paths = {folder for folder in paths if not was_set_aside(folder)}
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
    tag = tag.removeprefix(f"{directory.absolute()}/")  # DeepSpeed takes a whole path too
    return tag if tag.isprintable() and tag not in ("", ".", "..") and not tag.startswith("/") else None


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


def modified_at(path: Path) -> float:
    """0 for a file that is not there."""
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0


def _folders(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*") if path.is_dir())


def _holds_states(folder: Path) -> bool:
    return any(folder.glob("*model_states.pt")) or any(folder.glob("*optim_states.pt"))


def _is_tag(folder: Path) -> bool:
    return bool(re.fullmatch(r"global_step\d+", folder.name)) or _holds_states(folder)


def _has_trainer_name(folder: Path) -> bool:
    return bool(TRAINER_FOLDER.fullmatch(original_name(folder)))

"""Finds the empty, missing and non-finite tensors of an exported model or adapter."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from ds_guard.checkpoints.allowances import ALLOWANCES_KEY, GUARD_STATE_FILE, Allowed, read_empty
from ds_guard.checkpoints.contents import Progress, weights_problems
from ds_guard.checkpoints.exports import Export
from ds_guard.checkpoints.floats import FORMATS
from ds_guard.checkpoints.intended import IntendedValues
from ds_guard.checkpoints.layout import read_json
from ds_guard.checkpoints.naming import named_weights
from ds_guard.checkpoints.pickles import Tensor
from ds_guard.checkpoints.problems import Problem
from ds_guard.checkpoints.shards import open_shard

# An export does not say which tensors are parameters. These are torch's and PEFT's names for them.
_PARAMETER = re.compile(
    r"(^|\.)((\w+_proj_)?(weight|bias)(_[a-z]+_l\d+\w*)?|lora_\w+|prompt_embeddings|running_(mean|var))$"
)
_LORA_HALF = re.compile(r"(?<![^.])(lora_(?:embedding_)?)([AB])(?=\.weight$|$)")
_PLACEHOLDER_SHAPE = (0,)
"""What ZeRO-3 leaves in the place of a partitioned parameter."""


def has_parameter_name(name: str) -> bool:
    return bool(_PARAMETER.search(name))


class ExportScan:
    """Judges one export. Problems name their files relative to `root`.

    `sizes` has the true number of values of each tensor, by name, where the model is at hand.
    """

    def __init__(self, export: Export, root: Path, sizes: Mapping[str, int] | None = None) -> None:
        self._export = export
        self._root = root
        self._record = read_json(export.folder / GUARD_STATE_FILE)
        self._sizes = dict.fromkeys(read_empty(self._record), 0) if sizes is None else sizes

    @cached_property
    def _headers(self) -> dict[Path, dict[str, Tensor]]:
        """The tensors of each file that can be opened."""
        headers = {}
        for file in self._export.files:
            try:
                with open_shard(file) as shard:
                    headers[file] = {one.name: one.tensor for one in named_weights(shard.root)}
            except Exception:  # `value_problems` says what is wrong with it
                continue
        return headers

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for header in self._headers.values() for name, tensor in header.items()}

    @property
    def is_readable(self) -> bool:
        """Whether all its shards are there, and each can be opened."""
        export = self._export
        return 0 < len(self._headers) == len(export.files) and not export.absent_shards()

    def file_problems(self) -> Iterator[Problem]:
        """Yield the files that are absent, and the tensors that the index lists in vain."""
        export = self._export
        if not export.is_sharded:
            if not export.files:
                yield Problem(kind="missing", file=self._name(export.path))
            return
        if (listed := export.weight_map()) is None:
            if os.path.lexists(export.index):
                yield Problem(kind="corrupt", file=self._name(export.index), message="it has no weight_map")
            else:
                yield Problem(kind="missing", file=self._name(export.index))
        elif not listed:
            yield Problem(kind="empty", file=self._name(export.index), message="it lists no tensor")
        for name in sorted(set(listed.values())) if listed else export.absent_shards():
            if export.folder / name not in export.files:
                yield Problem(kind="missing", file=self._name(export.folder / name))
        for tensor, name in (listed or {}).items():
            if export.folder / name in self._headers and tensor not in self.tensors:
                yield Problem(kind="missing", file=self._name(export.folder / name), tensor=tensor)

    def tensor_problems(self) -> Iterator[Problem]:
        """Yield the tensors that are empty, and the absent halves of LoRA pairs. Only headers are read."""
        if self.is_readable and not self.tensors:
            yield Problem(kind="empty", file=self._name(self._export.files[0]), message="it holds no tensor")
        empty = [name for name, one in self.tensors.items() if not one.numel and self._sizes.get(name) != 0]
        is_hollow = len(empty) == len(self.tensors)
        was_not_gathered = any(map(self._is_placeholder, empty))
        for name in empty:
            tensor, file = self.tensors[name], self._file_of(name)
            is_alike = tensor.shape == _PLACEHOLDER_SHAPE and tensor.dtype in FORMATS
            if is_hollow or self._is_placeholder(name) or (was_not_gathered and is_alike):
                yield Problem(kind="empty", file=file, tensor=name)
            elif tensor.dtype in FORMATS:  # quantizers keep empty tables of integers
                yield Problem(kind="unverified", file=file, message=f"{name} is empty, perhaps by design")
        for name in self.tensors if self.is_readable else ():
            other = _LORA_HALF.sub(lambda half: half[1] + ("B" if half[2] == "A" else "A"), name)
            if other not in self.tensors:
                yield Problem(kind="missing", file=self._file_of(name), tensor=other)

    def value_problems(
        self, progress: Progress, allowed: Mapping[str, Allowed] | None = None
    ) -> Iterator[Problem]:
        """Read every value, and yield the damaged files and non-finite tensors.

        `allowed` takes the place of the record that the guard leaves beside an export.
        """
        intended = IntendedValues(self._record if allowed is None else {ALLOWANCES_KEY: allowed})
        intended.learn("", self.tensors)  # a packed weight and its quantization state can lie in two shards
        for problem in weights_problems(self._root, self._export.files, intended, progress):
            if problem.tensor is None or problem.nan or self._is_parameter(problem.tensor):
                yield problem
            else:
                message = f"{problem.tensor} holds inf, as a buffer may by design"
                yield Problem(kind="unverified", file=problem.file, message=message)

    def _is_parameter(self, name: str) -> bool:
        # GPT-2 and its kin call their attention mask `bias`.
        is_mask = name.endswith("bias") and name in self.tensors and len(self.tensors[name].shape) > 1
        return name in self._sizes or (has_parameter_name(name) and not is_mask)

    def _is_placeholder(self, name: str) -> bool:
        """Whether an empty tensor stands for a parameter that has values."""
        if self.tensors[name].shape != _PLACEHOLDER_SHAPE:
            return False
        # A layer that was pruned to no outputs has such a bias, beside a weight that kept its dimensions.
        weight = self.tensors.get(name.removesuffix("bias") + "weight")
        is_pruned = weight is not None and not weight.numel and weight.shape != _PLACEHOLDER_SHAPE
        return self._is_parameter(name) and not is_pruned

    def _file_of(self, tensor: str) -> str:
        return self._name(next(file for file, header in self._headers.items() if tensor in header))

    def _name(self, file: Path) -> str:
        return os.path.relpath(file, self._root)

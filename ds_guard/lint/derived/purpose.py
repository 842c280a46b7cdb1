"""What the name of a file or a key suggests that it is for. That only ever lowers a warning."""

from __future__ import annotations

import os
import re

_INFERENCE = re.compile(r"(?<![a-z])(?:eval|infer|predict)")
_FOLDERS = frozenset({"eval", "evaluation", "inference"})
_SETTING_OF_TRAINING = re.compile(
    r"(?:^|_)lr(?:_|$)|learning_rate|clip|warmup|decay|accumulation_steps|_checkpointing|offload"
    r"|precision|fp16|bf16|fp32|optimizer|scheduler|tensor_parallel_size|sequence_parallel|grad_acc|max_norm"
)


def names_a_setting_of_training(key: str) -> bool:
    """Return whether a key is named for something that a DeepSpeed config can set."""
    return bool(_SETTING_OF_TRAINING.search(key)) and not key.startswith(("save_", "load_", "log_"))


def is_named_for_inference(path: str) -> bool:
    """Return whether the file or its folder is named for evaluation or inference, and not for training."""
    *folders, name = path.lower().split(os.sep)
    is_named = _INFERENCE.search(name) or not _FOLDERS.isdisjoint(folders[-2:])
    return bool(is_named) and "train" not in name and "tun" not in name

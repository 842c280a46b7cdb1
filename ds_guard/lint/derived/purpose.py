"""What a file's name suggests that it is for. That only ever lowers a warning."""

from __future__ import annotations

import os
import re

_INFERENCE = re.compile(r"(?<![a-z])(?:eval|infer|predict)")
_FOLDERS = frozenset({"eval", "evaluation", "inference"})


def is_named_for_inference(path: str) -> bool:
    """Return whether the file or its folder is named for evaluation or inference, and not for training."""
    *folders, name = path.lower().split(os.sep)
    is_named = _INFERENCE.search(name) or not _FOLDERS.isdisjoint(folders[-2:])
    return bool(is_named) and "train" not in name and "tun" not in name

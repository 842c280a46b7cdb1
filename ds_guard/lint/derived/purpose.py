"""What a file's name suggests that it is for. That only ever lowers a warning."""

from __future__ import annotations

import os
import re

_INFERENCE = re.compile(r"(?<![a-z])(?:eval|infer|predict)")


def is_named_for_inference(path: str) -> bool:
    """Return whether the file or its folder is named for evaluation or inference, and not for training."""
    folder, name = os.path.split(path.lower())
    names = [*folder.split(os.sep)[-2:], name]
    telling = [one for one in names if "train" in one or "tun" in one or _INFERENCE.search(one)]
    return bool(telling) and "train" not in telling[-1] and "tun" not in telling[-1]

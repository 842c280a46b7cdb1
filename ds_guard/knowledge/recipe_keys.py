"""The keys that each framework's recipes take, in any release. See scripts/extract_recipe_keys.py."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path

# Whose arguments a recipe is parsed into. None stands for a script with Trainer's or TRL's parser,
# whose recipes often come from the Alignment Handbook.
_PACKAGES = {
    "llamafactory": ("llamafactory", "transformers"),
    "swift": ("swift", "transformers", "trl"),
    "axolotl": ("axolotl",),
    "trl": ("trl", "transformers"),
    None: ("trl", "transformers", "alignment"),
}


@cache
def recipe_keys(framework: str | None) -> frozenset[str]:
    """Empty for a framework whose recipes take the keys of the user's own classes."""
    data = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))
    return frozenset(key for package in _PACKAGES.get(framework, ()) for key in data[package])

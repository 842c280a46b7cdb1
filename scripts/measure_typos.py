"""How many one-letter key typos are flagged, and how many get the right spelling: measure_typos.py CORPUS

CORPUS holds an expected.json that lists files with a verdict; those that pass are used. Each key of each
file gets one seeded typo of each kind. Keys that DeepSpeed never reads are left out.
"""

from __future__ import annotations

import argparse
import json
import random
import string
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ds_guard import validate_config
from ds_guard.config.reading import read_document

KeyPath = tuple[str, ...]
TARGETS = {"flagged": 0.99, "spelled": 0.95}


def key_paths(block: dict[str, Any], path: KeyPath = ()) -> Iterator[KeyPath]:
    for name, value in block.items():
        yield (*path, name)
        if isinstance(value, dict):
            yield from key_paths(value, (*path, name))


def typos(word: str, chance: random.Random) -> set[str]:
    """A letter dropped, added, replaced, and swapped with its neighbour."""
    at, letter = chance.randrange(len(word)), chance.choice(string.ascii_lowercase)
    head, tail = word[:at], word[at + 1 :]
    swapped = head + tail[:1] + word[at] + tail[1:]
    return {head + tail, head + letter + word[at:], head + letter + tail, swapped} - {word}


def renamed(block: dict[str, Any], path: KeyPath, new: str) -> dict[str, Any]:
    if len(path) == 1:
        return {new if name == path[0] else name: value for name, value in block.items()}
    return {**block, path[0]: renamed(block[path[0]], path[1:], new)}


def measure(config: dict[str, Any], chance: random.Random) -> Iterator[tuple[str, bool, bool]]:
    """For each typo: its dotted path, whether it is flagged, and whether the help spells the key."""
    unread = [f"{f.key}." for f in validate_config(config, select=["unknown-key", "misplaced-key"])]
    for path in key_paths(config):
        if path[0].startswith(("_", "$")) or f"{'.'.join(path)}.".startswith(tuple(unread)):
            continue
        for typo in sorted(typos(path[-1], chance)):
            dotted = ".".join((*path[:-1], typo))
            found = [f for f in validate_config(renamed(config, path, typo)) if f.key == dotted]
            yield dotted, bool(found), any(f'"{path[-1]}"' in finding.help for finding in found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    corpus = parser.parse_args().corpus
    chance, counts, misses = random.Random(0), Counter[str](), Counter[str]()
    for entry in json.loads((corpus / "expected.json").read_text()):
        if entry["expect"] == "pass":
            for dotted, flagged, spelled in measure(read_document(corpus / entry["file"]).data, chance):
                counts.update(total=1, flagged=flagged, spelled=spelled)
                misses[dotted] += not spelled
    for dotted, count in (+misses).most_common(10):
        print(f"missed {count} times: {dotted}")
    for name, target in TARGETS.items():
        share = counts[name] / counts["total"]
        print(f"{name}: {counts[name]} of {counts['total']} ({share:.2%}; the target is {target:.0%})")
    return int(any(counts[name] < target * counts["total"] for name, target in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())

"""Adds the keys that a framework's recipes take to ds_guard/knowledge/recipe_keys.json.

python scripts/extract_recipe_keys.py FRAMEWORK SOURCE...

A source is a git directory, whose tags and HEAD are all read, or a folder that holds the installed package.
Keys are never removed: a key of any release is no typo. Nothing is imported from the sources.
"""

from __future__ import annotations

import argparse
import ast
import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

DATA = Path(__file__).parents[1] / "ds_guard" / "knowledge" / "recipe_keys.json"
# The files whose dataclasses or pydantic models a recipe is parsed into.
FILES = {
    "transformers": r"transformers/training_args(_seq2seq)?",
    "trl": r"trl/(trainer/\w+_config|experimental/\w+/\w+_config|scripts/\w+|commands/cli_utils)",
    "alignment": r"alignment/configs",
    "llamafactory": r"(llamafactory|llmtuner)/hparams/\w+",
    "swift": r"swift/((llm/)?arguments?/[\w/]+|(\w+/|llm/utils/)(\w+_)?(arguments?|args_mixin))",
    "axolotl": r"axolotl/(utils/(schemas|config/models/input)/[\w/]+|integrations/[\w/]*args)",
}


def texts(source: Path, wanted: re.Pattern[str]) -> Iterator[bytes]:
    if not (source / "HEAD").is_file():
        yield from (path.read_bytes() for path in source.rglob("*.py") if wanted.search(path.as_posix()))
        return

    def git(*words: str) -> bytes:
        return subprocess.run(["git", "--git-dir", source, *words], capture_output=True, check=True).stdout

    revisions = ["HEAD", *git("tag").decode().split()]
    rows = {row for revision in revisions for row in git("ls-tree", "-r", revision).decode().splitlines()}
    yield from (git("cat-file", "blob", row.split()[2]) for row in rows if wanted.search(row))


def fields(text: bytes) -> Iterator[str]:
    """The annotated attributes of every class, and their aliases."""
    for block in (node for node in ast.parse(text).body if isinstance(node, ast.ClassDef)):
        for line in block.body:
            if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name):
                yield line.target.id
                for word in line.value.keywords if isinstance(line.value, ast.Call) else ():
                    if word.arg == "alias" and isinstance(word.value, ast.Constant):
                        yield str(word.value.value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("framework", choices=FILES)
    parser.add_argument("sources", nargs="+", type=Path)
    arguments = parser.parse_args()
    wanted = re.compile(rf"\b(?:{FILES[arguments.framework]})\.py$")
    distinct = {text for source in arguments.sources for text in texts(source, wanted)}
    found = {name for text in distinct for name in fields(text) if name[0].islower()}
    if not found:
        parser.error(f"the sources hold no arguments of {arguments.framework}")
    data = json.loads(DATA.read_text()) if DATA.exists() else {}
    data[arguments.framework] = sorted(found.union(data.get(arguments.framework, ())))
    DATA.write_text(json.dumps(data, indent=0, sort_keys=True) + "\n")
    print(f"{arguments.framework}: {len(data[arguments.framework])} keys, from {len(distinct)} files")


if __name__ == "__main__":
    main()

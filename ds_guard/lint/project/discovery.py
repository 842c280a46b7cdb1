"""Finds DeepSpeed and Accelerate configs by their content."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Callable, Iterator

from ds_guard.config.document import MAX_BYTES
from ds_guard.config.reading import YAML_SUFFIXES
from ds_guard.config.schema import top_level_keys
from ds_guard.lint.project.gitignore import IgnoreRules

HEAD_BYTES = 64 * 2**10
SUFFIXES = frozenset({".json", ".hjson", ".jsonc", ".json5", ".conf", ".config", ".cfg", "", *YAML_SUFFIXES})
_SKIPPED_DIRECTORIES = frozenset(
    {".git", ".hg", ".svn", ".tox", ".nox", ".ipynb_checkpoints", ".mypy_cache"}
    | {"__pycache__", "node_modules", "site-packages"}
)

# Names that only DeepSpeed uses. They are prefixes, so that a misspelt config is still found.
_OWN_KEY = re.compile(r"zero_optimi|zero_allow_|train_micro_batch|steps_per_print|wall_clock_break")
_SHARED_KEY = re.compile(r"train_batch_s|gradient_clipping|gradient_accumulation_s|fp16|bf16|bfloat16")
# Model configs, trainer arguments and GPT-NeoX files, which all borrow some of DeepSpeed's keys.
_NEOX_KEYS = frozenset({"pipe_parallel_size", "num_layers", "num_attention_heads"})
_FOREIGN_KEYS = frozenset(
    {"architectures", "model_type", "hidden_size", "transformers_version", "model_parallel_size"}
    | {"model_name_or_path", "output_dir", "learning_rate", "per_device_train_batch_size", "deepspeed"}
)
_ACCELERATE_KEY = re.compile(r"""^["']?(?:compute_environment|distributed_type)["']?[ \t]*:""", re.MULTILINE)
_USES_DEEPSPEED = re.compile(
    r"""^[ \t{]*["']?(?:distributed_type["']?[ \t]*:[ \t]*["']?(?i:deepspeed)"""
    r"""|deepspeed_config["']?[ \t]*:[ \t]*(?:\{\s*[^\s}]|(?:#.*)?\r?\n[ \t]+\w))""",
    re.MULTILINE,
)
_TOKEN = re.compile(
    r"""(?:"([^"\r\n]*)"|'([^'\r\n]*)'|([\w-]+))[ \t]*:\s*(\{)?"""
    r"""|([{}\[\]])|"(?:[^"\\\r\n]|\\.)*"?|[\w-]+|(?:\#|//)[^\r\n]*|/\*(?s:.*?)(?:\*/|\Z)"""
)


def walk(directory: str, on_error: Callable[[OSError], None]) -> Iterator[str]:
    """The files under a directory that may be configs, sorted, with paths that start as `directory` does."""
    pending = [(directory, IgnoreRules.above(directory))]
    while pending:
        folder, rules = pending.pop()
        try:
            files, folders = _list(folder)
        except OSError as error:
            on_error(error)
            continue
        if "pyvenv.cfg" in files and folder != directory:
            continue
        rules = rules.entering(folder)
        absolute, shown = os.path.abspath(folder), "" if folder == os.curdir else folder
        for name in sorted(files):
            if not rules.ignores(os.path.join(absolute, name), is_directory=False):
                yield os.path.join(shown, name)
        for name in sorted(folders, reverse=True):
            if not rules.ignores(os.path.join(absolute, name), is_directory=True):
                pending.append((os.path.join(shown, name), rules))


def _list(folder: str) -> tuple[list[str], list[str]]:
    files, folders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in _SKIPPED_DIRECTORIES:
                    folders.append(entry.name)
            elif os.path.splitext(entry.name)[1].lower() in SUFFIXES and os.path.isfile(entry):
                files.append(entry.name)
    return files, folders


def looks_like_config(path: str) -> bool:
    """Judges by the start of the file, and without a parser, so that a broken config is found too."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            return False
        head = _decode(file.read(HEAD_BYTES))
    if path.lower().endswith(YAML_SUFFIXES):
        return bool(_ACCELERATE_KEY.search(head) and _USES_DEEPSPEED.search(head))
    if not (_OWN_KEY.search(head) or _SHARED_KEY.search(head) or "distributed_type" in head):
        return False
    if not os.path.splitext(path)[1] and not head.lstrip().startswith("{"):
        return False  # a script, say, that writes a config
    keys = _top_level_keys(head)
    if "distributed_type" in keys or "compute_environment" in keys:
        return bool(_USES_DEEPSPEED.search(head.replace(",", "\n")))
    return _are_deepspeed_keys(keys)


def _are_deepspeed_keys(keys: dict[str, bool]) -> bool:
    names = {name.replace("-", "_") for name in keys if not name.startswith(("_", "$"))}
    if len(names & _NEOX_KEYS) >= 2:
        return False
    known = {name for name in names if name in top_level_keys() or _OWN_KEY.match(name)}
    known |= {name for name in names if name == "ds_guard" or _SHARED_KEY.match(name)}
    mostly_known = 2 * len(known) > len(names)
    foreign = names & (_FOREIGN_KEYS | _NEOX_KEYS)
    if any(_OWN_KEY.match(name) for name in names):
        return mostly_known or not foreign
    has_precision_block = any(keys.get(name) for name in ("fp16", "bf16", "bfloat16"))
    has_batch_size = any(name.startswith("train_batch_s") for name in names)
    if has_precision_block:
        return mostly_known or (has_batch_size and not foreign)
    if known == names and (keys.get("optimizer") or "gradient_accumulation_steps" in names):
        return not names & {"fp16", "bf16"}  # as flags, these are a trainer's arguments
    return has_batch_size and 2 * len(known) >= len(names) and not foreign


def _top_level_keys(text: str) -> dict[str, bool]:
    """Each key of the outermost object, and whether its value is an object."""
    keys: dict[str, bool] = {}
    depth, top = 0, None
    for double, single, bare, block, bracket in _TOKEN.findall(text):
        if top is None and (bracket or double or single or bare):
            if bracket == "[":
                break
            top = 1 if bracket else 0  # Hjson may leave out the outer braces
        if depth == top and (name := double or single or bare):
            keys[name] = bool(block)
        if block or bracket:
            depth += -1 if bracket in ("}", "]") else 1
    return keys


def _decode(head: bytes) -> str:
    """A UTF-16 config must be found, because it is an error."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        head = head[2:]
    return head.replace(b"\0", b"").decode("utf-8-sig", "replace")

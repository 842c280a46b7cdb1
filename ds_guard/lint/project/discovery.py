"""Finds configs, scripts and recipes by their content."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
from collections.abc import Callable, Container, Iterator
from enum import Enum
from typing import Any

from ds_guard.config.document import MAX_BYTES
from ds_guard.config.reading import YAML_SUFFIXES
from ds_guard.config.schema import top_level_keys
from ds_guard.knowledge.launchers import JOB_COMMANDS, LAUNCH_LINE, STARTS_A_PROGRAM, may_show_launch
from ds_guard.lint.project.gitignore import IgnoreRules
from ds_guard.lint.spelling import nearest

HEAD_BYTES = 64 * 2**10
SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".slrm", ".sl", ".job", ".pbs", ".sub")
_CONFIG_SUFFIXES = (".json", ".hjson", ".jsonc", ".json5", ".conf", ".config", ".cfg", *YAML_SUFFIXES)
PAGE_SUFFIXES = (".md", ".markdown", ".mdx", ".qmd", ".rst", ".ipynb", ".py")
MAX_PAGE_BYTES = 64 * 2**20  # a notebook holds its pictures
SUFFIXES = frozenset({"", *_CONFIG_SUFFIXES, *SCRIPT_SUFFIXES, *PAGE_SUFFIXES})
_VENV = "pyvenv.cfg"
_SKIPPED_DIRECTORIES = frozenset(
    {".git", ".hg", ".svn", ".tox", ".nox", ".ipynb_checkpoints", ".mypy_cache", ".hydra"}
    | {".history", "__pycache__", "node_modules", "site-packages"}
)
# What a copy of DeepSpeed's repository brings with it.
_BESIDE_DEEPSPEED = ("tests", "docs", "blogs")

# Names that only DeepSpeed uses. They are prefixes, so that a misspelt config is still found.
_OWN_KEY = re.compile(r"zero_optimi|zero_allow_|train_micro_batch|steps_per_print|wall_clock_break")
_SHARED_KEY = re.compile(r"train_batch_s|gradient_clipping|gradient_accumulation_s|fp16|bf16|bfloat16")
_CONFIG_WORDS = (*f"{_OWN_KEY.pattern}|{_SHARED_KEY.pattern}".split("|"), "distributed_type")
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
_SHELL_HEADER = re.compile(r"\s*#![^\n]*\b(?:ba|da|k|z)?sh\b|(?:\s*#[^\n]*\n)*?#SBATCH ")
_LAUNCHER_LINE = re.compile(f"^{LAUNCH_LINE}", re.MULTILINE)
SCRIPT_NAME = re.compile(r"^[ \t]*(?:source|\.) +(\S+)|(?<![^\s/=])([^\s/=]*\.(?:ba)?sh)\b", re.MULTILINE)
_QUOTED_LAUNCHER = re.compile(
    r"""[\s"'](?:(?:deepspeed|torchrun)(?: +[-{]| +\S+\.py|["'],)|accelerate(?: |["'],\s*["'])launch)"""
    r"""|[ "']--deepspeed|torch\.distributed\.(?:run|launch)\b"""
)
# Tests, and a project's copies of the libraries that it trains with.
NOT_ITS_OWN = re.compile(
    r"(?:^|/)(?:tests?/|test_[^/]*$|conftest\.py$"
    r"|(?:src/(?:transformers|accelerate|diffusers|peft)|transformers/models|trl/(?:trainer|models))/)"
)
_IS_A_RECIPE_OR_CONFIG = re.compile(r"^(?:deepspeed|zero_optimization):", re.MULTILINE)
_RECORD_OF_A_RUN = re.compile(r"^(?:_wandb|wandb_version):", re.MULTILINE)
_RECIPE_KEY = re.compile(
    r"""^(?:[ \t]*["'])?deepspeed["']?[ \t]*:(?![ \t]*(?:null|false|none)\b)"""
    r"""|^[ \t]*(?:deepspeed|ds)(?:_config|_cfg)?(?:_file|_path)?:[ \t]*(?:\S+\.json|(?:#.*)?\r?\n)"""
    r"""|^(?!deepspeed:)d[eps_]{5,9}d:"""  # the same key, misspelt
    r"""|^[ \t]*(?:strategy|\w*backend|class_path|_target_)[ \t]*:[^\n#]*deepspeed""",
    re.MULTILINE | re.IGNORECASE,
)


class Kind(Enum):
    CONFIG = "a DeepSpeed config or an Accelerate file"
    SCRIPT = "a shell or Slurm script"
    PAGE = "shell commands among other text: documentation, a notebook, a Makefile, a job file or Python"
    RECIPE = "a file that may be a recipe; only parsing it tells"


def walk(
    directory: str, on_error: Callable[[OSError], None], suffixes: Container[str] = SUFFIXES
) -> Iterator[str]:
    """The files under a directory that may be of use, sorted, with paths that start as `directory` does."""
    pending = [(directory, IgnoreRules.above(directory))]
    while pending:
        folder, rules = pending.pop()
        try:
            files, folders = _list(folder, suffixes)
        except OSError as error:
            on_error(error)
            continue
        if folder != directory:
            if _VENV in files or _is_deepspeed(folder):
                continue
            if "deepspeed" in folders and _is_deepspeed(os.path.join(folder, "deepspeed")):
                folders = [name for name in folders if name not in _BESIDE_DEEPSPEED]
        rules = rules.entering(folder)
        absolute, shown = os.path.abspath(folder), "" if folder == os.curdir else folder
        for name in sorted(files):
            if not rules.ignores(os.path.join(absolute, name), is_directory=False):
                yield os.path.join(shown, name)
        for name in sorted(folders, reverse=True):
            if not rules.ignores(os.path.join(absolute, name), is_directory=True):
                pending.append((os.path.join(shown, name), rules))


def _is_deepspeed(folder: str) -> bool:
    return folder.endswith("deepspeed") and os.path.isfile(os.path.join(folder, "git_version_info.py"))


def _list(folder: str, suffixes: Container[str]) -> tuple[list[str], list[str]]:
    files, folders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in _SKIPPED_DIRECTORIES:
                    folders.append(entry.name)
            elif (os.path.splitext(entry.name)[1].lower() in suffixes or entry.name == _VENV) and (
                entry.is_file(follow_symlinks=False) or os.path.isfile(entry)
            ):
                files.append(entry.name)
    return files, folders


def kind_of_found(path: str, starts_program: Callable[[str, str], bool]) -> Kind | None:
    """Judges by the start of the file, and without a parser, so that a broken config is found too.

    `starts_program` tells from a path and its text whether that starts a program which may use DeepSpeed.
    """
    if path.endswith(".py") and not _may_start_a_launcher(path):
        return None
    if _is_page(path):
        text = page_text(path)
        return Kind.PAGE if may_show_launch(text) or starts_program(path, text) else None
    head = head_of(path)
    if head is None:
        return None
    if is_script(path, head):
        may_launch = (
            may_show_launch(head, is_script=True)
            or SCRIPT_NAME.search(head)
            or os.path.getsize(path) > HEAD_BYTES
        )
        return Kind.SCRIPT if may_launch or starts_program(path, head) else None
    if path.lower().endswith(YAML_SUFFIXES):
        if _ACCELERATE_KEY.search(head):
            return Kind.CONFIG if _USES_DEEPSPEED.search(head) else None
        if _is_job_file(head):
            return Kind.PAGE
        if _RECIPE_KEY.search(head):
            return None if _RECORD_OF_A_RUN.search(head) else Kind.RECIPE
        # DeepSpeed reads JSON under any name. GPT-NeoX's files look alike, but mix in keys of their own.
        return Kind.CONFIG if is_config_text(head) and _are_mostly_known(_top_level_keys(head)) else None
    if is_config_text(head, needs_brace=not os.path.splitext(path)[1]):
        return Kind.CONFIG
    is_json = path.lower().endswith(".json")
    return Kind.RECIPE if is_json and '"deepspeed"' in head and "deepspeed" in _top_level_keys(head) else None


def accelerate_files_in(directory: str) -> list[str]:
    """Return the Accelerate files under a directory that use DeepSpeed."""
    found = []
    for path in walk(directory, lambda error: None, YAML_SUFFIXES):
        with contextlib.suppress(OSError):
            if _USES_DEEPSPEED.search(head := head_of(path) or "") and _ACCELERATE_KEY.search(head):
                found.append(path)
    return found


def kind_of_named(path: str) -> Kind:
    """A file that the user names is a config, unless it shows itself to be something else."""
    if _is_page(path):
        return Kind.PAGE
    try:
        head = head_of(path) if os.path.isfile(path) else None  # a pipe can be read only once
    except OSError:
        head = None
    if is_script(path, head or ""):
        return Kind.SCRIPT
    if head is None or _ACCELERATE_KEY.search(head) or is_config_text(head):
        return Kind.CONFIG
    if path.lower().endswith(YAML_SUFFIXES) and _is_job_file(head):
        return Kind.PAGE
    return Kind.RECIPE if path.lower().endswith((".json", *YAML_SUFFIXES)) else Kind.CONFIG


def speaks_of_deepspeed(path: str) -> bool:
    """Return whether a file of settings names DeepSpeed or has its keys. This spares parsing a dataset."""
    with contextlib.suppress(OSError):
        head = (head_of(path) or "") if os.path.isfile(path) else ""
        return "deepspeed" in head or "ds_c" in head or is_config_text(head)
    return False


def mentions(path: str, word: str) -> bool:
    return word in (head_of(path) or "")


def _is_job_file(head: str) -> bool:
    has_commands = JOB_COMMANDS.search(head) and may_show_launch(head) and STARTS_A_PROGRAM.search(head)
    return bool(has_commands) and not _IS_A_RECIPE_OR_CONFIG.search(head)


def _may_start_a_launcher(path: str) -> bool:
    """Return whether a Python file starts processes, and has a string that begins with a launcher."""
    head = "" if NOT_ITS_OWN.search(os.path.relpath(path)) else head_of(path) or ""
    return ("subprocess" in head or "os.system" in head) and bool(_QUOTED_LAUNCHER.search(head))


def _is_page(path: str) -> bool:
    return path.lower().endswith(PAGE_SUFFIXES) or os.path.basename(path) == "Makefile"


def page_text(path: str) -> str:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_PAGE_BYTES:
            message = f"it is larger than {MAX_PAGE_BYTES // 2**20} MiB, which is ds_guard's limit"
            raise OSError(errno.EFBIG, message, path)
        return decode(file.read())


def head_of(path: str) -> str | None:
    with open(path, "rb") as file:
        return None if os.fstat(file.fileno()).st_size > MAX_BYTES else decode(file.read(HEAD_BYTES))


def decode(data: bytes) -> str:
    """Return a file's text for searching, also if it is UTF-16 or its lines end in a bare CR."""
    return re.sub(r"\r(?!\n)", "\n", data.decode(json.detect_encoding(data), "replace"))


def is_script(name: str, head: str) -> bool:
    if name.lower().endswith(SCRIPT_SUFFIXES):
        return True
    if name.lower().endswith((*_CONFIG_SUFFIXES, *PAGE_SUFFIXES)):
        return False
    is_bare = not os.path.splitext(name)[1] and not os.path.basename(name)[:1].isupper()  # not a Makefile
    return bool(_SHELL_HEADER.match(head) or (is_bare and head[:2] != "#!" and _LAUNCHER_LINE.search(head)))


def is_config_text(text: str, needs_brace: bool = True) -> bool:
    if text.startswith("[") or not any(word in text for word in _CONFIG_WORDS):
        return False
    if needs_brace and not text.lstrip().startswith("{"):
        return False
    keys = _top_level_keys(text)
    if "distributed_type" in keys or "compute_environment" in keys:
        return bool(_USES_DEEPSPEED.search(text.replace(",", "\n")))
    return _are_deepspeed_keys(keys)


def is_config_data(data: Any) -> bool:
    """Whether a file that was only named, and not found, is surely a DeepSpeed config, misspelt or not."""
    if not isinstance(data, dict):
        return False
    keys = {str(name): isinstance(value, dict) for name, value in data.items()}
    if _are_deepspeed_keys(keys):
        return True
    meant = {(nearest(name, top_level_keys()) or [name])[0]: is_block for name, is_block in keys.items()}
    return _are_deepspeed_keys(meant) or (meant.keys() <= set(top_level_keys()) and any(meant.values()))


def _are_mostly_known(keys: dict[str, bool]) -> bool:
    return 4 * sum(
        name in top_level_keys() or bool(nearest(name, top_level_keys())) for name in keys
    ) > 3 * len(keys)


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
    if known != names and any(keys.get(name) is False for name in ("fp16", "bf16", "optimizer", "scheduler")):
        return False  # a program's own hyperparameters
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

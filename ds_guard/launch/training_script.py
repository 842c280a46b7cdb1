"""Reads how a training script takes its flags and starts DeepSpeed, without running it."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from ds_guard.config.document import Document
from ds_guard.knowledge.frontends import NONE, TRANSFORMERS, Frontend, frontends_using
from ds_guard.launch.argument_parser import accepted_flags
from ds_guard.launch.arguments_in_code import ArgumentsInCode
from ds_guard.launch.launch import TrainingScript
from ds_guard.launch.own_code import OwnCode, initialize_arguments
from ds_guard.launch.python_module import Module, last_name
from ds_guard.launch.python_project import Modules, Piece, Resolver
from ds_guard.launch.start_in_code import StartsInCode

_FORMS_GROUPS = re.compile(r"deepspeed\..*(?:PipelineModule|[Uu]lysses|sequence\.|tp_model_init)|megatron\.")


class TrainingScripts:
    """`read` returns the text of a file."""

    def __init__(self, read: Callable[[str], Document]) -> None:
        self._modules = Modules(read)
        self._resolver = cache(partial(Resolver, self._modules))
        self._scripts: dict[tuple[str, ...], TrainingScript | None] = {}

    def at(self, path: str, root: str) -> TrainingScript | None:
        """Return None for a file that this Python cannot parse. `root` is the project's."""
        key = (path, *_import_roots(path, root))
        if key not in self._scripts:
            module = self._modules.at(path)
            self._scripts[key] = _read(module, self._resolver(key[1:])) if module else None
        return self._scripts[key]


def _import_roots(path: str, root: str) -> list[str]:
    """Scripts extend their path in many ways, so every folder between them and the root is tried."""
    parents = [str(parent) for parent in Path(os.path.abspath(path)).parents]
    folders = parents[: parents.index(root) + 1] if root in parents else parents[:1]
    return [*folders, *filter(os.path.isdir, (os.path.join(folder, "src") for folder in folders))]


def _read(script: Module, resolver: Resolver) -> TrainingScript:
    pieces = resolver.reach(script)
    outside = frozenset[str]().union(*(piece.outside for piece in pieces))
    starts = list(initialize_arguments(pieces))
    # A helper from TRL, used somewhere, does not give the script TRL's defaults.
    used = {name for name in outside if not name.startswith("trl.") or frontends_using([name])}
    return TrainingScript(
        script,
        frozenset(_with_packages(script.imported | used)),
        accepted_flags(script),
        OwnCode(lambda *words: pieces, is_launched=True),
        _frontends(outside) - (TRANSFORMERS if _bypasses_the_trainer(pieces, outside) else NONE),
        hands_on_config=bool(starts) and all(map(_hands_on_config, starts)),
        forms_groups=any(map(_FORMS_GROUPS.match, outside))
        or any("mpu" in arguments or "mesh_param" in arguments for arguments in starts),
        starts=StartsInCode(pieces),
        arguments=ArgumentsInCode(resolver, pieces),
    )


def _with_packages(names: Iterable[str]) -> Iterator[str]:
    for parts in (name.lstrip(".").split(".") for name in names):
        yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _frontends(outside: frozenset[str]) -> frozenset[Frontend]:
    """A script with a trainer may use an Accelerator or an engine beside it, as for a reference model."""
    found = frontends_using(outside)
    if found & {"transformers", "lightning"}:
        return found - {"accelerate"}
    has_unknown_trainer = any(name.endswith("Trainer") for name in outside)
    return frozenset() if has_unknown_trainer else found


def _bypasses_the_trainer(pieces: Sequence[Piece], outside: frozenset[str]) -> bool:
    """Return whether `Trainer` serves only as the base of classes that never run its constructor."""
    if any(frontends_using([name]) == TRANSFORMERS and not name.endswith(".Trainer") for name in outside):
        return False
    classes = [node for one in pieces for node in one.uses.classes if "Trainer" in map(last_name, node.bases)]
    if not (classes and all(map(_replaces_the_constructor, classes))):
        return False
    bases = {base for node in classes for base in node.bases}
    nodes = (node for module in {one.module for one in pieces} for node in ast.walk(module.tree))
    return all(node in bases for node in nodes if last_name(node) == "Trainer")


def _replaces_the_constructor(node: ast.ClassDef) -> bool:
    has_its_own = any(isinstance(one, ast.FunctionDef) and one.name == "__init__" for one in node.body)
    return has_its_own and "__init__" not in map(last_name, ast.walk(node))


def _hands_on_config(arguments: dict[str, ast.expr]) -> bool:
    config = arguments.get("config") or arguments.get("config_params")
    if config is None:
        return "**" not in arguments
    return isinstance(config, ast.Attribute) and last_name(config.value) == "args"

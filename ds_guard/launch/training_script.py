"""Reads how a training script takes its flags and starts DeepSpeed, without running it."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path

from ds_guard.config.document import Document
from ds_guard.knowledge.frontends import Frontend, frontends_using
from ds_guard.launch.argument_parser import accepted_flags
from ds_guard.launch.launch import Parser, TrainingScript
from ds_guard.launch.own_code import OwnCode, initialize_arguments
from ds_guard.launch.python_module import Module, dotted_name, last_name
from ds_guard.launch.python_project import Definition, Modules, Piece, Resolver
from ds_guard.launch.start_in_code import StartsInCode

_TRAINER_PARSERS = ("HfArgumentParser", "TrlParser")
_OWN_PARSERS = ("argparse.ArgumentParser", "hydra.main", "fire.Fire")
_STOCK_ARGUMENTS = re.compile(r"transformers\.(?:\w+\.)*(?:Seq2Seq)?TrainingArguments")
_TRAINER_ARGUMENTS = re.compile(r"TrainingArguments$|^trl\.(?:\w+\.)*(?!Model)\w+Config$")
_FORMS_GROUPS = re.compile(r"deepspeed\..*(?:PipelineModule|[Uu]lysses|sequence\.|tp_model_init)|megatron\.")
_OWNERS = ("args", "arguments")
_MAX_BASES = 10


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
    classes = [
        node
        for piece in pieces
        for node in piece.uses.classes
        if any(map(_TRAINER_ARGUMENTS.search, _ancestors(resolver, piece.module, node.bases)))
    ]
    keywords = list(_keywords_of_arguments(resolver, pieces))
    passed_on = {name for name, source in keywords if source == name}
    # A helper from TRL, used somewhere, does not give the script TRL's defaults.
    used = {name for name in outside if not name.startswith("trl.") or frontends_using([name])}
    return TrainingScript(
        script,
        frozenset(_with_packages(script.imported | used)),
        accepted_flags(script),
        OwnCode(lambda *words: pieces, is_launched=True),
        _frontends(outside),
        hands_on_config=bool(starts) and all(map(_hands_on_config, starts)),
        forms_groups=any(map(_FORMS_GROUPS.match, outside))
        or any("mpu" in arguments or "mesh_param" in arguments for arguments in starts),
        starts=StartsInCode(pieces),
        parser=_parser(resolver, pieces, outside, classes),
        own_defaults=frozenset({*_own_defaults(pieces, classes), *passed_on}),
        assigned=frozenset(
            {*_assigned(pieces, classes), *(name for name, source in keywords if source != name)}
        ),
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


def _ancestors(resolver: Resolver, module: Module, nodes: Iterable[ast.AST]) -> set[str]:
    """Return the classes outside the project that these names stand for, or derive from."""
    found, pending = set[str](), [(module, node) for node in nodes]
    for _ in range(_MAX_BASES):
        targets = {target for home, node in pending for target in resolver.resolve(home, dotted_name(node))}
        found.update(target for target in targets if isinstance(target, str))
        pending = [
            (target.module, base)
            for target in targets
            if isinstance(target, Definition)
            for node in target.module.definitions[target.name]
            for base in getattr(node, "bases", ())
        ]
    return found


def _parser(
    resolver: Resolver, pieces: list[Piece], outside: frozenset[str], classes: list[ast.ClassDef]
) -> Parser | None:
    parsed = [
        _ancestors(resolver, piece.module, getattr(argument, "elts", [argument]))
        for piece in pieces
        for call in piece.uses.calls
        if last_name(call.func) in _TRAINER_PARSERS
        for argument in call.args[:1]
    ]
    if parsed and all(any(map(_STOCK_ARGUMENTS.fullmatch, bases)) for bases in parsed):
        has_mixin = any(len(node.bases) > 1 for node in classes)
        return "dataclasses" if has_mixin or _sets_by_name(pieces, classes) else "stock"
    if any(name.endswith(_TRAINER_PARSERS) for name in outside):
        return "dataclasses"
    return None if outside.isdisjoint(_OWN_PARSERS) else "own"


def _sets_by_name(pieces: list[Piece], classes: list[ast.ClassDef]) -> bool:
    """Return whether `setattr` may give any of the Trainer's arguments another value."""
    return any(
        last_name(node) == "setattr" for definition in classes for node in ast.walk(definition)
    ) or any(
        last_name(call.func) == "setattr" and (piece is pieces[0] or last_name(owner).endswith(_OWNERS))
        for piece in pieces
        for call in piece.uses.calls
        for owner in call.args[:1]
    )


def _hands_on_config(arguments: dict[str, ast.expr]) -> bool:
    config = arguments.get("config") or arguments.get("config_params")
    if config is None:
        return "**" not in arguments
    return isinstance(config, ast.Attribute) and last_name(config.value) == "args"


def _own_defaults(pieces: list[Piece], classes: list[ast.ClassDef]) -> Iterator[str]:
    for node in classes:
        yield from (last_name(line.target) for line in node.body if isinstance(line, ast.AnnAssign))
    for call in (call for piece in pieces for call in piece.uses.calls):
        if last_name(call.func) == "set_defaults":
            yield from (keyword.arg for keyword in call.keywords if keyword.arg)


def _assigned(pieces: list[Piece], classes: list[ast.ClassDef]) -> Iterator[str]:
    for node in (node for definition in classes for node in ast.walk(definition)):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
    for piece in pieces:
        # Further from the script, a `config` is a model's.
        owners = (*_OWNERS, "config", "cfg") if piece is pieces[0] else _OWNERS
        yield from (store.attr for store in piece.uses.stores if last_name(store.value).endswith(owners))


def _keywords_of_arguments(resolver: Resolver, pieces: list[Piece]) -> Iterator[tuple[str, str]]:
    """Yield each keyword with which code builds the Trainer's arguments, and the name of its value."""
    for piece in pieces:
        for call in piece.uses.calls:
            classes = _ancestors(resolver, piece.module, [call.func]) if call.keywords else set()
            if "dataclasses.replace" in classes or any(map(_TRAINER_ARGUMENTS.search, classes)):
                yield from ((word.arg, last_name(word.value)) for word in call.keywords if word.arg)

"""Reads how a script's code parses its flags, and what it makes of the Trainer's arguments."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ds_guard.launch.python_module import Module, dotted_name, fields_of, last_name
from ds_guard.launch.python_project import Definition, Piece, Resolver

Parser = Literal["own", "dataclasses", "stock"]
"""argparse or Hydra; Transformers' parser; or that parser with TrainingArguments or a subclass in sight."""

_TRAINER_PARSERS = ("HfArgumentParser", "TrlParser")
_OWN_PARSERS = ("argparse.ArgumentParser", "hydra.main", "fire.Fire", "absl.app.run")
_STOCK_ARGUMENTS = re.compile(r"transformers\.(?:\w+\.)*(?:Seq2Seq)?TrainingArguments")
_TRAINER_ARGUMENTS = re.compile(r"TrainingArguments$|^trl\.(?:\w+\.)*(?!Model)\w+Config$")
_OWNERS = ("args", "arguments")
_MAX_BASES = 10


@dataclass(frozen=True)
class ArgumentsInCode:
    """`pieces` is the code that a script reaches, the script first."""

    resolver: Resolver
    pieces: list[Piece]

    @cached_property
    def parser(self) -> Parser | None:
        """None if the script leaves its flags to code that cannot be seen."""
        return _parser(self.resolver, self.pieces, self._classes)

    @cached_property
    def own_defaults(self) -> frozenset[str]:
        """The Trainer's arguments that have a default of the script's own."""
        passed_on = {name for name, source, _ in self._keywords if source == name}
        return frozenset({*_own_defaults(self.pieces, self._classes), *passed_on})

    @cached_property
    def assigned(self) -> frozenset[str]:
        """The Trainer's arguments that the code sets, whatever the flags say."""
        fixed = {name for name, source, _ in self._keywords if source != name}
        return frozenset({*_assigned(self.pieces, self._classes), *fixed})

    @cached_property
    def keywords(self) -> frozenset[str]:
        """The Trainer's arguments that the code passes to their constructor."""
        return frozenset(name for name, _, is_sure in self._keywords if is_sure)

    @cached_property
    def _classes(self) -> list[ast.ClassDef]:
        """The project's subclasses of the Trainer's arguments."""
        return [
            node
            for piece in self.pieces
            for node in piece.uses.classes
            if any(map(_TRAINER_ARGUMENTS.search, _ancestors(self.resolver, piece.module, node.bases)))
        ]

    @cached_property
    def _keywords(self) -> list[tuple[str, str, bool]]:
        return list(_keywords_of_arguments(self.resolver, self.pieces))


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


def _parser(resolver: Resolver, pieces: list[Piece], classes: list[ast.ClassDef]) -> Parser | None:
    outside = frozenset[str]().union(*(piece.outside for piece in pieces))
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


def _own_defaults(pieces: list[Piece], classes: list[ast.ClassDef]) -> Iterator[str]:
    for node in classes:
        yield from fields_of(node)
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


def _keywords_of_arguments(resolver: Resolver, pieces: list[Piece]) -> Iterator[tuple[str, str, bool]]:
    """Yield each keyword that may build the Trainer's arguments, its value's name, and if it surely does."""
    for piece in pieces:
        for call in piece.uses.calls:
            classes = _ancestors(resolver, piece.module, [call.func]) if call.keywords else set()
            is_sure = any(map(_TRAINER_ARGUMENTS.search, classes))
            if is_sure or "dataclasses.replace" in classes:
                yield from ((word.arg, last_name(word.value), is_sure) for word in call.keywords if word.arg)

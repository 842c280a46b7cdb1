"""Finds where a script's own code turns DeepSpeed on, and which of its options decide that."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ds_guard.config.document import Span
from ds_guard.config.values import UNKNOWN
from ds_guard.launch.command import Place
from ds_guard.launch.flag_names import flag_name, is_switch
from ds_guard.launch.python_module import Conditional, Module, dotted_name, fields_of, holds, last_name
from ds_guard.launch.python_project import Piece

Kind = Literal["engine", "trainer", "strategy"]
"""What gets the value: DeepSpeed or a plugin for it, the Trainer's arguments, or Lightning's `strategy`."""

_ENGINES = ("initialize", "init_distributed", "DeepSpeedPlugin", "DeepSpeedStrategy")
_LIBRARIES = ("deepspeed.", "accelerate.", "lightning.", "pytorch_lightning.")
_CONFIG_KEYWORDS = ("config", "config_params", "hf_ds_config")
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_MAX_CALLS = 3
_TRAINER_ARGUMENTS = re.compile(r"(?:Arguments|Config)$")
_OPTIONS = re.compile(r"(?:args|arguments|opts?|options|FLAGS)$")


class InCode(NamedTuple):
    """A value that stands in the code. UNKNOWN for one that is worked out, as a dict or a joined path is."""

    value: Any
    place: Place


class Start(NamedTuple):
    kind: Kind
    value: InCode | str | None
    """The config or the strategy, or the name of the option that holds it. None if that cannot be told."""
    switches: tuple[str, ...]
    """The options that must be on, such as `use_deepspeed`."""
    has_other_conditions: bool
    is_always_reached: bool
    """It is in the script, and no branch decides whether its function is called."""
    takes_more: bool
    """The call has `**` keywords."""


_AS_A_FIELD = Start(
    "trainer", "deepspeed", (), has_other_conditions=False, is_always_reached=False, takes_more=False
)


@dataclass(frozen=True)
class StartsInCode:
    """`pieces` is the code that a script reaches, the script first."""

    pieces: Sequence[Piece]

    @cached_property
    def starts(self) -> list[Start]:
        in_calls = [
            _start(piece, call, kind, value, piece is self.pieces[0])
            for piece in self.pieces
            for call in piece.uses.calls
            for kind, value in _ways_to_start(piece, call)
        ]
        has_field = any(_redeclares_the_option(node) for piece in self.pieces for node in piece.uses.classes)
        return in_calls + [_AS_A_FIELD] * has_field

    @cached_property
    def engine_switches(self) -> frozenset[str]:
        """The options under which `deepspeed.initialize` stands, as in `if args.enable_deepspeed:`."""
        return frozenset(
            switch
            for piece in self.pieces
            if "deepspeed.initialize" in piece.outside
            for branch in piece.uses.conditionals
            if (switch := _switch(branch)) and _initializes(piece.module, branch)
        )

    def default(self, option: str) -> InCode | None:
        """Return the default of a flag, a field or a parameter under Fire, if the code declares it once."""
        found = self._defaults.get(option, [])
        return _literal(*found[0]) if len(found) == 1 else None

    @cached_property
    def _defaults(self) -> dict[str, list[tuple[Module, ast.expr]]]:
        found: dict[str, list[tuple[Module, ast.expr]]] = {}
        for piece in self.pieces:
            for option, node in _declared_defaults(piece):
                found.setdefault(option, []).append((piece.module, node))
        return found


def _ways_to_start(piece: Piece, call: ast.Call) -> Iterator[tuple[Kind, ast.expr | None]]:
    name = last_name(call.func)
    if name in _ENGINES:
        if any(full.startswith(_LIBRARIES) for full in piece.module.qualified(dotted_name(call.func))):
            yield "engine", next((one.value for one in call.keywords if one.arg in _CONFIG_KEYWORDS), None)
        return
    for keyword in call.keywords:
        if keyword.arg == "deepspeed" and (_TRAINER_ARGUMENTS.search(name) or _is_unpacked(piece, call)):
            yield "trainer", keyword.value
        elif keyword.arg == "strategy" and name in ("Trainer", "Fabric"):
            yield "strategy", keyword.value


def _redeclares_the_option(node: ast.ClassDef) -> bool:
    """Return whether a subclass of the Trainer's arguments has a `deepspeed` field with its own default."""
    is_of_trainer = any(_TRAINER_ARGUMENTS.search(last_name(base)) for base in node.bases)
    return is_of_trainer and "deepspeed" in fields_of(node)


def _is_unpacked(piece: Piece, call: ast.Call) -> bool:
    """Return whether the call builds a dict, which the Trainer's arguments get through `**`."""
    lines = (line for line in piece.uses.assignments if isinstance(line, ast.Assign) and line.value is call)
    names = {dotted_name(target) for line in lines for target in line.targets}
    return last_name(call.func) == "dict" and any(
        keyword.arg is None and dotted_name(keyword.value) in names
        for other in piece.uses.calls
        if _TRAINER_ARGUMENTS.search(last_name(other.func))
        for keyword in other.keywords
    )


def _start(piece: Piece, call: ast.Call, kind: Kind, value: ast.expr | None, is_in_script: bool) -> Start:
    switches = _conditions(piece, call)
    if isinstance(value, ast.IfExp) and isinstance(value.orelse, ast.Constant) and not value.orelse.value:
        is_its_own_switch = ast.dump(value.test) == ast.dump(value.body)
        switches += [] if is_its_own_switch else [_switch(value)]
        value = value.body
    return Start(
        kind,
        _value(piece, value),
        switches=tuple(filter(None, switches)),
        has_other_conditions=None in switches,
        is_always_reached=is_in_script and _is_always_reached(piece, call),
        takes_more=last_name(call.func) == "dict" or any(keyword.arg is None for keyword in call.keywords),
    )


def _conditions(piece: Piece, node: ast.expr) -> list[str | None]:
    """Return the switch of each branch that holds the node, or None for a branch on anything else."""
    return [
        _switch(branch) if any(holds(line, node) for line in _body(branch)) else None
        for branch in piece.uses.branches
        if holds(branch, node)
    ]


def _is_always_reached(script: Piece, node: ast.expr, depth: int = _MAX_CALLS) -> bool:
    """Return whether the node is at the script's top level, or in a definition that is used from there."""
    tree = script.module.tree
    home = next((one for one in tree.body if isinstance(one, _DEFINITIONS) and holds(one, node)), None)
    if home is None or depth == 0:
        return home is None
    uses = (one for one in ast.walk(tree) if isinstance(one, ast.Name) and one.id == home.name)
    return any(
        not holds(home, use) and not _conditions(script, use) and _is_always_reached(script, use, depth - 1)
        for use in uses
    )


def _value(piece: Piece, node: ast.expr | None) -> InCode | str | None:
    if isinstance(node, ast.Name):
        lines = {*piece.uses.assignments, *piece.module.definitions.get(node.id, ())}
        assigned = [
            line.value
            for line in lines
            if isinstance(line, ast.Assign) and node.id in map(dotted_name, line.targets)
        ]
        parameters = (one.arg for one in ast.walk(piece.module.tree) if isinstance(one, ast.arg))
        if not assigned and "fire.Fire" in piece.outside and node.id in parameters:
            return node.id  # Fire makes a flag of each parameter
        node = assigned[0] if len(assigned) == 1 and node.id not in parameters else None
    if isinstance(node, ast.Attribute):
        is_changed = any(store.attr == node.attr for store in piece.uses.stores)
        return node.attr if _OPTIONS.search(last_name(node.value)) and not is_changed else None
    is_path = isinstance(node, ast.Call) and last_name(node.func) in ("join", "str", "abspath")
    is_value = is_path or isinstance(node, ast.Constant | ast.Dict | ast.JoinedStr)
    return _literal(piece.module, node) if node and is_value else None


def _literal(module: Module, node: ast.expr) -> InCode:
    document = module.document
    line = document.line_span(node.lineno)
    start = min(line.start + node.col_offset, line.end)
    value = node.value if isinstance(node, ast.Constant) else UNKNOWN
    return InCode(value, Place(document, Span(start, line.end)))


def _declared_defaults(piece: Piece) -> Iterator[tuple[str, ast.expr]]:
    for call in piece.uses.calls:
        for default in (keyword.value for keyword in call.keywords if keyword.arg == "default"):
            flags = [str(one.value) for one in call.args if isinstance(one, ast.Constant)]
            yield from ((name, default) for name in {flag_name(flag) for flag in flags if flag[:2] == "--"})
    for function in piece.module.tree.body if "fire.Fire" in piece.outside else ():
        if isinstance(function, ast.FunctionDef):
            names = [one.arg for one in reversed(function.args.args)]
            yield from zip(names, reversed(function.args.defaults), strict=False)
    for line in (line for node in piece.uses.classes for line in node.body):
        if isinstance(line, ast.AnnAssign) and line.value:
            keywords = line.value.keywords if isinstance(line.value, ast.Call) else []
            field = next((keyword.value for keyword in keywords if keyword.arg == "default"), line.value)
            yield last_name(line.target), field


def _switch(branch: Conditional) -> str | None:
    """Return the option that a branch tests, if that is one which turns DeepSpeed on."""
    name = last_name(branch.test)
    return name if is_switch(name) else None


def _initializes(module: Module, branch: Conditional) -> bool:
    names = (dotted_name(node) for top in _body(branch) for node in ast.walk(top))
    # The branch may import DeepSpeed itself, which the module's imports hold too.
    return any("deepspeed.initialize" in module.qualified(name) for name in names if name)


def _body(branch: Conditional) -> Sequence[ast.stmt | ast.expr]:
    return branch.body if isinstance(branch, ast.If) else [branch.body]

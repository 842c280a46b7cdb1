"""Reads what one Python file imports and defines, and what each definition does. Nothing is run."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from weakref import WeakValueDictionary

from ds_guard.config.document import BOM, Document

Keys = tuple[str, ...]
Conditional = ast.If | ast.IfExp
# Other dicts have a "lr" or an "optimizer" too: a parameter group, or a checkpoint that is being saved.
_CONFIG_VARIABLE = re.compile(r"conf|cfg|deepspeed|zero|(?:^|[._])ds(?:$|_)", re.IGNORECASE)
ON_IMPORT = ""
"""Stands among the definitions for the statements that importing the module runs."""
_BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# By text, since large projects hold many copies of a file.
_TREES = WeakValueDictionary[str, ast.Module]()


@dataclass(eq=False)
class Uses:
    """What a piece of code refers to and does."""

    names: set[str] = field(default_factory=set)
    """Dotted, as they are written. Annotations do not count."""
    calls: list[ast.Call] = field(default_factory=list)
    classes: list[ast.ClassDef] = field(default_factory=list)
    conditionals: list[Conditional] = field(default_factory=list)
    assignments: list[ast.Assign] = field(default_factory=list)
    stores: list[ast.Attribute] = field(default_factory=list)
    """The attributes that it assigns to."""
    read_keys: set[Keys] = field(default_factory=set)
    set_keys: set[Keys] = field(default_factory=set)
    """As in `config["optimizer"]["params"]["lr"] = rate`."""
    removals: set[tuple[str, Keys]] = field(default_factory=set)
    """Each variable with the keys that it takes out of it."""

    @property
    def keys_removed_from_configs(self) -> set[Keys]:
        return {keys for variable, keys in self.removals if _CONFIG_VARIABLE.search(variable)}

    @property
    def branches(self) -> list[Conditional]:
        """Its conditionals, without the one on `__name__`."""
        return [one for one in self.conditionals if not _tests_module_name(one)]

    @property
    def fixed_variables(self) -> set[str]:
        """Those that it sets outside any branch, as in `os.environ["CUDA_VISIBLE_DEVICES"] = "0"`."""
        lines = (line for line in self.assignments if isinstance(line.value, ast.Constant))
        targets = ((line, *_subscripted(line.targets[0])) for line in lines)
        return {
            keys[0]
            for line, variable, keys in targets
            if variable.endswith("environ") and keys and not any(holds(one, line) for one in self.branches)
        }

    @property
    def config_keys(self) -> set[str | None]:
        """The keys of the dicts that it writes out and names as a config."""
        configs = [
            line.value for line in self.assignments if _CONFIG_VARIABLE.search(dotted_name(line.targets[0]))
        ]
        dicts = (node for value in configs for node in ast.walk(value) if isinstance(node, ast.Dict))
        return {_text(key) for node in dicts for key in node.keys}


class Module:
    def __init__(self, document: Document, tree: ast.Module) -> None:
        self.document = document
        self.tree = tree
        self.imports: dict[str, list[str]] = {}
        """What each imported name stands for. A relative import keeps its leading dots."""
        self.stars: list[str] = []
        """The modules that it imports everything from."""
        self.imported: set[str] = set()
        self.definitions: dict[str, list[ast.AST]] = {}
        self._uses: dict[str, Uses] = {}
        self._read_block(tree, is_top=True)

    @classmethod
    def parse(cls, document: Document) -> Module | None:
        """Return None for a file that this Python cannot parse."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the file's own invalid escapes
                return cls(document, _tree(document.text))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None

    @cached_property
    def whole(self) -> Uses:
        return _uses([self.tree])

    @cached_property
    def source(self) -> str:
        """The code without its comments."""
        try:
            return ast.unparse(self.tree)
        except (RecursionError, ValueError):
            return self.document.text

    def uses_of(self, name: str) -> Uses:
        """Return what one top-level function, class or variable does."""
        if name not in self._uses:
            self._uses[name] = _uses(self.definitions[name])
        return self._uses[name]

    def qualified(self, name: str) -> list[str]:
        """Return a dotted name with its first part replaced by what was imported under it."""
        head, dot, rest = name.partition(".")
        return [origin + dot + rest for origin in self.imports.get(head, ())]

    def _read_block(self, parent: ast.AST, is_top: bool) -> None:
        for node in (child for block in _BLOCKS for child in getattr(parent, block, ())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._read_import(node)
            elif is_top and isinstance(node, _DEFINITIONS):
                self.definitions.setdefault(node.name, []).append(node)
            elif is_top and isinstance(node, ast.Assign | ast.AnnAssign):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self.definitions.setdefault(_subscripted(target)[0] or ON_IMPORT, []).append(node)
            elif is_top and isinstance(node, ast.Expr):
                self.definitions.setdefault(ON_IMPORT, []).append(node)
            is_guarded = isinstance(node, ast.If) and _tests_module_name(node)
            self._read_block(node, is_top and not is_guarded and not isinstance(node, _DEFINITIONS))

    def _read_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                package = alias.name.partition(".")[0]
                local, origin = (alias.asname, alias.name) if alias.asname else (package, package)
                self.imported.add(alias.name)
            else:
                source = "." * node.level + (node.module or "")
                if alias.name == "*":
                    self.stars.append(source)
                    self.imported.add(source)
                    continue
                local, origin = alias.asname or alias.name, source + "." * bool(node.module) + alias.name
                self.imported.add(origin)
            if origin not in self.imports.setdefault(local, []):
                self.imports[local].append(origin)


def _tree(text: str) -> ast.Module:
    if (tree := _TREES.get(text)) is None:
        tree = _TREES[text] = ast.parse(text.removeprefix(BOM))
    return tree


def dotted_name(node: ast.AST | None) -> str:
    """Return `a.b.c` for that expression, and "" for any other kind."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""


def last_name(node: ast.AST | None) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def fields_of(node: ast.ClassDef) -> list[str]:
    """Return the names that a class annotates, as a dataclass does its fields."""
    return [last_name(line.target) for line in node.body if isinstance(line, ast.AnnAssign)]


def holds(outer: ast.stmt | ast.expr, inner: ast.stmt | ast.expr) -> bool:
    start, end = (outer.lineno, outer.col_offset), (outer.end_lineno or 0, outer.end_col_offset or 0)
    return start <= (inner.lineno, inner.col_offset) < end


def _tests_module_name(branch: Conditional) -> bool:
    return last_name(getattr(branch.test, "left", None)) == "__name__"


def _text(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _subscripted(node: ast.AST) -> tuple[str, Keys]:
    """Split `config["a"]["b"]` into its variable and its keys."""
    keys: list[str] = []
    while isinstance(node, ast.Subscript):
        keys.insert(0, _text(node.slice) or "")
        node = node.value
    return dotted_name(node), tuple(keys)


def _uses(roots: Iterable[ast.AST]) -> Uses:
    uses, pending, stored = Uses(), list(roots), set[tuple[str, Keys]]()
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name | ast.Attribute):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                uses.stores.append(node)
            if name := dotted_name(node):
                if isinstance(node.ctx, ast.Load):
                    uses.names.add(name)
                continue
        elif isinstance(node, ast.Constant):
            continue
        elif isinstance(node, ast.Call):
            uses.calls.append(node)
            _note_dict_method(node, uses, stored)
        elif isinstance(node, ast.Subscript):
            _note_subscript(node, uses, stored)
        elif isinstance(node, ast.ClassDef):
            uses.classes.append(node)
        elif isinstance(node, ast.Assign):
            uses.assignments.append(node)
        elif isinstance(node, Conditional):
            uses.conditionals.append(node)
        for child in _child_fields(node._fields):
            value = getattr(node, child, None)
            if isinstance(value, list):
                pending += [item for item in value if isinstance(item, ast.AST)]
            elif isinstance(value, ast.AST):
                pending.append(value)
    passed = (
        word for call in uses.calls for word in call.keywords if word.arg in ("config", "config_params")
    )
    configs = {dotted_name(word.value) for word in passed}
    blocks = (
        {dotted_name(line.targets[0]): _block_of(line.value) for line in uses.assignments} if stored else {}
    )
    stored |= {(name, (block, *keys)) for name, keys in stored if name and (block := blocks.get(name))}
    uses.set_keys = {
        keys for name, keys in stored if len(keys) > 1 or name in configs or _CONFIG_VARIABLE.search(name)
    }
    attributes = (dotted_name(node).split(".") for node in uses.stores)  # as OmegaConf takes keys
    uses.set_keys |= {
        tuple(names[-2:]) for names in attributes if _CONFIG_VARIABLE.search(".".join(names[:-2]))
    }
    return uses


def _block_of(node: ast.expr) -> str | None:
    """Return the key in `config["a"]`, `config.get("a")` or `config.setdefault("a", {})`."""
    if isinstance(node, ast.Call) and last_name(node.func) in ("get", "setdefault") and node.args:
        return _text(node.args[0])
    return _text(node.slice) if isinstance(node, ast.Subscript) else None


@cache
def _child_fields(fields: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in fields if name not in ("annotation", "returns", "ctx", "op", "ops"))


def _note_subscript(node: ast.Subscript, uses: Uses, stored: set[tuple[str, Keys]]) -> None:
    variable, keys = _subscripted(node)
    if not keys[-1]:
        return
    if isinstance(node.ctx, ast.Load):
        uses.read_keys.add(keys)
    elif isinstance(node.ctx, ast.Del):
        uses.removals.add((variable, keys))
    else:
        stored.add((variable, keys))


def _note_dict_method(call: ast.Call, uses: Uses, stored: set[tuple[str, Keys]]) -> None:
    if not isinstance(call.func, ast.Attribute):
        return
    method, first = call.func.attr, call.args[0] if call.args else None
    if method in ("get", "pop") and (key := _text(first)):
        variable, block = _subscripted(call.func.value)
        if method == "get":
            uses.read_keys.add((*block, key))
        else:
            uses.removals.add((variable, (*block, key)))
    elif method in ("setdefault", "update"):
        variable, block = _subscripted(call.func.value)
        keys = [_text(key) for key in (first.keys if isinstance(first, ast.Dict) else [first])]
        keys += [keyword.arg for keyword in call.keywords]
        stored.update((variable, (*block, key)) for key in keys if key)

"""The commands that a Python program puts together for a subprocess, as shell text.

The text shows what a command is for. It is too rough to judge, since the program may change any part of it.
"""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Iterator, Sequence

from ds_guard.config.document import Document
from ds_guard.knowledge.launchers import LAUNCH_LINE
from ds_guard.launch.excerpt import Excerpt
from ds_guard.launch.python_module import Module, dotted_name, last_name

_BEGINNING = re.compile(rf"(?:cd \S+ *&& *)?{LAUNCH_LINE}")
_FLAG_OR_SCRIPT = re.compile(r"(?<![\w-])--?\w|\.py\b")
_LINE_BREAK = re.compile(r"\\?\r?\n")
_RUNS_A_COMMAND = ("run", "call", "check_call", "check_output", "Popen", "system", "popen")
_KEEP_THE_TEXT = ("format", "replace", "split", "strip")
_UNKNOWN = "${python_value}"


def python_commands(text: str) -> Iterator[Excerpt]:
    """Yield each list or string that begins like a launch, and is run, returned or given a name."""
    module = Module.parse(Document("", None, text))
    if module is None:
        return
    commands = [*_that_are_run(module), *_that_are_kept(module)]
    for line, command in sorted(commands):
        if _BEGINNING.match(command) and _FLAG_OR_SCRIPT.search(command):
            yield Excerpt(command, [module.document.line_span(line).start] * len(command))


def _that_are_run(module: Module) -> Iterator[tuple[int, str]]:
    for call in (call for call in module.whole.calls if last_name(call.func) in _RUNS_A_COMMAND):
        for node in [*call.args, *(word.value for word in call.keywords if word.arg == "args")][:1]:
            yield node.lineno, _command([node])


def _that_are_kept(module: Module) -> Iterator[tuple[int, str]]:
    """Yield those that are returned or named. More may be added to them, which stands as their name."""
    blocks = (getattr(node, field, None) for node in ast.walk(module.tree) for field in ("body", "orelse"))
    for block in (block for block in blocks if isinstance(block, list)):
        for index, line in enumerate(block, 1):
            value = line.value if isinstance(line, ast.Assign | ast.AnnAssign | ast.Return) else None
            if value and _BEGINNING.match(f"{_command([value])} -"):
                name = last_name(
                    line.targets[0] if isinstance(line, ast.Assign) else getattr(line, "target", None)
                )
                parts = [value, *_appended(name, block[index:])]
                yield value.lineno, f"{_command(parts)} {f'${{{name}}}' if name else _UNKNOWN}"


def _appended(name: str, following: Sequence[ast.stmt]) -> Iterator[ast.expr]:
    """Yield what the statements add to a variable, up to the first that does something else with it."""
    for line in following if name else ():
        match line:
            case ast.AugAssign(target, ast.Add(), value) if last_name(target) == name:
                yield value
            case ast.Expr(ast.Call(ast.Attribute(owner, "append" | "extend" as how), [value])) if (
                last_name(owner) == name
            ):
                yield value if how == "extend" else ast.List([value])
            case _ if name in map(last_name, ast.walk(line)):
                return


def _command(parts: Sequence[ast.expr]) -> str:
    terms = [term for part in parts for term in _terms(part)]
    if not isinstance(terms[0], ast.List | ast.Tuple):
        return _LINE_BREAK.sub(" ", "".join(map(_text, terms))).strip()
    items = (item for term in terms for item in getattr(term, "elts", [ast.Starred(term)]))
    return " ".join(map(_word, items))


def _word(node: ast.expr) -> str:
    if isinstance(node, ast.Starred):
        return _UNKNOWN
    known = "".join(map(_text, _terms(node))).split(_UNKNOWN)
    return f'"{_UNKNOWN}"'.join(shlex.quote(part) if part or not known[1:] else "" for part in known)


def _terms(node: ast.expr) -> Iterator[ast.expr]:
    """Yield the parts of a sum or an f-string in order, without the calls that only format or split them."""
    pending = [node]
    while pending:
        match node := pending.pop():
            case ast.BinOp(left, ast.Add(), right):
                pending += [right, left]
            case ast.JoinedStr(values) if values:
                pending += reversed(values)
            case ast.Call(function, [inner]) if dotted_name(function) in ("str", "shlex.split"):
                pending.append(inner)
            case ast.Call(ast.Attribute(inner, method)) if method in _KEEP_THE_TEXT:
                pending.append(inner)
            case ast.BinOp(inner, ast.Mod()) | ast.FormattedValue(inner):
                pending.append(inner)
            case _:
                yield node


def _text(node: ast.expr) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return "python" if dotted_name(node) == "sys.executable" else _UNKNOWN

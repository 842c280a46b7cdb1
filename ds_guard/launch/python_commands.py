"""The commands that a Python program puts together for a subprocess, as shell text."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from ds_guard.config.document import Document
from ds_guard.knowledge.launchers import LAUNCH_LINE
from ds_guard.launch.excerpt import Excerpt
from ds_guard.launch.python_module import Module, dotted_name, last_name, plain_constants

_BEGINNING = re.compile(rf"\s*(?:cd \S+ *&& *)?{LAUNCH_LINE}")
_FLAG_OR_SCRIPT = re.compile(r"(?<![\w-])--?\w|\.py\b")
_NEEDS_ESCAPE = re.compile(r"[^\w@%+=:,./-]")
_ESCAPED = r"\\\g<0>"
_LAST_LINE_END = re.compile(r"[\s\\]+\Z")
_RUNS_A_COMMAND = ("run", "call", "check_call", "check_output", "Popen", "system", "popen")
_UNKNOWN = "python_value"


def python_commands(text: str) -> Iterator[Excerpt]:
    """Yield each list or string that begins like a launch, and is run, returned or given a name."""
    module = Module.parse(Document("", None, text))
    if module is None:
        return
    reader = _Reader(module)
    calls = (call for call in module.whole.calls if last_name(call.func) in _RUNS_A_COMMAND and call.args)
    commands = [reader.command(call.args[0]) for call in calls]
    for block in _blocks(module.tree):
        for index, line in enumerate(block, 1):
            if isinstance(line, ast.Assign | ast.AnnAssign) and line.value:
                name = last_name(line.targets[0] if isinstance(line, ast.Assign) else line.target)
                commands.append(reader.named_command(name, line.value, block[index:]))
            elif isinstance(line, ast.Return) and line.value:
                commands.append(reader.named_command("", line.value, ()))
    launches = [one for one in commands if _BEGINNING.match(one.text) and _FLAG_OR_SCRIPT.search(one.text)]
    yield from sorted(launches, key=lambda one: one.origins[0])


class _Reader:
    def __init__(self, module: Module) -> None:
        self._document = module.document
        self._constants = plain_constants([module.tree])

    def command(self, node: ast.expr) -> Excerpt:
        return self._words(node) if _is_list(node) else self._text(node, is_one_word=False)

    def named_command(self, name: str, node: ast.expr, following: Sequence[ast.stmt]) -> Excerpt:
        """Add what the next statements append, up to the first other one that uses the name.

        That one may append anything, so the rest is unknown.
        """
        parts = [self.command(node)]
        for line in following if _BEGINNING.match(f"{parts[0].text} -") else ():
            if added := _appended(line, name):
                parts.append(self._words(added) if _is_list(node) else self._text(added, is_one_word=False))
            elif any(last_name(inner) == name for inner in ast.walk(line)):
                break
        return Excerpt.join(parts).sub(_LAST_LINE_END, "").between("", f" ${{{name or _UNKNOWN}}}")

    def _words(self, node: ast.expr) -> Excerpt:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            return Excerpt.join([self._words(node.left), self._words(node.right)])
        if isinstance(node, ast.List | ast.Tuple):
            return Excerpt.join(
                self._words(item.value)
                if isinstance(item, ast.Starred)
                else self._text(item, is_one_word=True).between("", " ")
                for item in node.elts
            )
        return self._unknown(node).between("", " ")

    def _text(self, node: ast.expr, is_one_word: bool) -> Excerpt:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            return Excerpt.join(self._text(side, is_one_word) for side in (node.left, node.right))
        if isinstance(node, ast.Call) and dotted_name(node.func) == "str" and len(node.args) == 1:
            return self._text(node.args[0], is_one_word)
        parts, (position, end) = [], self._span(node)
        for part in node.values if isinstance(node, ast.JoinedStr) else [node]:
            is_plain = isinstance(part, ast.FormattedValue) and not part.format_spec and part.conversion < 0
            part = part.value if isinstance(part, ast.FormattedValue) and is_plain else part
            name = dotted_name(part)
            if isinstance(part, ast.Constant):
                found = Excerpt.found(str(part.value), self._document.text, position, end)
                position = max([position, *found.origins[-1:]])
                parts.append(found.sub(_NEEDS_ESCAPE, _ESCAPED) if is_one_word else found)
            elif value := "python" if name == "sys.executable" else self._constants.get(name):
                known = Excerpt(value, [position] * len(value))
                parts.append(known.sub(_NEEDS_ESCAPE, _ESCAPED) if is_one_word else known)
            else:
                unknown = self._unknown(part, position)
                parts.append(unknown.between('"', '"') if is_one_word else unknown)
        joined = Excerpt.join(parts)
        return Excerpt("''", [position] * 2) if is_one_word and not joined else joined

    def _unknown(self, node: ast.expr, position: int | None = None) -> Excerpt:
        name = last_name(node)
        text = f"${{{name if name.isascii() and name.islower() else _UNKNOWN}}}"
        return Excerpt(text, [self._span(node)[0] if position is None else position] * len(text))

    def _span(self, node: ast.expr) -> tuple[int, int]:
        start = self._offset(node.lineno, node.col_offset)
        return start, self._offset(node.end_lineno or node.lineno, node.end_col_offset or 0)

    def _offset(self, line: int, column: int) -> int:
        """Python counts columns in UTF-8 bytes."""
        span = self._document.line_span(line)
        before = self._document.text[span.start : span.end].encode(errors="replace")[:column]
        return span.start + len(before.decode(errors="ignore"))


def _blocks(tree: ast.AST) -> Iterator[list[ast.stmt]]:
    blocks = (getattr(node, field, None) for node in ast.walk(tree) for field in ("body", "orelse"))
    return (block for block in blocks if isinstance(block, list))


def _is_list(node: ast.expr) -> bool:
    while isinstance(node, ast.BinOp):
        node = node.left
    return isinstance(node, ast.List | ast.Tuple)


def _appended(line: ast.stmt, name: str) -> ast.expr | None:
    if isinstance(line, ast.AugAssign) and isinstance(line.op, ast.Add) and last_name(line.target) == name:
        return line.value
    call = line.value if isinstance(line, ast.Expr) else None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and len(call.args) == 1):
        return None
    if last_name(call.func.value) != name or call.func.attr not in ("append", "extend"):
        return None
    return call.args[0] if call.func.attr == "extend" else ast.List(call.args)

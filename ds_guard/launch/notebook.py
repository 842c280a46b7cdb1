"""The shell commands in a Jupyter notebook."""

from __future__ import annotations

import ast
import contextlib
import json
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ds_guard.config.document import BOM, Document
from ds_guard.launch.excerpt import Excerpt
from ds_guard.launch.markdown import TextFilter, code_blocks
from ds_guard.launch.python_module import Module, dotted_name

_SOURCE_KEY = re.compile(r'"source"\s*:\s*(?=["\[])')
_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_ESCAPE = re.compile(r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.")
_CARRIAGE_RETURN = re.compile(r"\r(?=\n)")
_HAS_MAGIC = re.compile(r"^[ \t]*[!%]", re.MULTILINE)
_SHELL_CELL = re.compile(r"\s*%%(?:bash|sh|shell|system|script +(?:ba)?sh)\b.*\n")
_FILE_CELL = re.compile(r"\s*%%(?:writefile|file) +(-a +)?(\S+) *\n")
_MAGIC = re.compile(r"^[ \t]*(!!?|%cd |%(?:set_)?env )((?:.*\\\n)*.*)", re.MULTILINE)
_VARIABLE = re.compile(r"\s*(\w+)[= ]\s*(.*)")
# IPython fills in `{expression}` from Python. It does so for `$name` too, which is unknown as it stands.
_EXPRESSION = re.compile(r"(?<![${])\{[A-Za-z_][^{}\n]*\}")
_ANY_MAGIC = re.compile(r"^([ \t]*)[!%](?:.*\\\n)*.*", re.MULTILINE)
_PLAIN_VALUE = re.compile(r"[\w./:, -]*")
_SUBSHELL = "( :\n"
# A shell of its own that starts no job bears on one only through the files that it writes.
_NAMES_SETTINGS = re.compile(r"\.(?:json|ya?ml|sh)\b|hostfile")
_END_OF_FILE = "END_OF_CELL"


class NotebookError(Exception):
    """The text is not a notebook."""


def notebook_commands(text: str, is_wanted: TextFilter) -> Iterator[Excerpt]:
    """Yield the code blocks of the Markdown cells, then what the code cells run, as one script.

    Raises NotebookError for text that is no notebook.
    """
    cells = _cells(text)
    constants = _constants([_source(cell) for cell in cells if cell.get("cell_type") == "code"])
    statements: list[Excerpt] = []
    for kind, cell in _located([cell for cell in cells if _may_hold_commands(cell, is_wanted)], text):
        if kind == "markdown":
            yield from code_blocks(cell, is_wanted)
        elif kind == "code":
            statements += _statements(cell.sub(_CARRIAGE_RETURN, ""), constants)
    yield Excerpt.join(
        one
        for one in statements
        if not one.text.startswith(_SUBSHELL) or _NAMES_SETTINGS.search(one.text) or is_wanted(one.text)
    )


def _cells(text: str) -> list[dict[str, Any]]:
    try:
        notebook = json.loads(text.removeprefix(BOM))
    except (ValueError, RecursionError) as error:
        raise NotebookError(f"it is not a valid notebook: {error}") from None
    cells = notebook.get("cells") if isinstance(notebook, dict) else None
    if not isinstance(cells, list):
        raise NotebookError("it is not a valid notebook: it has no list of cells")
    return [cell for cell in cells if isinstance(cell, dict)]


def _located(cells: list[dict[str, Any]], text: str) -> Iterator[tuple[Any, Excerpt]]:
    """Yield each cell's type, and its source with its place in the notebook's JSON."""
    decoder = json.JSONDecoder()
    # Outputs and metadata may have a "source" too, so each cell takes the next one with its value.
    written = ((key.end(), *decoder.raw_decode(text, key.end())) for key in _SOURCE_KEY.finditer(text))
    for cell in cells:
        start, end = next(((at, end) for at, value, end in written if value == cell["source"]), (0, 0))
        yield cell.get("cell_type"), Excerpt.join(map(_decoded, _STRING.finditer(text, start, end)))


def _source(cell: dict[str, Any]) -> str:
    source = cell.get("source", "")
    return "".join(map(str, source)) if isinstance(source, list) else str(source)


def _may_hold_commands(cell: dict[str, Any], is_wanted: TextFilter) -> bool:
    text = _source(cell)
    return is_wanted(text) if cell.get("cell_type") == "markdown" else bool(_HAS_MAGIC.search(text))


def _constants(sources: list[str]) -> dict[str, str]:
    """Return the names that the code binds once, at its top level, to plain text or a number."""
    used = {expression[1:-1] for source in sources for expression in _EXPRESSION.findall(source)}
    values: dict[str, str] = {}
    bindings = Counter[str]()
    for source in filter(_is_python, sources):
        named = {name for name in used if name in source}
        module = Module.parse(Document("", None, _ANY_MAGIC.sub(r"\1pass", source))) if named else None
        bindings.update(_bound_names(module.tree) if module else [*named, *named])
        for line in module.tree.body if module else ():
            if isinstance(line, ast.Assign) and isinstance(line.value, ast.Constant):
                with contextlib.suppress(ValueError):  # an integer too long to print
                    values[dotted_name(line.targets[0])] = str(line.value.value)
    return {
        name: text for name, text in values.items() if bindings[name] == 1 and _PLAIN_VALUE.fullmatch(text)
    }


def _bound_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.arg):
            yield node.arg


def _is_python(cell: str) -> bool:
    return not cell.lstrip().startswith("%%") or cell.lstrip().startswith(("%%time", "%%capture"))


def _decoded(string: re.Match[str]) -> Excerpt:
    origins: list[int] = []
    done, end = string.span(1)
    for escape in _ESCAPE.finditer(string.string, done, end):
        origins += range(done, escape.start() + 1)
        done = escape.end()
    return Excerpt(json.loads(string[0]), [*origins, *range(done, end)])


def _statements(cell: Excerpt, constants: dict[str, str]) -> Iterator[Excerpt]:
    """Each `!` line and shell cell has a shell of its own. Only `%cd`, `%env` and files outlast it."""
    if magic := _SHELL_CELL.match(cell.text):
        yield cell[magic.end() :].between(_SUBSHELL, "\n)\n")
    elif magic := _FILE_CELL.match(cell.text):
        opening = f"cat {'>>' if magic[1] else '>'} {shlex.quote(magic[2])} <<'{_END_OF_FILE}'\n"
        yield cell[magic.end() :].between(opening, f"\n{_END_OF_FILE}\n")
    elif _is_python(cell.text):
        for magic in _MAGIC.finditer(cell.text):
            rest = cell[slice(*magic.span(2))].sub(
                _EXPRESSION, lambda name: constants.get(name[0][1:-1], "${python_value}")
            )
            if magic[1].startswith("!"):
                yield rest.between(_SUBSHELL, "\n)\n")
            elif magic[1] == "%cd ":
                yield rest.between("cd ", "\n")
            elif variable := _VARIABLE.match(rest.text):
                yield rest[variable.start(2) :].between(f'export {variable[1]}="', '"\n')

"""Reads, from the source of a script that a traceback names, what became of the exception."""

from __future__ import annotations

import ast
import builtins
import re
import warnings
from pathlib import Path

_MAX_SCRIPT_BYTES = 2**22
_TRAINING_LIBRARIES = re.compile(r"torch|deepspeed|transformers|accelerate|lightning|ds_guard")
_SUCCESS = ("", "0", "None")


def parse_script(path: Path) -> ast.Module | None:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_SCRIPT_BYTES:
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the script's own have been printed once
            return ast.parse(path.read_bytes())
    except (OSError, ValueError, SyntaxError, RecursionError):
        return None


def imports_a_training_library(script: ast.Module) -> bool:
    imports = (node for node in ast.walk(script) if isinstance(node, ast.Import | ast.ImportFrom))
    return any(_TRAINING_LIBRARIES.search(ast.unparse(node)) for node in imports)


def fails_on(script: ast.Module, line: int, exception: str, is_outermost: bool) -> bool | None:
    """Whether this exception, passing through this line, makes the script fail. None if that is unknown.

    `is_outermost` says that the line is in no function, so only its own handlers can catch it.
    """
    blocks = [
        node
        for node in ast.walk(script)
        if isinstance(node, ast.Try) and node.lineno <= line <= (node.body[-1].end_lineno or line)
    ]
    for handler in (handler for block in reversed(blocks) for handler in block.handlers):
        catches, last = _catches(handler.type, exception), handler.body[-1]
        if catches is False or isinstance(last, ast.Raise):
            continue
        if catches or not _exits_with_failure(last):
            return catches and _exits_with_failure(last)
    return is_outermost


def _catches(named: ast.expr | None, exception: str) -> bool | None:
    if isinstance(named, ast.Tuple):
        answers = {_catches(one, exception) for one in named.elts}
        return True in answers or (None if None in answers else False)
    name = ast.unparse(named).rpartition(".")[2] if named else "Exception"
    if name in ("Exception", "BaseException", exception):
        return True
    caught, raised = getattr(builtins, name, None), getattr(builtins, exception, None)
    if isinstance(caught, type) and isinstance(raised, type):
        return issubclass(raised, caught)
    return False if name in ("KeyboardInterrupt", "SystemExit") else None


def _exits_with_failure(statement: ast.stmt) -> bool:
    call = re.fullmatch(r"(?:sys\.|os\._)?exit\((.*)\)", ast.unparse(statement))
    return call is not None and call[1] not in _SUCCESS

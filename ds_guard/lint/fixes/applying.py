"""Applies fixes until none is left, and keeps only those whose result reads back as meant."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from ds_guard.config.document import Document, KeyPath
from ds_guard.config.reading import parse_document
from ds_guard.errors import UsageError
from ds_guard.lint.finding import Edit, Finding, Fix, MoveKey, RemoveKey, SetValue
from ds_guard.lint.fixes import editing
from ds_guard.lint.fixes.layout import Layout

MAX_ROUNDS = 30
# Each fix parses the file again. Real configs need a few dozen at most.
MAX_FIXES = 500


class Fixed(NamedTuple):
    document: Document
    remaining: list[Finding]
    applied: int


class _RefusedError(Exception):
    """The edit cannot be made without changing something else."""


def fix_document(document: Document, lint: Callable[[Document], list[Finding]], unsafe: bool) -> Fixed:
    """One fix can reveal the next, so this lints again until nothing changes."""
    untouched = state = Fixed(document, lint(document), 0)
    for _ in range(MAX_ROUNDS):
        current, applied = _apply_round(state.document, state.remaining, unsafe)
        if not applied:
            return state
        state = Fixed(current, lint(current), state.applied + applied)
    return untouched  # fixes that undo each other have no right result


def apply_fix(document: Document, fix: Fix) -> Document | None:
    """The document with every edit made, or None if one of them cannot be made safely."""
    if not isinstance(document.data, dict) or document.syntax == "dict":
        return None
    edited = document
    try:
        for edit in fix.edits:
            edited = _apply_edit(edited, edit)
    except _RefusedError:
        return None
    lost_strictness = edited.not_strict_json and not document.not_strict_json
    if edited.text == document.text or lost_strictness or _comments(document) - _comments(edited):
        return None
    return edited


def _apply_round(document: Document, findings: list[Finding], unsafe: bool) -> tuple[Document, int]:
    """The gravest come first, so that advice never fills in a key that a misspelt one was meant to be."""
    for severity in ("error", "warning", "advice"):
        fixes = [f.fix for f in findings if f.fix and f.severity == severity and (f.fix.safe or unsafe)]
        if len(fixes) > MAX_FIXES:
            raise UsageError(f"it needs more than {MAX_FIXES} fixes; check that it is a config")
        edited, applied = _apply_together(document, fixes)
        if applied:
            return edited, applied
    return document, 0


def _apply_together(document: Document, fixes: list[Fix]) -> tuple[Document, int]:
    touched: list[KeyPath] = []
    applied = 0
    for fix in sorted(fixes, key=lambda fix: not any(isinstance(edit, MoveKey) for edit in fix.edits)):
        paths = [edit.path for edit in fix.edits] + [e.to for e in fix.edits if isinstance(e, MoveKey)]
        if any(path[: len(other)] == other[: len(path)] for path in paths for other in touched):
            continue  # its finding is stale; the next round decides afresh
        if edited := apply_fix(document, fix):
            document, applied = edited, applied + 1
            touched += paths
    return document, applied


def _apply_edit(document: Document, edit: Edit) -> Document:
    path, exists = edit.path, edit.path in document.entries
    # Which of two equal keys is meant is the user's choice.
    if not path or any(path[: len(twice.path)] == twice.path for twice in document.duplicates):
        raise _RefusedError
    layout = Layout(document)
    if isinstance(edit, SetValue):
        try:
            written = editing.write_value(layout, edit.value)
        except (TypeError, ValueError):
            raise _RefusedError from None
        if not exists:
            return _add(layout, path, edit.value, editing.Member(written))
        return _reread(document, editing.replace_value(layout, path, edit.value), {path: edit.value})
    if not exists or not isinstance(path[-1], str):
        raise _RefusedError
    if isinstance(edit, RemoveKey):
        return _reread(document, editing.remove_member(layout, path, keep_comments=True), {}, removed=path)
    return _move(layout, edit)


def _move(layout: Layout, edit: MoveKey) -> Document:
    document, path, to = layout.document, edit.path, edit.to
    if to in document.entries or not isinstance(to[-1], str):
        raise _RefusedError
    value = _block(document.data, path)[path[-1]]
    if path[:-1] == to[:-1]:
        return _reread(document, editing.rename_key(layout, path, to[-1]), {to: value}, removed=path)
    member = editing.lift_member(layout, path, value)
    without = _reread(document, editing.remove_member(layout, path, keep_comments=False), {}, removed=path)
    return _add(Layout(without), to, value, member)


def _add(layout: Layout, path: KeyPath, value: Any, member: editing.Member) -> Document:
    document = layout.document
    depth = max(depth for depth in range(len(path)) if path[:depth] in document.entries)
    names = tuple(name for name in path[depth:] if isinstance(name, str))
    if len(names) != len(path) - depth or not isinstance(_block(document.data, path[: depth + 1]), dict):
        raise _RefusedError
    return _reread(document, editing.add_member(layout, path[:depth], names, member), {path: value})


def _reread(
    document: Document, text: str, values: dict[KeyPath, Any], removed: KeyPath | None = None
) -> Document:
    """Parses the edited text, which must hold the old data but for `values` and `removed`."""
    expected = _unshared(document.data)
    if removed:
        del _block(expected, removed)[removed[-1]]
    for path, value in values.items():
        _block(expected, path)[path[-1]] = value
    edited = parse_document(text, document.name)
    more_duplicates = len(edited.duplicates) > len(document.duplicates)
    if edited.syntax != document.syntax or more_duplicates or not _same(edited.data, expected):
        raise _RefusedError
    return edited


def _block(data: Any, path: KeyPath) -> Any:
    """The container of the value at `path`. Absent blocks are created."""
    for name in path[:-1]:
        data = data.setdefault(name, {}) if isinstance(data, dict) else data[name]
    return data


def _unshared(value: Any) -> Any:
    """A copy in which YAML aliases are separate values, so that editing an anchor shows."""
    if isinstance(value, dict):
        return {key: _unshared(inner) for key, inner in value.items()}
    return [_unshared(inner) for inner in value] if isinstance(value, list) else value


def _same(read: Any, meant: Any) -> bool:
    if isinstance(read, dict) and isinstance(meant, dict):
        return read.keys() == meant.keys() and all(_same(read[key], meant[key]) for key in read)
    if isinstance(read, list) and isinstance(meant, list | tuple):
        return len(read) == len(meant) and all(map(_same, read, meant))
    return bool(read == meant) and isinstance(read, bool) == isinstance(meant, bool)


def _comments(document: Document) -> Counter[str]:
    """The words of all comments; a moved comment may be indented anew."""
    comments = Layout(document).comments_within(0, len(document.text))
    return Counter(word for comment in comments for word in comment.split())

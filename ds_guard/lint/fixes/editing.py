"""The smallest change of text that sets, renames, removes or adds one key.

Nothing here is trusted: `applying` reparses each result and compares it with what was meant.
"""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any, NamedTuple

from ds_guard.config.document import LINE_BREAK, KeyPath
from ds_guard.lint.fixes.layout import Layout

_BARE_KEY = re.compile(r"[A-Za-z_][\w.-]*")
_MEANT_END = re.compile(r"[ \t]*(?:[,#]|/[/*])")


class Member(NamedTuple):
    """A value on its way into a block. Lines after its first are indented relative to its key."""

    value: str
    remark: str = ""
    """The comment that followed it on its line."""


def write_value(layout: Layout, value: Any) -> str:
    if not layout.is_yaml:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    import yaml

    return yaml.safe_dump([value], default_flow_style=True, width=2**20, sort_keys=False).strip()[1:-1]


def replace_value(layout: Layout, path: KeyPath, value: Any) -> str:
    start, end = layout.document.entries[path].value.start, layout.end(path)
    old, new = layout.text[start:end], write_value(layout, value)
    if _is_unquoted_hjson(layout, path) and (meant := _MEANT_END.search(old)):
        end = start + meant.start()  # Hjson took the comma or the comment after `False` for part of it
    if not layout.is_yaml and old.startswith(('"', "'")):
        with contextlib.suppress(ValueError):
            if repr(json.loads(old[1:-1])) == repr(value):
                new = old[1:-1].strip()  # "1e-4" becomes 1e-4, not 0.0001
    return _splice(layout.text, (start, end, new if old else f" {new}"))


def rename_key(layout: Layout, path: KeyPath, name: str) -> str:
    key = layout.document.entries[path].key
    assert key is not None
    return _splice(layout.text, (key.start, key.end, _write_key(layout, name, like=path)))


def lift_member(layout: Layout, path: KeyPath, value: Any) -> Member:
    """The member as it is written, ready for another place."""
    start, end = layout.document.entries[path].value.start, layout.end(path)
    written = layout.text[start:end]
    if layout.is_yaml or _is_unquoted_hjson(layout, path) or written.startswith("'''"):
        written = write_value(layout, value)  # these forms depend on what stands around them
    indent = layout.indent_at(layout.start(path))
    lines = [line.removeprefix(indent) for line in LINE_BREAK.split(written)]
    rest = layout.rest_of_line(end) if layout.starts_line(layout.start(path)) else None
    return Member("\n".join(lines), " ".join(layout.comments_within(*rest)) if rest else "")


def remove_member(layout: Layout, path: KeyPath, keep_comments: bool) -> str:
    """Without `keep_comments`, the comments that `lift_member` carries go too."""
    text, start, end = layout.text, layout.start(path), layout.end(path)
    siblings = layout.members(path[:-1])
    comma = layout.comma_after(path)
    rest = layout.rest_of_line(end) if layout.starts_line(start) else None
    if rest:
        end = rest.end
    changes = []
    if comma is None and siblings[-1] == path and len(siblings) > 1:
        comma = layout.comma_after(siblings[-2])
    if comma is not None and not start <= comma < end:
        changes.append((comma, comma + 1, ""))
    comments = layout.comments_within(start, end) if keep_comments else []
    if comments:
        separator = layout.newline + layout.indent_at(start)
        changes.append((start, end, separator.join(comments) + ("" if rest else separator)))
    elif rest:
        line_break = LINE_BREAK.match(text, end)
        changes.append((layout.line(start).start, line_break.end() if line_break else end, ""))
    elif comma == end:
        changes = [(start, len(text) - len(text[end + 1 :].lstrip(" ")), "")]
    else:
        changes.append((len(text[:start].rstrip(" ")), end, ""))
    return _splice(text, *changes)


def add_member(layout: Layout, block: KeyPath, names: tuple[str, ...], member: Member) -> str:
    """Adds a key at the end of `block`. All names but the last are new blocks around it."""
    siblings = layout.members(block)
    last = siblings[-1] if siblings else None
    like = last or next(iter(layout.members(())), None)
    keys = [_write_key(layout, name, like) for name in names]
    if last is None:
        return _add_first(layout, block, keys, member)
    end, comma = layout.end(last), layout.comma_after(last)
    rest = layout.rest_of_line(end)
    has_own_line = rest and layout.starts_line(layout.start(last))
    if layout.is_bracketed(block) and not has_own_line and not _is_unquoted_hjson(layout, last):
        return _splice(layout.text, (end, end, f", {_inline(layout, keys, member, end)}"))
    indent = layout.indent_at(layout.start(last))
    line_end = rest.end if rest else end
    added = layout.newline + _on_lines(layout, keys, member, indent, "" if comma is None else ",")
    if comma is None and _wants_comma(layout, block):
        return _splice(layout.text, (end, line_end, f",{layout.text[end:line_end]}{added}"))
    return _splice(layout.text, (line_end, line_end, added))


def _add_first(layout: Layout, block: KeyPath, keys: list[str], member: Member) -> str:
    opening, end = layout.document.entries[block].value
    if layout.is_yaml or layout.indent_unit is None:
        return _splice(layout.text, (end - 1, end - 1, _inline(layout, keys, member, opening)))
    indent = layout.indent_at(opening)
    lines = _on_lines(layout, keys, member, indent + layout.indent_unit, "")
    content_end = len(layout.text[: end - 1].rstrip())
    return _splice(layout.text, (content_end, end - 1, layout.newline.join(["", lines, indent])))


def _on_lines(layout: Layout, keys: list[str], member: Member, indent: str, comma: str) -> str:
    if len(keys) == 1:
        value = member.value.replace("\n", layout.newline + indent)
        return f"{indent}{keys[0]}: {value}{comma}" + (f" {member.remark}" if member.remark else "")
    inner = _on_lines(layout, keys[1:], member, indent + (layout.indent_unit or "  "), "")
    if layout.is_yaml and not comma:
        return f"{indent}{keys[0]}:{layout.newline}{inner}"
    return layout.newline.join([f"{indent}{keys[0]}: {{", inner, f"{indent}}}{comma}"])


def _inline(layout: Layout, keys: list[str], member: Member, offset: int) -> str:
    line_break = layout.newline + layout.indent_at(offset)
    value = member.value.replace("\n", line_break)
    if member.remark:
        value += f" {member.remark}{line_break}"
    return ": {".join(keys) + f": {value}" + "}" * (len(keys) - 1)


def _wants_comma(layout: Layout, block: KeyPath) -> bool:
    if layout.is_yaml:
        return layout.is_bracketed(block)
    if _is_unquoted_hjson(layout, layout.members(block)[-1]):
        return False
    separated = [path for parent in layout.document.entries for path in layout.members(parent)[:-1]]
    if not separated:
        return layout.text.startswith('"', layout.start(layout.members(block)[-1]))
    return any(layout.comma_after(path) is not None for path in separated)


def _is_unquoted_hjson(layout: Layout, path: KeyPath) -> bool:
    start, end = layout.document.entries[path].value
    if layout.is_yaml or layout.text.startswith(("{", "[", '"', "'"), start):
        return False
    try:
        return not isinstance(json.loads(layout.text[start:end], parse_constant=str), int | float | None)
    except ValueError:
        return True


def _write_key(layout: Layout, name: str, like: KeyPath | None) -> str:
    """Quotes a key as the key at `like` is quoted."""
    quote = layout.text[layout.start(like)] if like else '"'
    if quote == '"' or not _BARE_KEY.fullmatch(name):
        return json.dumps(name, ensure_ascii=False)
    return f"'{name}'" if quote == "'" else name


def _splice(text: str, *changes: tuple[int, int, str]) -> str:
    for start, end, new in sorted(changes, reverse=True):
        text = text[:start] + new + text[end:]
    return text

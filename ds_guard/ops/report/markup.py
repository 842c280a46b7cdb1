"""HTML in which a string is always text, unless it is `Markup`."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence

from ds_guard.escaping import printable
from ds_guard.events.redaction import redact_text


class Markup(str):
    """HTML that is already escaped."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """None and "" are left out. In attribute names, `class_` is class and `text_anchor` is text-anchor."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{join(children)}</{name}>")


def join(children: Iterable[object]) -> Markup:
    return Markup("".join(_as_html(child) for child in children if child is not None))


def _as_html(child: object) -> str:
    if isinstance(child, Markup):
        return child
    return html.escape("\n".join(map(printable, str(child).split("\n"))), quote=False)


def table(head: Sequence[str], rows: Iterable[Sequence[object]], class_: str | None = None) -> Markup:
    header = tag("thead", tag("tr", *(tag("th", title) for title in head)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", header, body, class_=class_), class_="scroll")


def facts(pairs: Iterable[tuple[str, object]], class_: str = "facts") -> Markup:
    """A list of named values, without the unknown ones."""
    known = (
        tag("div", tag("dt", name), tag("dd", value)) for name, value in pairs if value not in (None, "")
    )
    return tag("dl", *known, class_=class_)


def clip(text: str, limit: int = 400) -> str:
    """Text from a run, without secrets and of bounded length. Its end often says most, so that stays."""
    text = redact_text(text)
    return text if len(text) <= limit else f"{text[: limit // 2]}\u2026{text[-limit // 2 :]}"


def number(value: float | None) -> str | None:
    if value is None:
        return None
    if math.isnan(value):
        return "NaN"
    if abs(value) < 1e8 and float(value).is_integer():
        return f"{int(value):,}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.4g}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"

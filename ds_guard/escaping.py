"""Keeps text that comes from a file or a run from steering whatever shows it."""

from __future__ import annotations


def printable(text: str) -> str:
    """Spell out control, invisible and direction-changing characters, so that text stays text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)

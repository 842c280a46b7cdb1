"""The rules that a file turns off for itself."""

from __future__ import annotations

import re

from ds_guard.config.document import Document

# Accelerate refuses unknown keys, so its YAML needs a comment. Hjson may use one too.
_COMMENT = re.compile(r"(?:^\ufeff?|[ \t\r])(?:#|//)[ \t]*ds_guard:[ \t]*ignore\[([\w ,-]*)\]", re.MULTILINE)


def suppressed_rules(document: Document) -> frozenset[str]:
    """The names in `"ds_guard": {"ignore": [...]}` and in `# ds_guard: ignore[a, b]` comments."""
    block = document.data.get("ds_guard") if isinstance(document.data, dict) else None
    listed = block.get("ignore") if isinstance(block, dict) else None
    names = {name for name in listed if isinstance(name, str)} if isinstance(listed, list | tuple) else set()
    if "ds_guard:" in document.text:
        for comment in _COMMENT.finditer(document.text):
            names.update(comment[1].replace(",", " ").split())
    return frozenset(names)

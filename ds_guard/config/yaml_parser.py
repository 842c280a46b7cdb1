"""Reads Accelerate's YAML with PyYAML's safe loader, as Accelerate does, and records places."""

from __future__ import annotations

import re
from typing import Any

import yaml

from ds_guard.config.document import (
    MAX_DEPTH,
    MAX_YAML_VALUES,
    Document,
    Duplicate,
    Entry,
    KeyPath,
    Span,
    UnreadableError,
)

_COMMENTS = re.compile(r"(?: *(?:#[^\r\n\x85\u2028\u2029\0]*)?\n)+")
_MERGE_TAG = "tag:yaml.org,2002:merge"


def parse_yaml(text: str, name: str) -> Document:
    """Raises `UnreadableError` for text that Accelerate cannot read."""
    try:
        loader = _LocatingLoader(text)
        root = loader.get_single_node()
        if root is None:
            raise UnreadableError("the file is empty", "write one with `accelerate config`", 0, 0)
        document = Document(name, loader.construct_document(root), text, "yaml")
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        offset = min(mark.index if mark else 0, len(text))
        reason = ", ".join(part for part in (error.context, error.problem) if part)
        help = "check the indentation (spaces, never tabs) and the quotes here"
        raise UnreadableError(f"this is not valid YAML: {reason}", help, offset, offset + 1) from None
    except yaml.reader.ReaderError as error:
        message = "YAML does not allow this control character"
        raise UnreadableError(message, "remove it", error.position, error.position + 1) from None
    except (ValueError, OverflowError):  # the scanner's own chr() on an escape such as \UFFFFFFFF
        offset = loader.index
        raise UnreadableError("this escape names no character", "correct it", offset, offset + 1) from None
    loader.locate(document, (), None, root)
    return document


def _span(node: yaml.Node) -> Span:
    return Span(node.start_mark.index, node.end_mark.index)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value] + [key for key, _ in node.value if key.id != "scalar"]
    return list(node.value) if isinstance(node, yaml.SequenceNode) else []


class _LocatingLoader(yaml.SafeLoader):
    """Measures each node with its aliases expanded, so that an alias bomb is refused unexpanded."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._open_nodes = 0
        self._values = 0
        self._sizes: dict[yaml.Node, int] = {}
        self._heights: dict[yaml.Node, int] = {}
        self._written_keys: dict[yaml.Node, list[yaml.Node]] = {}
        self._built: dict[yaml.Node, Any] = {}

    def scan_to_next_token(self) -> None:
        """Skip comments by whole lines. PyYAML goes by characters, which takes half of a recipe's time."""
        if comments := _COMMENTS.match(self.buffer, self.pointer):
            self.index += len(comments[0])
            self.pointer, self.line, self.column = comments.end(), self.line + comments[0].count("\n"), 0
            self.allow_simple_key = self.allow_simple_key or not self.flow_level
        super().scan_to_next_token()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        offset = self.peek_event().start_mark.index  # type: ignore[no-untyped-call]
        is_alias = self.check_event(yaml.AliasEvent)
        too_deep = f"is nested more than {MAX_DEPTH} levels deep"
        if self._open_nodes > MAX_DEPTH:
            raise UnreadableError.past_limit(too_deep, offset)
        self._open_nodes += 1
        node = super().compose_node(parent, index)
        self._open_nodes -= 1
        assert node is not None
        if is_alias and node not in self._sizes:
            raise UnreadableError("this alias stands inside its own anchor", "remove it", offset, offset + 1)
        if not is_alias:
            self._measure(node)
        if self._open_nodes + self._heights[node] > MAX_DEPTH:
            raise UnreadableError.past_limit(too_deep, offset)
        if is_alias or not (isinstance(parent, yaml.MappingNode) and index is None):  # not a key
            self._values += self._sizes[node] if is_alias else 1
        if self._values > MAX_YAML_VALUES:
            raise UnreadableError.past_limit(f"expands to more than {MAX_YAML_VALUES:,} values", offset)
        return node

    def _measure(self, node: yaml.Node) -> None:
        children = _children(node)
        self._sizes[node] = 1 + sum(self._sizes[child] for child in children)
        self._heights[node] = max((1 + self._heights[child] for child in children), default=0)
        if isinstance(node, yaml.MappingNode):
            # Construction splices merged keys in, and overriding one of those is no duplicate.
            self._written_keys[node] = [key for key, _ in node.value if key.tag != _MERGE_TAG]

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            self._built[node] = super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            kind = node.tag.rpartition(":")[2]
            message = f"YAML takes this for a value of type {kind}, and it is not a valid one"
            raise UnreadableError(message, "correct it, or put it in quotes", *_span(node)) from None
        return self._built[node]

    def locate(self, document: Document, path: KeyPath, key: Span | None, node: yaml.Node) -> None:
        document.entries[path] = Entry(key, _span(node))
        if node not in self._built:
            return
        if isinstance(self._built[node], list):
            for index, item in enumerate(node.value):
                self.locate(document, (*path, index), None, item)
        elif isinstance(self._built[node], dict):
            seen: dict[Any, Span] = {}
            for written in self._written_keys[node]:
                name = self._built[written]
                if name in seen:
                    document.duplicates.append(Duplicate((*path, name), seen[name], _span(written)))
                seen[name] = _span(written)
            members = {self._built[name]: (_span(name), value) for name, value in node.value}
            for name, (span, value) in members.items():
                self.locate(document, (*path, name), span, value)

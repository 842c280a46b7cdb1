"""Reads one word into its quoted and unquoted parts and its expansions."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from functools import cache

from ds_guard.config.document import Span
from ds_guard.launch.shell.escapes import unescape
from ds_guard.launch.shell.limits import Budget
from ds_guard.launch.shell.syntax import (
    Arithmetic,
    Literal,
    Parameter,
    Part,
    Parts,
    RawWord,
    ShellSyntaxError,
    Substitution,
)
from ds_guard.launch.shell.text import Text

WORD_ENDS = " \t\n;&|<>()"
# To bash this is two redirections, but its author means "fill this in".
PLACEHOLDER = re.compile(r"<\w[\w ./'-]{0,80}(?<! )>(?=[\s/;]|$)")

_PLAIN_WORD = re.compile(r"[\w./=:,+-]+(?=[ \t\n;])")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!-]")
_BRACED_NAME = re.compile(r"([#!](?=[\w@*]))?([A-Za-z_][A-Za-z0-9_]*|[0-9]+|[@*#?$!-])")
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@*]|")
_ANSI_STRING = re.compile(r"\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*)`", re.DOTALL)
_CLOSERS = {")": "(", "]": "["}


@cache
def _plain_run(ends: str) -> re.Pattern[str]:
    return re.compile(rf".[^{re.escape(ends)}\\'\"`$(\[]*", re.DOTALL)


class WordReader(ABC):
    """A position in a source, and the ways to read words from there."""

    def __init__(self, source: Text, budget: Budget) -> None:
        self.source = source
        self.chars = source.chars
        self.budget = budget
        self.position = 0
        self.is_exact = True
        """False after a form that bash may split differently. A later error may then be the reader's own."""

    @abstractmethod
    def skip_commands(self) -> None:
        """Moves past the `)` that closes the commands which start here."""

    def at(self, *starts: str) -> bool:
        return self.chars.startswith(starts, self.position)

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.chars, self.position):
            self.position = match.end()
        return match

    def span(self, start: int, end: int) -> Span:
        runs = self.source.runs
        stop, shift, span, _ = runs[min(bisect_left(runs, (start + 1,)), len(runs) - 1)]
        if span is None and end <= stop:  # typed in one piece, as most words are
            return Span(start + shift, end + shift)
        return self.source[start:end].span(Span(0, 0))

    def span_from(self, start: int) -> Span:
        start = min(start, len(self.chars) - 1)
        return self.span(start, max(self.position, start + 1))

    def unclosed(self, start: int, opener: str, help: str = "close it, or remove it") -> ShellSyntaxError:
        return ShellSyntaxError(f"this {opener} is never closed", help, self.span(start, start + len(opener)))

    def word(self) -> RawWord:
        start = self.position
        if plain := self.take(_PLAIN_WORD):
            return RawWord(
                (Literal(self.source[start : self.position], False),), self.span_from(start), plain[0]
            )
        parts = self.word_parts()
        return RawWord(parts, self.span_from(start), self.chars[start : self.position])

    def word_parts(self) -> Parts:
        parts = self.parts(WORD_ENDS)
        while self.at("<", ">", "("):
            start = self.position
            if self.at("<(", ">("):
                self.position += 2
                self.is_exact &= not self.at("(")  # bash parses `<((...))` only when it gets there
                self.skip_commands()
            elif self.at("(") and parts and self.chars[start - 1] in "?*+@!":
                self.is_exact = False  # it is a glob only if `extglob` is set
                self.enclosed("(", ")", is_quoted=False)
            elif self.take(PLACEHOLDER):
                self.is_exact = False
            else:
                break
            parts += (Substitution(None, self.span_from(start), True), *self.parts(WORD_ENDS))
        return parts

    def enclosed(self, opener: str, closer: str, is_quoted: bool = True) -> Parts:
        start = self.position
        self.position += len(opener)
        parts = self.parts(closer[0], is_quoted)
        if not self.at(closer):
            raise self.unclosed(start, opener)
        self.position += len(closer)
        return parts

    def arithmetic(self, opener: str) -> Parts | None:
        """Reads up to `))`. Returns None, and stays in place, if the brackets open two subshells."""
        start = self.position
        try:
            return self.enclosed(opener, "))")
        except ShellSyntaxError:
            self.budget.spend(10 * (self.position - start))
            self.position, self.is_exact = start, False
            return None

    def parts(self, ends: str, is_quoted: bool = False) -> Parts:
        """Reads up to one of `ends`. Without any, this is a here-document, where quotes are plain."""
        parts: list[Part] = []
        opener = _CLOSERS.get(ends)
        depth = 0
        while self.position < len(self.chars):
            start, character = self.position, self.chars[self.position]
            if character in ends and not depth:
                break
            if character == "\\":
                parts += self._escape(ends, is_quoted)
            elif character == "'" and not is_quoted:
                self.position = self.chars.find("'", start + 1) + 1
                if not self.position:
                    raise self.unclosed(start, "'")
                parts.append(Literal(self.source[start + 1 : self.position - 1], True))
            elif character == '"' and ends:
                with self.budget.deeper("quotes"):
                    parts += self.enclosed('"', '"') or [Literal(Text(), True)]
            elif character == "`":
                parts.append(self._backticks(is_quoted))
            elif character == "$":
                with self.budget.deeper("expansions"):
                    parts += self._dollar(is_quoted)
            else:
                if character == "'" and ends not in ('"', ""):  # bash pairs these even here
                    self.is_exact = False
                depth += (character == opener) - (character == ends)
                self.take(_plain_run(ends))
                parts.append(Literal(self.source[start : self.position], is_quoted))
        return tuple(parts)

    def _escape(self, ends: str, is_quoted: bool) -> list[Part]:
        start = self.position
        escaped = self.chars[start + 1 : start + 2]
        self.position += 1 + len(escaped)
        if escaped == "\n":
            return []
        escapable = "$`\\" + ('"' if ends else "") + ("}" if "}" in ends else "")
        keeps_backslash = not escaped or (is_quoted and escaped not in escapable)
        return [Literal(self.source[start + (not keeps_backslash) : self.position], True)]

    def _backticks(self, is_quoted: bool) -> Substitution:
        start = self.position
        if not self.take(_BACKTICKS):
            raise self.unclosed(start, "`")
        body = self.source[start + 1 : self.position - 1]
        escapes = [match.start() for match in re.finditer(r"\\[$`\\]", body.chars)]
        pieces = (body[a + 1 : b] for a, b in zip([-1, *escapes], [*escapes, len(body)], strict=True))
        return Substitution(Text.join(pieces), self.span_from(start), is_quoted)

    def _dollar(self, is_quoted: bool) -> list[Part]:
        start = self.position
        if self.at("$((") and (parts := self.arithmetic("$((")) is not None:
            return [Arithmetic(parts, self.span_from(start), is_quoted)]
        if self.at("$["):
            return [Arithmetic(self.enclosed("$[", "]"), self.span_from(start), is_quoted)]
        if self.at("$("):
            self.position += 2
            self.skip_commands()
            return [
                Substitution(self.source[start + 2 : self.position - 1], self.span_from(start), is_quoted)
            ]
        if self.at("${"):
            return [self._braced(is_quoted)]
        if not is_quoted and self.take(_ANSI_STRING):
            return [Literal(unescape(self.source[start + 2 : self.position - 1], quotes=True), True)]
        self.position += 1
        if name := self.take(_NAME):
            return [Parameter(name[0], self.span_from(start), is_quoted)]
        return [] if self.at('"') and not is_quoted else [Literal(self.source[start : start + 1], is_quoted)]

    def _braced(self, is_quoted: bool) -> Part:
        start = self.position
        self.position += 2
        name = self.take(_BRACED_NAME)
        was_exact, self.is_exact = self.is_exact, False
        index = self.enclosed("[", "]") if name and self.at("[") else None
        # Bash ends the expansion at a `}` in the subscript, and since 5.3 `${ ...; }` holds commands.
        if name and not any(isinstance(part, Literal) and "}" in part.text.chars for part in index or ()):
            self.is_exact = was_exact
        operator = match[0] if (match := self.take(_OPERATOR)) else ""
        separator = operator[0] if operator == ":" or operator.startswith("/") else ""
        # Quotes around the expansion reach into a default, but not into a pattern.
        operands = [self.parts(separator + "}", is_quoted and operator.endswith(("-", "=", "+")))]
        if separator and self.at(separator):
            self.position += 1
            operands.append(self.parts("}"))
        if not self.at("}"):
            raise self.unclosed(start, "${")
        self.position += 1
        span = self.span_from(start)
        if not name or (operands[0] and not operator):
            return Substitution(None, span, is_quoted)
        return Parameter(name[2], span, is_quoted, name[1] or "", index, operator, tuple(operands))

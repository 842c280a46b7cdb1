"""Turns typed words into the arguments that a program would get."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from ds_guard.config.document import Span
from ds_guard.launch.shell.braces import expand_braces
from ds_guard.launch.shell.context import NAME, Context
from ds_guard.launch.shell.patterns import Pattern
from ds_guard.launch.shell.state import ARGUMENTS
from ds_guard.launch.shell.syntax import Arithmetic, Literal, Parameter, Parts, RawWord, Substitution
from ds_guard.launch.shell.text import Kind, Text, as_scalar, is_known, kind_of, kinds_in, known_parts

_BLANKS = " \t\n"
_PLAIN = re.compile(r"[\w./=:,+-]+|[][]")
"""A word that no expansion changes, as most are."""


class Field(NamedTuple):
    """One argument."""

    text: Text
    span: Span
    may_split: bool = False

    @property
    def chars(self) -> str:
        return self.text.chars


class _Piece(NamedTuple):
    """Part of an expanded word, before it is split."""

    text: Text
    is_quoted: bool
    splits: bool = False


_NEXT_ITEM = _Piece(Text(), False)


class Expander:
    """Expands words in one shell."""

    def __init__(self, shell: Context) -> None:
        self._shell = shell

    def fields(self, words: Iterable[RawWord]) -> list[Field]:
        found = []
        for word in words:
            if _PLAIN.fullmatch(word.source) and isinstance(word.parts[0], Literal):
                self._shell.budget.spend(1 + len(word.source) // 8)
                found.append(Field(word.parts[0].text, word.span))
                continue
            for parts in expand_braces(word, self._shell.budget):
                for pieces in self._split(list(self._pieces(self._with_home(parts)))):
                    found.append(self._field(pieces, word.span))
        self._shell.budget.spend(10 * len(found))
        return found

    def string(self, parts: Parts) -> Text:
        """Expands without splitting or globbing, as in an assignment."""
        pieces = self._pieces(self._with_home(parts))
        texts = (self._shell.made(" ") if piece is _NEXT_ITEM else piece.text for piece in pieces)
        return as_scalar(Text.join(texts))

    def pattern(self, parts: Parts) -> Pattern | None:
        pieces = [(piece.text.chars, piece.is_quoted) for piece in self._pieces(parts)]
        return Pattern.of(pieces, self._shell.budget)

    def number(self, parts: Parts) -> int | None:
        return self._shell.evaluate(self.string(parts).chars)

    def key(self, name: str, index: Parts) -> str:
        """An array's subscript, which may be unknown."""
        variable = self._shell.lookup(name)
        if variable and "A" in variable.attributes:
            return self.string(index).chars
        return self._shell.number_text(self.number(index)).chars

    def separators(self) -> str:
        variable = self._shell.lookup("IFS")
        value = variable.items.get("0") if variable else None
        return value.chars if value is not None and is_known(value.chars) else _BLANKS

    def split(self, text: Text) -> list[Text]:
        return [Text.join(piece.text for piece in each) for each in self._split([_Piece(text, False, True)])]

    def _with_home(self, parts: Parts) -> Parts:
        first = parts[0] if parts else None
        if isinstance(first, Literal) and not first.is_quoted and first.text.chars.startswith("~"):
            home = Parameter("HOME", first.text[:1].span(self._shell.span), True)
            return (home, Literal(first.text[1:], False), *parts[1:])
        return parts

    def _split(self, pieces: list[_Piece]) -> Iterator[list[_Piece]]:
        separator = _separator(self.separators())
        current: list[_Piece] = []
        for piece in pieces:
            done = 0
            for match in separator.finditer(piece.text.chars) if piece.splits else ():
                if match.start() > done:
                    current.append(_Piece(piece.text[done : match.start()], False, True))
                if current or match[1]:
                    yield current
                current, done = [], match.end()
            if piece is _NEXT_ITEM and current:
                yield current
                current = []
            elif piece.is_quoted or done < len(piece.text):
                current.append(piece._replace(text=piece.text[done:]) if done else piece)
        if current:
            yield current

    def _field(self, pieces: list[_Piece], typed: Span) -> Field:
        text = Text.join([self._globbed(piece) for piece in pieces])
        may_split = False
        if not is_known(text.chars):
            bare = kinds_in("".join(piece.text.chars for piece in pieces if not piece.is_quoted))
            stands_alone = not any(known_parts(text.chars))
            may_split = (
                Kind.LIST in kinds_in(text.chars)
                or Kind.WORDS in bare
                or (stands_alone and not bare <= {Kind.ONE_WORD, Kind.START})
            )
        span = text.span(typed)
        return Field(text, typed if typed.start <= span.start < typed.end else span, may_split)

    def _globbed(self, piece: _Piece) -> Text:
        """Makes wildcards unknown: which files match depends on the machine that runs the script."""
        chars = piece.text.chars
        if piece.is_quoted or "f" in self._shell.state.options or ("*" not in chars and "?" not in chars):
            return piece.text
        wildcards = {ord(each): self._shell.unknowns.named(each * 2, Kind.ANYTHING) for each in "*?"}
        return Text(chars.translate(wildcards), piece.text.runs)

    def _pieces(self, parts: Parts) -> Iterator[_Piece]:
        shell = self._shell
        for part in parts:
            if isinstance(part, Literal):
                shell.budget.spend(1 + len(part.text) // 8)
                yield _Piece(part.text, part.is_quoted)
                continue
            outer, shell.span = shell.span, part.span
            if isinstance(part, Parameter):
                pieces = self._parameter(part)
            elif isinstance(part, Arithmetic):
                pieces = [_Piece(shell.number_text(self.number(part.parts)), part.is_quoted)]
            else:
                pieces = [_Piece(self._substitution(part), part.is_quoted)]
            shell.span = outer
            for piece in pieces:
                shell.budget.spend(5 + len(piece.text))
                text = piece.text.through(part.span)
                yield piece if piece is _NEXT_ITEM else _Piece(text, piece.is_quoted, not piece.is_quoted)

    def _substitution(self, part: Substitution) -> Text:
        if part.source is None:
            return self._shell.unknown("?")
        reads_a_file = re.match(r"\s*<(?![<(])", part.source.chars)  # `$(<file)` stands for `$(cat <file)`
        output = self._shell.capture(self._shell.made("cat ") + part.source if reads_a_file else part.source)
        if Kind.LIST in kinds_in(output.chars):
            return self._shell.unknown(name[0] if (name := NAME.search(part.source.chars)) else "output")
        return output[: len(output.chars.rstrip("\n"))]

    def _parameter(self, part: Parameter) -> list[_Piece]:
        shell = self._shell
        every = _every_item(part)
        values = self._values(part, every)
        if part.operator.endswith(("-", "=", "+", "?")):
            return self._with_default(part, values, every)
        if part.prefix == "#":
            chars = "".join(value.chars for value in values)
            is_countable = Kind.LIST not in kinds_in(chars) if every else is_known(chars)
            values, every = [shell.number_text(len(values if every else chars) if is_countable else None)], ""
        elif part.operator == ":":
            values = self._slice(part, values, every)
        elif part.operator:
            values = [self._changed(part, value) for value in values]
        return self._items(values, every, part.is_quoted)

    def _items(self, values: list[Text], every: str, is_quoted: bool) -> list[_Piece]:
        if not every or (every == "*" and is_quoted):
            joined = (
                Text.join(values, self._shell.made(self.separators()[:1])) if every else Text.join(values)
            )
            return [_Piece(as_scalar(joined), is_quoted)]
        return [piece for value in values for piece in (_NEXT_ITEM, _Piece(value, is_quoted))][1:]

    def _values(self, part: Parameter, every: str) -> list[Text]:
        """Returns an array's items, a scalar's one value, or an empty list for what is unset."""
        shell, name = self._shell, part.name
        if name == "#":
            arguments = shell.state.variables[ARGUMENTS]
            return [shell.number_text(len(arguments.items) if arguments.open_from is None else None)]
        if part.prefix == "!" and part.operator in ("*", "@"):
            return [shell.unknown(name, Kind.LIST)]
        if every:
            variable = shell.lookup(ARGUMENTS if name in "@*" else name)
            if variable is None:
                return [shell.made(shell.unknowns.named(name, Kind.LIST))]
            if part.prefix != "!":
                return variable.values
            if variable.open_from is not None:
                return [shell.unknown(name, Kind.LIST)]
            keys = variable.items if "A" in variable.attributes else sorted(variable.items, key=int)
            return [shell.made(key) for key in keys]
        value = self._scalar(name, "0" if part.index is None else self.key(name, part.index))
        if part.prefix == "!":
            is_name = value and re.fullmatch(r"\w+", value.chars, re.ASCII)
            value = self._scalar(value.chars, "0") if value and is_name else shell.unknown(name)
        return [] if value is None else [value]

    def _scalar(self, name: str, key: str) -> Text | None:
        if not is_known(key):
            return self._shell.unknown(name)
        if name.isdigit() and len(name) < 10 and int(name):
            return self._shell.item(ARGUMENTS, str(int(name) - 1))
        return self._shell.item(name, key)

    def _with_default(self, part: Parameter, values: list[Text], every: str) -> list[_Piece]:
        shell, operator = self._shell, part.operator[-1]
        chars = " ".join(value.chars for value in values)
        is_set: bool | None = bool(chars if part.operator.startswith(":") else values)
        if chars and not any(known_parts(chars)) and Kind.START not in kinds_in(chars):
            takes_default = operator in "-=" and shell.without_default.isdisjoint((part.name, shell.target))
            is_set = False if kind_of(chars) is Kind.OUTSIDE and takes_default else None
        if operator == "?" or (operator != "+" and is_set is not False):
            return self._items(values, every, part.is_quoted)
        if operator == "+" and not is_set:
            other = [] if is_set is False else [shell.unknown(f"{part.name}+", Kind.WORDS)]
            return self._items(other, every, part.is_quoted)
        if operator == "=" and NAME.fullmatch(part.name):
            value = self.string(part.operands[0])
            key = "0" if part.index is None or every else self.key(part.name, part.index)
            shell.assign(part.name, value, part.span, key)
            return [_Piece(value, part.is_quoted)]
        return list(self._pieces(self._with_home(part.operands[0]))) or [_Piece(Text(), part.is_quoted)]

    def _slice(self, part: Parameter, values: list[Text], every: str) -> list[Text]:
        shell = self._shell
        start, *lengths = (self.number(operand) for operand in part.operands)
        chars = "".join(value.chars for value in values)
        if every and part.name in "@*":
            values = [shell.item("0") or Text(), *values]
        is_countable = Kind.LIST not in kinds_in(chars) if every else is_known(chars)
        if start is None or None in lengths or not is_countable:
            return [shell.unknown(part.name, Kind.LIST if every else _kind_of_a_part(chars))]
        start += len(values if every else chars) if start < 0 else 0
        end = next(
            (length if length < 0 else start + length for length in lengths if length is not None), None
        )
        return [] if start < 0 else values[start:end] if every else [Text.join(values)[start:end]]

    def _changed(self, part: Parameter, value: Text) -> Text:
        operator = part.operator
        if operator[0] in "^," and not part.operands[0] and value.chars.isascii():
            head = value.chars if len(operator) == 2 else value.chars[:1]
            changed = head.upper() if operator[0] == "^" else head.lower()
            return Text(changed + value.chars[len(head) :], value.runs)
        pattern = self.pattern(part.operands[0]) if operator[0] in "#%/" else None
        if pattern and is_known(value.chars):
            if operator[0] != "/":
                return pattern.strip(value, operator)
            replacement = self.string(part.operands[1]) if len(part.operands) > 1 else Text()
            if "&" not in replacement.chars:  # its meaning changed in bash 5.2
                return pattern.replace(value, operator, replacement)
        return self._shell.unknown(part.name, _kind_of_a_part(value.chars))


@lru_cache(maxsize=16)
def _separator(characters: str) -> re.Pattern[str]:
    """What splits fields while `IFS` holds `characters`."""
    blanks = re.escape("".join(each for each in characters if each in _BLANKS)) or "\0"
    others = re.escape("".join(each for each in characters if each not in _BLANKS)) or "\0"
    return re.compile(f"[{blanks}]*([{others}])[{blanks}]*|[{blanks}]+")


def _kind_of_a_part(chars: str) -> Kind:
    """What is left of a value that is cut or changed in a way that cannot be followed."""
    kinds = kinds_in(chars)
    if Kind.LIST in kinds:
        return Kind.LIST
    return Kind.WORDS if Kind.WORDS in kinds or re.search(r"\s", chars) else Kind.ANYTHING


def _every_item(part: Parameter) -> str:
    """`@` or `*` for an expansion of all arguments or items, and else nothing."""
    first = part.index[0] if part.index and len(part.index) == 1 else None
    chars = first.text.chars if isinstance(first, Literal) else part.name
    return chars if chars in ("@", "*") else ""

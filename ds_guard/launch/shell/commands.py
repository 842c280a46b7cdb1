"""Reads what holds no statements: a simple command, `[[ ... ]]`, a redirection and its here-document."""

from __future__ import annotations

import re

from ds_guard.config.document import Problem, Span
from ds_guard.launch.shell.limits import Budget
from ds_guard.launch.shell.syntax import (
    DECLARATIONS,
    Assignment,
    Literal,
    Parts,
    RawWord,
    Redirect,
    ShellSyntaxError,
    Simple,
    Substitution,
    Test,
)
from ds_guard.launch.shell.text import Text
from ds_guard.launch.shell.words import PLACEHOLDER, WordReader

WORD_END = r"(?=(?:\\\n)*(?:[ \t\n;&|()]|[<>](?!\()|\Z))"

_AT_WORD_END = re.compile(WORD_END)
_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_TOKEN = re.compile(r"[;&|]{1,2}|[<>()]|[^\s;&|<>()]{1,20}")
_COMMAND_END = re.compile(r"[\n;|()]|&(?!>)")
_REDIRECT = re.compile(r"([0-9]*|\{\w+\})(<<<|<<-?|&>>?|>>|[<>]&|>\||<>|[<>](?!\())")
_ASSIGNED = re.compile(r"[A-Za-z_][A-Za-z0-9_]*(?=(?:\[[^\n=]{0,200}\])?\+?=)")
_EQUALS = re.compile(r"\+?=")
_TEST_END = re.compile(r"\]\]" + WORD_END)
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>]")
_SPACE_AFTER_BACKSLASH = re.compile(r"\\[ \t]+(?:#.*)?\n(?=[ \t]*\S)")
_FLAG_AFTER_GAP = re.compile(r"(?:[ \t]*(?:#.*)?\n)+[ \t]*--?[A-Za-z]")
_OPEN_SUBSCRIPT = re.compile(r"\w*\[(?!.*\])", re.DOTALL)
_PLAIN_SUBSCRIPT = re.compile(r"\[[^][\s;&|<>()']*\]")
_PLAIN_DELIMITER = re.compile(r"""\\?[^'"\\$`]+|(['"])[^'"\\]*\1""")


class CommandReader(WordReader):
    """Adds blanks, comments and lines to the reading of words."""

    def __init__(self, source: Text, budget: Budget) -> None:
        super().__init__(source, budget)
        self.here_documents: list[Redirect] = []
        """Those whose bodies begin after the current line."""

    def unexpected(self, help: str = "remove it, or quote it if it is meant as text") -> ShellSyntaxError:
        start = self.position
        if token := self.take(_TOKEN):
            return ShellSyntaxError(f"it does not expect {token[0]} here", help, self.span_from(start))
        return ShellSyntaxError("the line ends too early", "complete the command", self.span_from(start))

    def skip_blanks(self) -> bool:
        """Skips blanks and a comment. Returns whether any text is left."""
        self.take(_BLANKS)
        return self.position < len(self.chars)

    def skip_lines(self) -> bool:
        """Skips line ends too, with the here-documents that follow them."""
        while self.skip_blanks():
            if not self.at("\n"):
                return True
            self.position += 1
            while self.here_documents:
                self._here_document(self.here_documents.pop(0))
        return False

    def required_word(self) -> RawWord:
        self.skip_blanks()
        word = self.word()
        if not word.source:
            raise self.unexpected()
        return word

    def simple(self) -> Simple:
        start = end = self.position
        command = Simple(Span(0, 0))
        program = None
        while self.skip_blanks() and not _COMMAND_END.match(self.chars, self.position):
            if redirect := self.redirect():
                command.redirects.append(redirect)
            elif program is None and (assignment := self._assignment()):
                command.assignments.append(assignment)
            elif program in DECLARATIONS and (assignment := self._assignment()):
                command.words.append(assignment)
            else:
                word = self.required_word()
                command.words.append(word)
                if program is None:
                    program = word.source
                    self.is_exact &= program == "[" or not _OPEN_SUBSCRIPT.match(program)
                if word.source.endswith(("\\ ", "\\\t")) and (end > start or word.source[:-2]):
                    command.cut = self._space_after_backslash()
            end = self.position
        if end == start:
            raise self.unexpected("put a command before it, or remove it")
        if program in ("alias", "eval", "let") and self.at("("):  # these take `name=(...)` too
            self.is_exact = False
        command.span = self.span(start, end)
        command.cut = command.cut or self._gap_after_backslash(end)
        return command

    def test(self, start: int) -> Test:
        words: list[RawWord] = []
        while True:
            self.skip_lines()
            if self.take(_TEST_END):
                self.is_exact &= bool(words and words[-1].source not in ("&&", "||", "!", "("))
                return Test(words)
            if self.position == len(self.chars):
                raise self.unclosed(start, "[[")
            if words and words[-1].source == "=~":
                words.append(self._regular_expression())
            elif operator := self.take(_TEST_OPERATOR):
                words.append(RawWord((), self.span_from(operator.start()), operator[0]))
            elif self.at(";"):
                raise self.unexpected("close the test with ]], and put a space before that")
            else:
                words.append(self.required_word())

    def _regular_expression(self) -> RawWord:
        start = self.position
        self.parts(" \t\n()&")
        while self.at("("):
            self.is_exact = False  # in a group, bash pairs only quotes and parentheses
            self.enclosed("(", ")", is_quoted=False)
            self.parts(" \t\n()&")
        return RawWord((), self.span_from(start), "")

    def _space_after_backslash(self) -> Problem | None:
        if not _SPACE_AFTER_BACKSLASH.match(self.chars, self.position - 2):
            return None
        message = "a space after this backslash ends the command, so the next line is not part of it"
        return Problem(message, "delete everything after the backslash", self.span_from(self.position - 2))

    def _gap_after_backslash(self, end: int) -> Problem | None:
        backslash = self.chars.rfind("\\\n", max(end - 2, 0), self.position)
        if backslash < 0 or not _FLAG_AFTER_GAP.match(self.chars, backslash + 2):
            return None
        gap = "comment" if "#" in self.chars[backslash : self.position] else "blank line"
        message = f"the {gap} after this backslash ends the command, so the flags below it are not passed"
        span = self.span(backslash, backslash + 1)
        return Problem(message, f"delete the {gap}, or move it out of the command", span)

    def _assignment(self) -> Assignment | None:
        start = self.position
        if not (name := self.take(_ASSIGNED)):
            return None
        was_exact, self.is_exact = self.is_exact, False  # after `declare`, bash pairs no brackets
        index = self.enclosed("[", "]") if self.at("[") else None
        self.is_exact = was_exact and (index is None or bool(_PLAIN_SUBSCRIPT.match(self.chars, name.end())))
        if not (equals := self.take(_EQUALS)):
            self.position = start
            return None
        value = self._array() if self.at("(") else self.word_parts()
        return Assignment(name[0], index, equals[0] == "+=", value, self.span_from(start))

    def _array(self) -> list[RawWord]:
        start = self.position
        self.position += 1
        items = []
        self.skip_lines()
        while not self.at(")"):
            if self.position == len(self.chars):
                raise self.unclosed(start, "(")
            items.append(self.required_word())
            self.is_exact &= not _OPEN_SUBSCRIPT.match(items[-1].source)  # bash reads on to the `]`
            self.skip_lines()
        self.position += 1
        self.is_exact &= bool(_AT_WORD_END.match(self.chars, self.position))
        return items

    def redirect(self) -> Redirect | None:
        if PLACEHOLDER.match(self.chars, self.position) or not (match := self.take(_REDIRECT)):
            return None
        redirect = Redirect(match[1], match[2], self.required_word())
        if redirect.operator in ("<<", "<<-"):
            self.here_documents.append(redirect)
        return redirect

    def _here_document(self, redirect: Redirect) -> None:
        delimiter = re.sub(r"""['"\\]""", "", redirect.target.source)
        is_expanded = delimiter == redirect.target.source
        lines = []
        while self.position < len(self.chars):
            line = self.source[self.position : self.chars.find("\n", self.position) + 1 or len(self.chars)]
            self.position += len(line)
            if redirect.operator == "<<-":
                line = line[len(line) - len(line.chars.lstrip("\t")) :]
            if line.chars.removesuffix("\n") == delimiter:
                break
            if line.chars.startswith(delimiter) and ")" in line.chars:  # in `$(...)`, bash may stop here
                self.is_exact = False
            lines.append(line)
        body = Text.join(lines)
        if body.chars.endswith("\\\n") or not _PLAIN_DELIMITER.fullmatch(redirect.target.source):
            self.is_exact = False
        parts: Parts = (Literal(body, True),)
        if is_expanded:
            try:
                parts = type(self)(body, self.budget).parts("", is_quoted=True)
            except ShellSyntaxError:  # bash fails only this command, and only when it gets there
                parts = (Substitution(None, redirect.target.span, True),)
        redirect.target = RawWord(parts, redirect.target.span, "")

"""Shell text that was taken out of another file, and the way back to its places there."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ds_guard.config.document import Document, Span
from ds_guard.launch.command import Command, Place, Script, Word, WrittenFile


@dataclass(frozen=True)
class Excerpt:
    text: str
    origins: Sequence[int]
    """For each character, the offset in the file that it came from."""

    @classmethod
    def whole(cls, text: str) -> Excerpt:
        return cls(text, range(len(text)))

    @classmethod
    def join(cls, parts: Iterable[Excerpt]) -> Excerpt:
        parts = list(parts)
        return cls("".join(part.text for part in parts), list(chain(*(part.origins for part in parts))))

    def __getitem__(self, where: slice) -> Excerpt:
        return Excerpt(self.text[where], self.origins[where])

    def __len__(self) -> int:
        return len(self.text)

    def between(self, before: str, after: str) -> Excerpt:
        """Adds text at both ends, which is placed at the first and the last character."""
        first, last = [*self.origins[:1]] or [0], [*self.origins[-1:]] or [0]
        return Excerpt(before + self.text + after, [*first * len(before), *self.origins, *last * len(after)])

    def matches(self, pattern: re.Pattern[str], group: int | str = 0) -> Iterator[Excerpt]:
        return (self[slice(*match.span(group))] for match in pattern.finditer(self.text))

    def sub(self, pattern: re.Pattern[str], replacement: str | Callable[[re.Match[str]], str]) -> Excerpt:
        """As `re.sub`. A replacement is placed where its match starts."""
        parts, done = [], 0
        for match in pattern.finditer(self.text):
            new = replacement(match) if callable(replacement) else match.expand(replacement)
            parts += [self[done : match.start()], Excerpt(new, [self.origins[match.start()]] * len(new))]
            done = match.end()
        return Excerpt.join([*parts, self[done:]]) if parts else self


class Relocation:
    """Moves the places in `copy`, a document that holds the excerpt's text, to the file that it came from."""

    def __init__(self, excerpt: Excerpt, home: Document) -> None:
        self.copy = Document(home.name, None, excerpt.text)
        self._origins = [*excerpt.origins, excerpt.origins[-1] + 1]
        self._home = home

    def script(self, script: Script) -> Script:
        """What the excerpt itself starts and writes. Its problems are left out: nobody runs it as a file."""
        commands = [self._command(one) for one in script.commands if one.place.document is self.copy]
        cuts = [
            (self._home, cut._replace(span=self._span(cut.span)))
            for document, cut in script.cuts
            if document is self.copy
        ]
        written = [self._file(file) for file in script.written if file.place.document is self.copy]
        return Script(tuple(commands), written=tuple(written), cuts=tuple(cuts))

    def _span(self, span: Span) -> Span:
        start = self._origins[span.start]
        return Span(start, max(start, self._origins[span.end - 1] + 1) if span.end > span.start else start)

    def _place(self, place: Place) -> Place:
        return Place(self._home, self._span(place.span)) if place.document is self.copy else place

    def _word(self, word: Word) -> Word:
        return replace(word, place=self._place(word.place))

    def _file(self, file: WrittenFile) -> WrittenFile:
        if file.place.document is not self.copy:
            return file
        origins = tuple(self._origins[offset] for offset in file.origins)
        return replace(file, origins=origins, place=self._place(file.place))

    def _command(self, command: Command) -> Command:
        return replace(
            command,
            words=tuple(map(self._word, command.words)),
            place=self._place(command.place),
            environment={name: self._word(word) for name, word in command.environment.items()},
            unexported={name: self._word(word) for name, word in command.unexported.items()},
            written={path: self._file(file) for path, file in command.written.items()},
            slurm=tuple(map(self._word, command.slurm)),
        )

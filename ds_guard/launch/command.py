"""What a shell script does, as the shell reader hands it on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ds_guard.config.document import Document, Problem, Span


@dataclass(frozen=True)
class Place:
    """Where something stands, in whichever file."""

    document: Document
    span: Span


@dataclass(frozen=True)
class Word:
    """One argument, or one variable's value, after expansion."""

    text: str
    """Each part that cannot be known stays as `${NAME}`, so that equal texts name the same thing."""
    place: Place
    is_known: bool = True
    may_split: bool = False
    """It may stand for any number of arguments, flags among them, as `"$@"` does."""


@dataclass(frozen=True)
class WrittenFile:
    """A file that the script writes, as with a here-document."""

    text: str
    """With variables filled in. Each part that cannot be known stays as `${NAME}`."""
    unknown: tuple[Span, ...]
    """Where those parts stand in `text`."""
    origins: tuple[int, ...]
    """For each character of `text`, and for its end, the offset in `place.document` that it came from."""
    place: Place
    is_whole: bool = True
    """False if the script also changes the file in a way that cannot be followed, or a program fills it."""


@dataclass(frozen=True)
class Command:
    """A program that the script starts, with `env`, `nohup`, `eval`, `bash -c` and the like unwrapped.

    `srun` and its options stay in front: `srun -N2 bash -c 'cd x; a; b 1'` gives `srun -N2 a` and
    `srun -N2 b 1`, both in `x`. So do `mpirun`, `singularity exec`, `conda run` and `uv run`. What the reader
    works out itself, such as `echo`, `cd` or `mkdir`, is no command.
    """

    words: tuple[Word, ...]
    place: Place
    environment: Mapping[str, Word] = field(default_factory=dict)
    """What the script passes to the program. A variable's place covers its whole assignment."""
    unexported: Mapping[str, Word] = field(default_factory=dict)
    """What the script has set, but the program does not get."""
    directory: str | None = ""
    """Where it runs: "" where the script was started, else an absolute path or one relative to that.

    None if it cannot be known.
    """
    written: Mapping[str, WrittenFile] = field(default_factory=dict)
    """The files written so far, by their normalised path as seen from `directory`."""
    input: str = ""
    """What a here-document or a pipe gives it, as far as that is known."""
    slurm: tuple[Word, ...] = ()
    """The options of the Slurm job that it runs in: the `#SBATCH` lines, or those beside `sbatch --wrap`."""
    directory_text: str = ""
    """`directory`, or where that is None, the path with its unknown parts as `${NAME}`."""


@dataclass(frozen=True)
class Script:
    """A shell or Slurm script."""

    commands: tuple[Command, ...]
    slurm: tuple[Word, ...] = ()
    """The words of the `#SBATCH` lines that Slurm reads."""
    written: tuple[WrittenFile, ...] = ()
    """Every file that it writes, whether or not a command names it."""
    problems: tuple[tuple[Document, Problem], ...] = ()
    """Why bash or ds_guard cannot read it as it is meant, such as CRLF line ends or a limit."""
    cuts: tuple[tuple[Document, Problem], ...] = ()
    """The backslashes that fail to continue their command."""
    unfollowed: tuple[Place, ...] = ()
    """Where the reader gave up without a problem to report, as in a template or a script for zsh.

    The rest of that text is unknown, and may hold launches.
    """
    has_skipped: bool = False
    """Some of its statements do not run with the values that it has."""

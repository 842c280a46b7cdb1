"""One start of a training job, however it was written down."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ds_guard.config.document import Document
from ds_guard.config.values import UNKNOWN
from ds_guard.knowledge.frontends import Frontend
from ds_guard.launch.arguments_in_code import ArgumentsInCode
from ds_guard.launch.command import Command, Place, Word
from ds_guard.launch.own_code import OwnCode
from ds_guard.launch.python_module import Module
from ds_guard.launch.start_in_code import StartsInCode

Framework = Literal["llamafactory", "swift", "axolotl", "lightning", "trl"]
Role = Literal["config", "accelerate", "recipe", "script", "model", "dataset", "checkpoint", "hostfile"]


@dataclass(frozen=True)
class Given:
    """A flag, a variable or a recipe's key, with its value."""

    name: str
    """As the user wrote it: `--learning_rate`, `NPROC_PER_NODE` or `trainer.devices`."""
    value: Any
    """From a command: text, a list of texts, or True for a bare flag. From a recipe: as parsed.

    UNKNOWN if it cannot be known.
    """
    place: Place
    word: Word | None = None
    """The value as a command gave it, with its unknown parts."""


@dataclass(frozen=True)
class Arguments:
    """Flags or keys, by their name without leading dashes and with underscores. The last one given wins."""

    given: Mapping[str, Given] = field(default_factory=dict)
    is_complete: bool = True
    """False if more may be passed, as through `"$@"`. An absent one then need not have its default."""

    def text(self, name: str) -> str | None:
        """A single, known value as text."""
        given = self.given.get(name)
        if given is None or given.value is UNKNOWN or type(given.value) not in (str, int):
            return None
        return str(given.value)


@dataclass(frozen=True)
class NamedPath:
    """A file or directory that the launch needs."""

    role: Role
    given: Given
    path: str | None
    """Where it is, from ds_guard's working directory. None if it was not found."""
    is_missing: bool = False
    """It would be in the project, and is not. False for a hub name or a path on another machine."""
    near: str | None = None
    """What to write instead, if the name looks like a typo of one that is there."""
    elsewhere: str | None = None
    """Where else the project has a missing file or an unfound script of this name, from its root."""
    lacks_folder: bool = False
    """Not even the first folder of a missing path is there."""


class MisspeltKey(NamedTuple):
    given: Given
    meant: str


@dataclass(frozen=True)
class TrainingScript:
    """What the program's source shows, with the code of the project that it uses."""

    module: Module
    imports: frozenset[str]
    """What it imports, with each package above, and what that code uses from libraries."""
    flags: frozenset[str] | None
    """All that its parser accepts, as in `--local_rank`. None if it may accept others."""
    code: OwnCode
    frontends: frozenset[Frontend]
    """Those that it starts DeepSpeed through."""
    hands_on_config: bool
    """`deepspeed.initialize` gets the config's path, and not a dict that the script may have changed."""
    forms_groups: bool
    """It gives DeepSpeed an mpu, a mesh or a pipeline, which split a model over several ranks."""
    starts: StartsInCode
    arguments: ArgumentsInCode

    @property
    def document(self) -> Document:
        return self.module.document

    @property
    def source(self) -> str:
        """Its own code, without comments."""
        return self.module.source

    @property
    def has_own_parser(self) -> bool:
        """Trainer's arguments are whatever its code makes of the flags."""
        return self.arguments.parser == "own"


@dataclass(frozen=True)
class Launch:
    """None always means that it cannot be known, or that the launch has no such thing."""

    place: Place
    launcher: str | None
    """The program that starts the ranks: "deepspeed", "torchrun", "accelerate", "swift" and so on."""
    launcher_flags: Arguments = field(default_factory=Arguments)
    arguments: Arguments = field(default_factory=Arguments)
    """What the training program is told: its recipe's keys, dotted, and over them its flags."""
    slurm: Arguments = field(default_factory=Arguments)
    """The `#SBATCH` options and over them `srun`'s, by their long names."""
    command: Command | None = None
    """None for a recipe that is linted alone."""
    framework: Framework | None = None
    frontend: Frontend = "auto"
    world_size: int | None = None
    world_size_from: Given | None = None
    config: Document | None = None
    """The DeepSpeed config. One that stands in a script or a recipe has that file's name, text and places."""
    accelerate: Document | None = None
    accelerate_as_config: Given | None = None
    """The argument that gives the Trainer an Accelerate file in place of a config."""
    script: TrainingScript | None = None
    paths: tuple[NamedPath, ...] = ()
    model: Document | None = None
    """A local model's `config.json`."""
    preset: str | None = None
    """The built-in config that it names, such as "zero3". `config` then holds what is sure of it."""
    recipe: Document | None = None
    misspelt_keys: tuple[MisspeltKey, ...] = ()
    """The recipe's keys that are a slip away from one of the framework's."""
    uses_deepspeed: bool = True

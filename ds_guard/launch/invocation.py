"""Takes a command apart into Slurm, the launcher, the training program and its arguments."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ds_guard.knowledge.launchers import LAUNCHER_MODULES, MPI_LAUNCHERS, RELAYS, SYNTAX, TOOLS, WRAPPERS
from ds_guard.launch.command import Word
from ds_guard.launch.flags import launcher_flags, program_flags
from ds_guard.launch.launch import Arguments, Framework

_PYTHON = re.compile(r"python[\d.]*|\$\{\w*(?i:python)\w*\}")
_COMMAND_NAME = re.compile(r"[a-z][a-z0-9_-]*")
_LAUNCHER_PROGRAMS = {"deepspeed": "deepspeed", "ds": "deepspeed", "torchrun": "torchrun"}
_FRAMEWORK_PROGRAMS: dict[str, tuple[Framework, tuple[str, ...]]] = {
    "llamafactory-cli": ("llamafactory", ("train",)),
    "lmf": ("llamafactory", ("train",)),
    "swift": ("swift", ("sft", "pt", "rlhf")),
    "axolotl": ("axolotl", ("train",)),
    "trl": ("trl", ("sft", "dpo", "grpo", "kto", "reward", "rloo")),
}
_STARTERS = {*_LAUNCHER_PROGRAMS, *_FRAMEWORK_PROGRAMS, *MPI_LAUNCHERS, *WRAPPERS, "accelerate", "srun"}
FRAMEWORK_LAUNCHERS = {"llamafactory": "llamafactory-cli", "swift": "swift", "axolotl": "axolotl"}
_FRAMEWORK_ENTRIES: dict[Framework, re.Pattern[str]] = {
    "llamafactory": re.compile(r"(?:^|/)llamafactory[./]launcher(?:\.py)?$"),
    "swift": re.compile(r"(?:^|/)swift[./]cli[./](?:sft|pt|rlhf)(?:\.py)?$"),
    "axolotl": re.compile(r"(?:^|/)axolotl[./]cli[./]train(?:\.py)?$"),
}


@dataclass(frozen=True)
class Invocation:
    launcher: str | None = None
    launcher_flags: Arguments = field(default_factory=Arguments)
    srun: Arguments | None = None
    framework: Framework | None = None
    program: Word | None = None
    """The training script, or its module."""
    is_module: bool = False
    words: Sequence[Word] = ()
    """What the program is given."""


def read_invocation(words: Sequence[Word]) -> Invocation | None:
    """None for a command that cannot be a start of training."""
    found = Invocation()
    while words:
        name, rest = _basename(words[0]), words[1:]
        if name == "srun":
            flags, words = launcher_flags(rest, SYNTAX["srun"])
            found = replace(found, launcher="srun", srun=flags)
        elif name in MPI_LAUNCHERS:
            words = _from_program(rest)
            options = program_flags(rest[: len(rest) - len(words)])[0]
            found = replace(found, launcher="mpirun", launcher_flags=options)
        elif name == "uv" and [word.text for word in rest[:2]] == ["run", "-m"]:
            return _under_python(found, rest[1:])
        elif name in WRAPPERS:
            words = _from_program(rest)
            own = {word.text for word in rest[: len(rest) - len(words)]}
            if WRAPPERS[name] and WRAPPERS[name].isdisjoint(own):
                return None
        elif name in _LAUNCHER_PROGRAMS:
            return _under_launcher(found, _LAUNCHER_PROGRAMS[name], rest)
        elif name == "accelerate-launch":
            return _under_launcher(found, "accelerate", rest)
        elif name == "accelerate":
            return _under_launcher(found, name, rest[1:]) if rest and rest[0].text == "launch" else None
        elif _PYTHON.fullmatch(name) or (name.startswith("${") and rest and rest[0].text == "-m"):
            return _under_python(found, rest)
        elif name in _FRAMEWORK_PROGRAMS:
            return _under_framework(found, name, rest)
        elif name.endswith(".py"):
            return _with_program(found, words)
        elif name.startswith("${"):  # a launcher, or options, that the script chooses as it runs
            found, words = replace(found, launcher=None), _from_program(rest) or rest
        elif found.launcher == "srun" and _is_other_wrapper(name, rest):
            # A wrapper of the site's own, which may start any number of ranks.
            found, words = replace(found, launcher=None), _from_program(rest)
        else:
            return _with_program(found, words) if _is_installed_trainer(name, rest) else None
    return None


def _basename(word: Word) -> str:
    return word.text.rpartition("/")[2]


def _is_installed_trainer(name: str, arguments: Sequence[Word]) -> bool:
    """Whether a program that the linter does not know is itself given a flag for DeepSpeed."""
    if not _COMMAND_NAME.fullmatch(name) or name in TOOLS | RELAYS:
        return False
    starts_another = any(_is_starter(_basename(word)) for word in arguments)
    return not starts_another and any(word.text.startswith("--deepspeed") for word in arguments)


def _is_other_wrapper(name: str, arguments: Sequence[Word]) -> bool:
    started = _from_program(arguments)
    return name not in TOOLS | RELAYS and bool(started) and _is_starter(_basename(started[0]))


def _is_starter(name: str) -> bool:
    return name in _STARTERS or bool(_PYTHON.fullmatch(name))


def _from_program(words: Sequence[Word]) -> Sequence[Word]:
    """Passes over the options of a wrapper, whose syntax the linter does not know."""
    previous = ""
    for index, word in enumerate(words):
        name = _basename(word)
        names_a_value = previous in ("-n", "--name", "-p", "-e", "--with", "--extra", "--group", "--python")
        if name in TOOLS and not names_a_value:
            return ()
        if (_is_starter(name) or name.endswith(".py")) and not names_a_value:
            return words[index:]
        previous = word.text
    return ()


def _under_python(found: Invocation, words: Sequence[Word]) -> Invocation | None:
    while words and words[0].text.startswith("-") and words[0].text != "-m":
        if words[0].text in ("-c", "-"):
            return None
        words = words[2 if words[0].text in ("-W", "-X") else 1 :]
    if len(words) < 2 or words[0].text != "-m":
        return _with_program(found, words)
    module = words[1].text
    if module in LAUNCHER_MODULES and found.launcher not in SYNTAX.keys() - {"srun"}:
        return _under_launcher(found, LAUNCHER_MODULES[module], words[2:])
    if module in TOOLS or (module.startswith("axolotl.cli.") and module != "axolotl.cli.train"):
        return None
    if module == "llamafactory.cli":
        return _under_framework(found, "llamafactory-cli", words[2:])
    return _with_program(found, words[1:], is_module=True)


def _under_launcher(found: Invocation, launcher: str, words: Sequence[Word]) -> Invocation | None:
    flags, rest = launcher_flags(words, SYNTAX[launcher])
    if not {"help", "version"}.isdisjoint(flags.given) or not words:
        return None
    found = replace(found, launcher=launcher, launcher_flags=flags)
    if "no_python" in flags.given and rest and _PYTHON.fullmatch(_basename(rest[0])):
        return _under_python(found, rest[1:])
    is_module = "module" in flags.given
    # `ds-guard`'s runner takes the training script as its first argument.
    if is_module and len(rest) > 1 and rest[0].text == "ds_guard.run":
        return _under_python(found, rest[1:])
    return _with_program(found, rest, is_module) or found


def _under_framework(found: Invocation, name: str, words: Sequence[Word]) -> Invocation | None:
    framework, trains = _FRAMEWORK_PROGRAMS[name]
    if not words or words[0].text not in trains:
        return None
    words, flags = words[1:], Arguments()
    texts = [word.text for word in words]
    if framework == "axolotl" and "--" in texts:  # what follows goes to accelerate or torchrun
        flags = program_flags(words[texts.index("--") + 1 :])[0]
        words = words[: texts.index("--")]
    launcher = FRAMEWORK_LAUNCHERS.get(framework, framework)
    return replace(found, launcher=launcher, launcher_flags=flags, framework=framework, words=words)


def _with_program(found: Invocation, words: Sequence[Word], is_module: bool = False) -> Invocation | None:
    if not words:
        return None
    texts = [word.text for word in words]
    if "--help" in texts:
        return None
    started = words[texts.index("--") + 1 :] if "--" in texts and found.launcher is None else ()
    if started and _is_starter(_basename(started[0])):  # a program that submits the command after `--`
        inner = read_invocation(started)  # the program may add options of its own
        return inner and replace(inner, launcher_flags=replace(inner.launcher_flags, is_complete=False))
    framework = next(
        (name for name, entry in _FRAMEWORK_ENTRIES.items() if entry.search(words[0].text)), None
    )
    return replace(found, program=words[0], is_module=is_module, framework=framework, words=words[1:])

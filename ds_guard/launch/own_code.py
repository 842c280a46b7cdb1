"""What a project's own Python code does with a DeepSpeed config."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from ds_guard.config.document import KeyPath
from ds_guard.knowledge.frontends import STARTED_BY, TRAINER_LIBRARIES, Frontend, frontends_using
from ds_guard.launch.python_module import Keys, Uses, dotted_name, fields_of, last_name
from ds_guard.launch.python_project import Piece

# The leading parameters of `deepspeed.initialize`.
_PARAMETERS = ("args", "model", "optimizer", "model_parameters", "training_data", "lr_scheduler")
_LOADER = re.compile(
    r"(?i:(?:json|yaml|conf).*(?:load|read)|(?:load|read).*(?:json|yaml|conf))|DeepSpeedConfig"
)
_ADAPTER = re.compile(r"lora|peft|adapter", re.IGNORECASE)
_HAS_NO_WEIGHTS = re.compile(r"tok|processor|config|extractor", re.IGNORECASE)
_SUBSTITUTES = ("replace", "sub", "substitute", "safe_substitute", "render", "expandvars")
# How code that does each thing to a key must look. Only such files are parsed.
_READS = r"""KEY["']\s*[\]),]"""
_REMOVES = r"""pop\(\s*["']KEY["']|del [^\n]*KEY["']"""
_SETS = r"""KEY["']\s*(?:\][\s\w:,"'[\]]*[-+*/|]?=(?!=)|:)|setdefault\(\s*["']KEY|update\([^()]*KEY="""
_SETS_ATTRIBUTE = r"|\.KEY ="
_INITIALIZE = ("deepspeed", "initialize")
# Code that uses a front end holds all the words of one of its entries.
_WORDS = {
    "deepspeed": [_INITIALIZE],
    "transformers": [("Trainer", library) for library in TRAINER_LIBRARIES],
    "accelerate": [("Accelerator", "accelerate")],
    "lightning": [("lightning", "Trainer")],
}


class OwnCode:
    """`pieces_with` yields at least the code that holds all the words and patterns that it is given.

    `is_launched` is False for a whole project, any part of which may have nothing to do with a given config.
    """

    def __init__(self, pieces_with: Callable[..., Iterable[Piece]], is_launched: bool = False) -> None:
        self.is_launched = is_launched
        self._pieces_with = pieces_with

    @cached_property
    def frontends(self) -> frozenset[Frontend]:
        """Those that the code uses. Empty if it shows none, so that any may run the config."""
        return frozenset(frontend for frontend in STARTED_BY if any(self._pieces_using(frontend)))

    def _pieces_using(self, frontend: Frontend) -> Iterator[Piece]:
        pieces = (piece for words in _WORDS[frontend] for piece in self._pieces_with(*words))
        return (piece for piece in pieces if frontend in frontends_using(piece.outside))

    @cached_property
    def is_at_hand(self) -> bool:
        """Whether there is code for a model, so that what it lacks says something."""
        return bool(self.frontends) or self.mentions("import torch") or self.mentions("from transformers")

    @cached_property
    def enables_checkpointing(self) -> bool:
        return self.uses("gradient_checkpointing_enable") or self.gives_keyword("gradient_checkpointing")

    @cached_property
    def always_makes_an_adapter(self) -> bool:
        """Whether each piece that uses a Trainer makes a PEFT adapter, and no branch speaks of one."""
        pieces = list(self._pieces_using("transformers"))
        return bool(pieces) and all(map(_always_makes_an_adapter, pieces))

    @cached_property
    def saves_a_pretrained_model(self) -> bool:
        calls = (call.func for piece in self._pieces_with("save_pretrained") for call in piece.uses.calls)
        owners = (
            one.value for one in calls if isinstance(one, ast.Attribute) and one.attr == "save_pretrained"
        )
        return not all(_HAS_NO_WEIGHTS.search(last_name(owner)) for owner in owners)

    def sets_variable(self, name: str) -> bool:
        """Return whether it gives this variable of its environment a fixed value, whatever it held."""
        return any(name in piece.uses.fixed_variables for piece in self._pieces_with(name))

    def reads(self, path: KeyPath) -> bool:
        return any(_names(keys, path) for uses in self._uses_of_key(path, _READS) for keys in uses.read_keys)

    def removes(self, path: KeyPath) -> bool:
        found = self._uses_of_key(path, _REMOVES)
        return any(_names(keys, path) for uses in found for _, keys in uses.removals)

    def changes(self, path: KeyPath) -> bool:
        """Return whether it sets this key of a config, or removes a block that holds it."""
        blocks = [path[:length] for length in range(1, len(path))]
        return self.sets(path) or any(
            _names(keys, block)
            for block in blocks
            for piece in self._pieces_with("deepspeed", *_spelt(block, _REMOVES))
            for keys in piece.uses.keys_removed_from_configs
        )

    def sets(self, path: KeyPath) -> bool:
        """Return whether it assigns to this key of a config, or to a block that holds it."""
        blocks = [path[:length] for length in range(len(path), 0, -1)]
        return any(
            _names(keys, block)
            for block in blocks
            for uses in self._uses_of_key(block, _SETS + _SETS_ATTRIBUTE * (len(block) > 1))
            for keys in uses.set_keys
        )

    def _uses_of_key(self, path: KeyPath, spelling: str) -> Iterator[Uses]:
        pieces = self._pieces_with(*_spelt(path, spelling))
        return (piece.uses for piece in pieces if self.is_launched or _loads_files(piece))

    def merges_with(self, key: str) -> bool:
        """Return whether code that loads a file also writes out a config with this key."""
        return any(key in piece.uses.config_keys and _loads_files(piece) for piece in self._pieces_with(key))

    def fills(self, file_name: str) -> bool:
        """Return whether code that names a file also substitutes text."""
        calls = (call for piece in self._pieces_with(file_name) for call in piece.uses.calls)
        return any(last_name(call.func) in _SUBSTITUTES for call in calls)

    def uses(self, name: str) -> bool:
        """Return whether it refers to a function, a class or a method of this name."""
        return any(
            any(name in used.split(".") for used in piece.uses.names)
            or any(last_name(call.func) == name for call in piece.uses.calls)
            for piece in self._pieces_with(name)
        )

    def uses_from(self, package: str, name: str) -> bool:
        """Return whether it refers to a library's class or function, and not just to one of that name."""
        return any(
            used.startswith(f"{package}.") and name in used.split(".")
            for piece in self._pieces_with(name)
            for used in piece.outside
        )

    def mentions(self, text: str) -> bool:
        return any(text in piece.module.document.text for piece in self._pieces_with(text))

    def gives_keyword(self, name: str) -> bool:
        """Return whether any call is given this keyword, or any dict this key."""
        return self.sets((name,)) or any(
            keyword.arg == name
            for piece in self._pieces_with(name)
            for call in piece.uses.calls
            for keyword in call.keywords
        )

    def declares(self, name: str) -> bool:
        """Return whether a class has an annotated field of this name, as a dataclass of arguments does."""
        classes = (node for piece in self._pieces_with(name) for node in piece.uses.classes)
        return any(name in fields_of(node) for node in classes)

    def passes(self, parameter: str) -> bool:
        """Return whether `deepspeed.initialize` is given this parameter. "**" stands for any."""
        calls = initialize_arguments(self._pieces_with(*_INITIALIZE))
        return any(parameter in arguments for arguments in calls)


class TrainerCode(OwnCode):
    """Stands for code that is not at hand, and is known to use the Trainer, as LLaMA-Factory's does."""

    def __init__(self) -> None:
        super().__init__(lambda *words: (), is_launched=True)
        self.frontends = frozenset({"transformers"})


def initialize_arguments(pieces: Iterable[Piece]) -> Iterator[dict[str, ast.expr]]:
    """Yield the arguments of each call of `deepspeed.initialize` that are not None, by name or as "**"."""
    for piece in pieces:
        for call in piece.uses.calls if "deepspeed.initialize" in piece.outside else ():
            if "deepspeed.initialize" in piece.module.qualified(dotted_name(call.func)):
                given = dict(zip(_PARAMETERS, call.args, strict=False))
                given |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
                yield {name: value for name, value in given.items() if not _is_none(value)}


def _spelt(path: KeyPath, spelling: str) -> tuple[str, re.Pattern[bytes]]:
    """Return a key's name, and the pattern of code that does a certain thing to it."""
    key = str(path[-1])
    return key, re.compile(spelling.replace("KEY", re.escape(key)).encode(errors="replace"))


def _always_makes_an_adapter(piece: Piece) -> bool:
    makes_one = any(last_name(call.func) in ("LoraConfig", "get_peft_model") for call in piece.uses.calls)
    in_branches = (last_name(node) for branch in piece.uses.branches for node in ast.walk(branch))
    return makes_one and not any(map(_ADAPTER.search, in_branches))


def _loads_files(piece: Piece) -> bool:
    """Code that loads no JSON or YAML can only be at work on a config of its own."""
    return any(_LOADER.search(name) for name in (*piece.outside, *piece.uses.names))


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _names(keys: Keys, path: KeyPath) -> bool:
    """A block may be held in a variable, so the keys need only be the end of the path."""
    return path[-len(keys) :] == keys

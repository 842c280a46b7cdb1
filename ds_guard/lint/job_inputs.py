"""What a launch and its files say, before the front end fills the config in."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from ds_guard.config.document import Document
from ds_guard.config.schema import Release
from ds_guard.config.values import ABSENT, UNKNOWN, as_bool, as_float, as_int
from ds_guard.knowledge.frontends import TRANSFORMERS
from ds_guard.knowledge.launchers import OTHER_ACCELERATE_MODES
from ds_guard.knowledge.versions import Versions
from ds_guard.launch import accelerate_file
from ds_guard.launch.command import Place
from ds_guard.launch.launch import Arguments, Given, Launch
from ds_guard.launch.trainer_arguments import Convert, TrainerArguments, Value, as_text, read
from ds_guard.lint.options import LintOptions, possible_frontends
from ds_guard.lint.run import dotted

# The options of `accelerate launch` that stand for a key of the config, with their types and defaults.
ACCELERATE_OPTIONS = {
    "zero_optimization.stage": ("zero_stage", as_int, 2),
    "zero_optimization.offload_optimizer.device": ("offload_optimizer_device", as_text, "none"),
    "zero_optimization.offload_param.device": ("offload_param_device", as_text, "none"),
    "zero_optimization.stage3_gather_16bit_weights_on_model_save": ("zero3_save_16bit_model", as_bool, False),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", as_int, "auto"),
    "gradient_clipping": ("gradient_clipping", as_float, "auto"),
}


def key_in(document: Document | None, *path: str | int) -> Given | None:
    """A key of a parsed file, placed at its value or, for a block, at its name."""
    if document is None or path not in document.entries:
        return None
    value = document.data
    for part in path:
        value = value[part]
    entry = document.entries[path]
    span = entry.key if entry.key and isinstance(value, dict) else entry.value
    return Given(dotted(path), value, Place(document, span))


class JobInputs:
    def __init__(self, launch: Launch, options: LintOptions, release: Release) -> None:
        """`options` already holds the launch's front end and world size."""
        self.launch = launch
        self.options = options
        self.release = release
        self.frontends = possible_frontends(options)
        self.is_trainer = self.frontends == TRANSFORMERS
        self.trainer = TrainerArguments(launch)
        self.world_size = Value(options.world_size or UNKNOWN, launch.world_size_from)

    def argument(self, name: str, convert: Convert, default: Any = UNKNOWN) -> Value:
        return read(self.launch.arguments, name, convert, default)

    def option(self, name: str, convert: Convert, default: Any = UNKNOWN) -> Value:
        """A flag of the launcher."""
        return read(self.launch.launcher_flags, name, convert, default)

    def variable(self, name: str) -> Given | None:
        """A variable that the script passes to the launcher."""
        word = self.launch.command.environment.get(name) if self.launch.command else None
        return Given(name, word.text if word.is_known else UNKNOWN, word.place) if word else None

    def pinned(self, package: str) -> Versions:
        """Return the releases of a package that the project's requirements allow."""
        return self.release.packages.get(package, Versions())

    def pins_before(self, package: str, version: str) -> bool:
        return Versions.parse(f"<{version}").covers(self.pinned(package))

    def pins_since(self, package: str, version: str) -> bool:
        return Versions.parse(f">={version}").covers(self.pinned(package))

    @cached_property
    def visible_devices(self) -> Value:
        """The ids in CUDA_VISIBLE_DEVICES. Unknown if the training script sets it anew."""
        given, script = self.variable("CUDA_VISIBLE_DEVICES"), self.launch.script
        if given is None or not given.value or (script and script.code.sets_variable(given.name)):
            return Value(given=given)
        return Value([device.strip() for device in given.value.split(",") if device.strip()], given)

    def accelerate_option(self, name: str, convert: Convert, default: Any) -> Value:
        """A flag of `accelerate launch`, or else the same key in its file."""
        launch = self.launch
        if launch.launcher != "accelerate" and launch.accelerate is None:
            return Value(default)
        if (flag := self.option(name, convert)).given:
            return flag
        given = key_in(launch.accelerate, "deepspeed_config", name) or key_in(launch.accelerate, name)
        if given and given.value == "auto" and any(name == own for own, _, _ in ACCELERATE_OPTIONS.values()):
            return Value("auto", given)
        # Without a file of the launch's own, Accelerate reads one from the user's home.
        is_complete = launch.accelerate is not None and launch.launcher_flags.is_complete
        return read(Arguments({name: given} if given else {}, is_complete), name, convert, default)

    @property
    def trainer_reads_config(self) -> bool:
        """The Trainer is given the config itself, and not through `accelerate launch`."""
        return "deepspeed" in self.launch.arguments.given

    @cached_property
    def is_inline(self) -> bool:
        """Accelerate builds the config from its own options."""
        launch = self.launch
        if launch.config or self.trainer_reads_config or any(path.role == "config" for path in launch.paths):
            return False
        if launch.launcher == "accelerate" and "use_deepspeed" in launch.launcher_flags.given:
            return True
        if not launch.launcher_flags.given.keys().isdisjoint(OTHER_ACCELERATE_MODES):
            return False
        return launch.accelerate is not None and bool(accelerate_file.deepspeed_block(launch.accelerate))

    @property
    def uses_deepspeed(self) -> bool:
        given = self.launch.arguments.given.get("deepspeed")
        is_named = given is not None and bool(given.value)
        return self.launch.config is not None or self.is_inline or is_named

    @cached_property
    def config(self) -> Document:
        """The launch's own, or what Accelerate builds. Its data is None if it cannot be known."""
        if self.launch.config or not self.is_inline:
            return self.launch.config or Document("", None)
        data: dict[str, Any] = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
        for key in ACCELERATE_OPTIONS:
            *parents, name = key.split(".")
            block = data
            for parent in parents:
                block = block.setdefault(parent, {})
            block[name] = "auto"
        return Document("", data)

    @property
    def has_config(self) -> bool:
        return isinstance(self.config.data, dict)

    def written(self, key: str) -> Any:
        value = self.config.data
        if not self.has_config:
            return UNKNOWN
        for part in key.split("."):
            if value is UNKNOWN:
                break
            value = value.get(part, ABSENT) if isinstance(value, dict) else ABSENT
        return value

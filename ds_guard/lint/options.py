"""What the caller knows about a run that its config does not say."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ds_guard.knowledge.frontends import AUTO, HUGGING_FACE, Frontend
from ds_guard.knowledge.versions import Versions

if TYPE_CHECKING:
    from ds_guard.launch.own_code import OwnCode


@dataclass(frozen=True)
class LintOptions:
    world_size: int | None = None
    frontend: Frontend = "auto"
    deepspeed_version: str | None = None
    select: tuple[str, ...] = ()
    """Report only these rules. A selected advice rule is shown without `advice`."""
    ignore: tuple[str, ...] = ()
    advice: bool = False
    launched_by_accelerate: bool = False
    """An Accelerate file names this config, which rules plain DeepSpeed out."""
    gpu_memory: float | None = None
    host_memory: float | None = None
    """In GiB, for one GPU and for one node."""
    requirements: tuple[tuple[str, Versions], ...] = ()
    """The releases of each package that the job may run on: the project's pins, or what is installed."""
    pins_a_revision: bool = False
    """The project installs DeepSpeed from a commit or a fork's tag, which may behave like any release."""
    inherited: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The variables that the launch starts with, where they are known."""
    is_example: bool = False
    """The launch stands in a page. It gives at most warnings, and is no ground to change a file."""
    asks_for_fp16: bool | None = None
    """Whether the config's launch, or else one of the project's, does. None without launches."""
    own_code: OwnCode | None = field(default=None, compare=False)
    """The code that hands the config on, which may read or set keys itself."""
    is_template: Callable[[str], bool] | None = field(default=None, compare=False)
    """Tells by a placeholder whether the project fills the config in."""


def possible_frontends(options: LintOptions) -> frozenset[str]:
    """Return the front ends that may hand the config to DeepSpeed."""
    if options.launched_by_accelerate and options.frontend not in HUGGING_FACE:
        return HUGGING_FACE  # `accelerate launch` also starts Trainer scripts
    return AUTO if options.frontend == "auto" else frozenset({options.frontend})

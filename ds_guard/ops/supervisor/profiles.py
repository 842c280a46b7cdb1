"""Recovery profiles: what changes on a restart, so that the run does not repeat its failure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ds_guard.liveness.plan import Plan, with_overlay
from ds_guard.ops.supervisor.diagnosis import HALF_PRECISION_NAMES, Diagnosis

Config = dict[str, Any]
Linter = Callable[[Config], list[str]]
"""Gives the errors in a config."""

LEARNING_RATE_FACTOR = 0.5
BAD_STEPS_TO_PASS = 1000


class NotApplicableError(Exception):
    """The profile would change nothing in this run, or would break it."""


def _clip(config: Config) -> tuple[Config, str]:
    current = config.get("gradient_clipping")
    limit = current / 2 if isinstance(current, int | float) and current > 0 else 0.5
    return {"gradient_clipping": limit}, f"gradients are clipped at {limit:g}"


def _lower_lr(_config: Config) -> tuple[Config, str]:
    return {}, f"the learning rate is multiplied by {LEARNING_RATE_FACTOR}"


def _bf16(config: Config) -> tuple[Config, str]:
    autocast = _block(config, "torch_autocast")
    overlay: Config
    if _block(config, "fp16").get("enabled"):
        overlay = {"fp16": {"enabled": False}, "bf16": {"enabled": True}}
        if "bfloat16" in config:  # the block's older name
            overlay["bfloat16"] = {"enabled": True}
    elif autocast.get("enabled") and autocast.get("dtype") in HALF_PRECISION_NAMES:
        overlay = {"torch_autocast": {"dtype": "bfloat16"}}
    else:
        raise NotApplicableError("the run is not in fp16")
    if _block(config, "data_types").get("grad_accum_dtype") in HALF_PRECISION_NAMES:
        overlay["data_types"] = {"grad_accum_dtype": "bf16"}
    if config.get("communication_data_type") in HALF_PRECISION_NAMES:
        overlay["communication_data_type"] = "bf16"
    return overlay, "bf16 replaces fp16"


def _reset_optimizer(config: Config) -> tuple[Config, str]:
    if _block(_block(config, "zero_optimization"), "offload_optimizer").get("device") == "nvme":
        raise NotApplicableError("the optimizer's state is on NVMe")
    return {}, "the optimizer's state is reset; weights and step are kept"


def _quarantine(_config: Config) -> tuple[Config, str]:
    return {}, "examples that cause a fault are left out from then on"


def _skip_data(_config: Config) -> tuple[Config, str]:
    return {}, f"up to {BAD_STEPS_TO_PASS:,} bad steps are skipped while the data are at fault"


PROFILES = {
    "quarantine": _quarantine,
    "skip-data": _skip_data,
    "clip": _clip,
    "lower-lr": _lower_lr,
    "bf16": _bf16,
    "reset-optimizer": _reset_optimizer,
}


@dataclass
class Recovery:
    """Profiles add up: each stays in force when the next is tried."""

    untried: list[str]
    lint: Linter
    in_force: dict[str, Config] = field(default_factory=dict)

    @property
    def overlay(self) -> Config:
        merged: Config = {}
        for overlay in self.in_force.values():
            merged = with_overlay(merged, overlay)
        return merged

    def applied_to(self, plan: Plan) -> Plan:
        changes = {
            "overlay": self.overlay,
            "learning_rate_factor": LEARNING_RATE_FACTOR if "lower-lr" in self.in_force else 1.0,
            "reset_optimizer": "reset-optimizer" in self.in_force,
            "quarantine": "quarantine" in self.in_force,
            "bad_steps_to_pass": BAD_STEPS_TO_PASS * ("skip-data" in self.in_force),
        }
        return plan.model_copy(update=changes)

    def advance(self, config: Config | None, diagnosis: Diagnosis) -> list[str]:
        """Put the next profile that suits both in force. Returns what to tell the user."""
        if config is None and self.untried:
            return ["no recovery profile can apply: ds_guard has recorded no config in the run directory"]
        notes, fitting = [], diagnosis.ordered(self.untried)
        if self.untried and not fitting:
            return [f"{diagnosis.why}, which {' or '.join(self.untried)} cannot help"]
        for name in fitting if config is not None else ():
            assert config is not None
            self.untried.remove(name)
            try:
                overlay, effect = PROFILES[name](config)
                self._check(config, overlay)
            except NotApplicableError as reason:
                notes.append(f"profile {name} is passed over: {reason}")
            else:
                self.in_force[name] = overlay
                return [*notes, f"profile {name}: {effect}, because {diagnosis.why}"]
        return notes

    def carry_over(self, names: Sequence[str], overlay: Config) -> None:
        """Keep the profiles of an interrupted supervisor, whose checkpoints were made under them."""
        for name in [name for name in names if name in self.untried]:
            self.untried.remove(name)
            self.in_force[name] = {key: value for key, value in overlay.items() if _owner(key) == name}

    def _check(self, config: Config, overlay: Config) -> None:
        before = self.lint(config) if overlay else []
        for error in self.lint(with_overlay(config, overlay)) if overlay else []:
            if error not in before:
                raise NotApplicableError(error)


def _owner(key: str) -> str:
    return "clip" if key == "gradient_clipping" else "bf16"


def _block(config: Config, name: str) -> Config:
    block = config.get(name)
    return block if isinstance(block, dict) else {}

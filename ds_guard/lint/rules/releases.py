"""What differs between DeepSpeed releases: known bugs, changed defaults, coming removals."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import pairwise
from typing import Any

from ds_guard.config.document import KeyPath
from ds_guard.config.schema import history, known_releases, lifetime
from ds_guard.config.values import UNKNOWN, show
from ds_guard.knowledge.accelerate_config import SETTING_BEHIND
from ds_guard.knowledge.conflicts import CONSEQUENCES, Match, find_conflicts
from ds_guard.launch import accelerate_file as accelerate
from ds_guard.lint.derived.built import built_by_accelerate
from ds_guard.lint.derived.triggers import CONFIG_TRIGGERS, config_triggers, is_about_config, releases_of
from ds_guard.lint.finding import Finding
from ds_guard.lint.reviews import usage
from ds_guard.lint.rule import Reports, advice, rule, warning
from ds_guard.lint.rules.examples import config, on_release, zero
from ds_guard.lint.run import Run

_SET_AT_LAUNCH = frozenset({"fp16", "bf16", "accumulation_steps", "ranks"})
_DEFAULTS_THAT_MATTER = (
    "gradient_clipping",
    "zero_optimization.offload_optimizer.pin_memory",
    "zero_optimization.offload_param.pin_memory",
    "bf16.check_grad_overflow",
)


@rule(
    "warning",
    config(fp16={"enabled": True}),
    zero(1) | {"fp16": {"enabled": True}},
    reviews=[usage.named_for_inference],
)
def upstream_bug(run: Run) -> Reports:
    """This release of DeepSpeed trains this config wrongly, without a word.

    From 0.18.3 on, fp16 without ZeRO never scales the loss but still unscales. Earlier releases lose
    micro-batches in ZeRO-2, never clear bf16 gradients without ZeRO, or spoil the fp32 gradients of a bf16
    model, and with hpZ they resume from stale weights. The finding names the release that fixes the bug.
    Settings inside an Accelerate file are checked too. It is only advice where fp16 is "auto", where the bug
    needs a value that the config does not hold, or where few training loops meet it.
    """
    for match in _active_bugs(run):
        yield _bug_finding(run, match, [run.at(key) for key in _keys_of(match)])


def _active_bugs(run: Run) -> Iterator[Match]:
    """Yield the bugs of the run's release that its config meets, or may meet once it is filled in."""
    settings = config_triggers(run)
    if settings["offload_optimizer"] is UNKNOWN:
        settings["offload_optimizer"] = "none"  # Accelerate's default
    for match in find_conflicts(releases_of(run), settings) if run.trains else ():
        if is_about_config(match.conflict) and _SET_AT_LAUNCH.issuperset(match.open_settings):
            yield match


def _keys_of(match: Match) -> list[str]:
    return [CONFIG_TRIGGERS[name] for name in match.conflict.when if CONFIG_TRIGGERS[name]]


def _bug_finding(run: Run, match: Match, paths: list[KeyPath]) -> Finding:
    conflict = match.conflict
    open_keys = [CONFIG_TRIGGERS[name] for name in match.open_settings if CONFIG_TRIGGERS[name]]
    # Templates leave fp16 on "auto" beside the bf16 that nearly every run picks.
    is_unlikely = any(key == "fp16.enabled" or not run.has(key) for key in open_keys)
    # In `initialize` the release is the installed one, and the message is logged once.
    report = advice if is_unlikely or (conflict.is_rare and not run.caller) else warning
    label = CONSEQUENCES[conflict.effect]
    return report(paths[0], match.message, conflict.remedy, label=label, also=paths[1] if paths[1:] else None)


def bugs_in_accelerate_file(run: Run) -> Reports:
    """Report `upstream-bug` for the config that Accelerate builds from a file that names none."""
    block = accelerate.deepspeed_block(run.document)
    if not block or accelerate.named_file(run.document) is not None:
        return
    paths: dict[str, KeyPath] = {
        name: ("deepspeed_config", name) for name in block if name in SETTING_BEHIND.values()
    }
    if "mixed_precision" in run.data:
        paths.setdefault("mixed_precision", ("mixed_precision",))
    settings: Mapping[str, Any] = {name: run.written(path) for name, path in paths.items()}
    built = built_by_accelerate(settings, run.release)
    for match in _active_bugs(built):
        if given := [paths[name] for key in _keys_of(match) if (name := SETTING_BEHIND.get(key)) in paths]:
            yield _bug_finding(built, match, given)


@cache
def _default_change(name: str) -> tuple[str, Any, Any]:
    """The last release that changed a default, with the old and the new value."""
    specs = [(version, spec) for version, spec in history("keys", name).items() if spec]
    steps = [
        (version, old.get("default"), new.get("default")) for (_, old), (version, new) in pairwise(specs)
    ]
    return [step for step in steps if step[1] != step[2]][-1]


@rule("advice", config(), config(gradient_clipping=1.0))
def changed_default(run: Run) -> Reports:
    """An absent key whose default differs between releases, so that an upgrade changes the run."""
    for name in _DEFAULTS_THAT_MATTER:
        block = name.rpartition(".")[0]
        is_used = (
            not block or run.value(f"{block}.device") in ("cpu", "nvme") or run.value(f"{block}.enabled")
        )
        is_used = is_used and (block != "bf16" or run.stage in (1, 2))
        if is_used and name in run.release.keys and not run.has(name):
            version, old, new = _default_change(name)
            path, now = run.at(name), run.value(name)
            message = (
                f"{path[-1]} is absent, and its default changed in {version} from {show(old)} to {show(new)}"
            )
            yield advice(path, message, f"write the value that you mean; {run.release.name} uses {show(now)}")


@rule("advice", config(sparse_gradients=False), config(), options=on_release("0.18.9"))
def removed_later(run: Run) -> Reports:
    """A key or an optimizer that works in this release, and is gone from a later one."""
    if run.release.since(known_releases()[-1]):
        return
    for setting in run.written_settings:
        removed = lifetime("keys", setting.key.path)[1]
        if removed and removed != lifetime("keys", setting.key.path.rpartition(".")[0])[1]:
            message = f"{setting.path[-1]} is removed in DeepSpeed {removed}"
            yield advice(setting.path, message, "delete it before you upgrade", on_key=True)
    if isinstance(name := run.optimizer_type, str) and (removed := lifetime("optimizers", name.lower())[1]):
        yield advice(
            ("optimizer", "type"),
            f"{name} is removed in DeepSpeed {removed}",
            "replace it before you upgrade",
        )

"""Keys that DeepSpeed does not read, or no longer wants."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ds_guard.config import changes, fp16
from ds_guard.config.document import KeyPath
from ds_guard.config.schema import history, lifetime
from ds_guard.config.values import ABSENT, INVALID, show
from ds_guard.knowledge.frontends import PLAIN
from ds_guard.knowledge.versions import Versions
from ds_guard.lint.finding import Finding, Fix, MoveKey, RemoveKey, SetValue
from ds_guard.lint.key_search import (
    did_you_mean,
    guess,
    happens_anyway,
    homes,
    is_named_as_comment,
    is_switched_off,
)
from ds_guard.lint.reviews import keys
from ds_guard.lint.rule import Reports, advice, error, move, remove, rule, warning
from ds_guard.lint.rules.examples import BF16, SAVES, config, on_release, zero
from ds_guard.lint.run import Run, Setting, Stray, dotted, is_auto
from ds_guard.lint.spelling import is_typo, nearest

_RENAMED = {
    "aio.thread_count": "intra_op_parallelism",
    "seq_parallel_comm_data_type": "seq_parallel_communication_data_type",
}
_INSTEAD = {
    "amp": 'use "bf16", "fp16" or "torch_autocast"',
    "curriculum_learning": "use data_efficiency.data_sampling.curriculum_learning",
    "low_precision": "use quantization.torchao",
    "elasticity": "set the batch sizes directly",
}
# Options of torch's DistributedDataParallel, which DeepSpeed does without.
_NEEDLESS = ("find_unused_parameters", "ddp_find_unused_parameters")
_BEFORE_PYDANTIC = Versions.parse(f"<{changes.ZERO_IS_PYDANTIC}")
_OFFLOAD_FLAGS = ("cpu_offload", "cpu_offload_param")


def _full_name(stray: Stray) -> str:
    return f"{stray.parent.path}.{stray.path[-1]}".removeprefix(".")


def _unread(
    run: Run, stray: Stray, message: str, help: str, fix: Fix | None, is_harmless: bool = False
) -> Finding:
    """Report a key that DeepSpeed refuses or ignores, as its block decides.

    `is_harmless` says that the run is the same whether the key is read or ignored.
    """
    name = str(stray.path[-1])
    if run.release.is_newer_than_data and not is_typo(name, stray.parent.members):
        message += f" (DeepSpeed {run.release.name} is newer than ds_guard's data, and may know it)"
        return warning(stray.path, message, help, on_key=True)
    if (
        _BEFORE_PYDANTIC.covers(run.release.packages.get("deepspeed", Versions()))
        and stray.parent.block == "strict"
    ):
        label = f"the pinned release may read it; DeepSpeed refuses it from {changes.ZERO_IS_PYDANTIC} on"
        return advice(stray.path, message, help, on_key=True, label=label)
    # Pydantic blocks refuse unknown keys, except those that their constructor takes away first.
    if stray.parent.block == "strict" and not is_auto(stray.written) and name != "strict":
        return error("config", stray.path, message, help, on_key=True, fix=fix)
    if fix and any(isinstance(edit, MoveKey) for edit in fix.edits):
        fix = replace(fix, safe=False)  # the run works without the setting, and would get it
    is_unused = stray.parent.path == "aio" and "nvme" not in (run.offload("param"), run.offload("optimizer"))
    report = advice if is_harmless or (is_unused and not is_typo(name, stray.parent.members)) else warning
    return report(stray.path, message, help, on_key=True, fix=fix, label="DeepSpeed silently ignores it")


def _never_read(run: Run) -> Iterator[Stray]:
    """The stray keys that no release reads, comments and the guard's own block aside."""
    for stray in run.strays.values():
        name = str(stray.path[-1])
        is_comment = is_named_as_comment(name) and stray.parent.block != "strict"
        is_ours = stray.path in (("$schema",), ("ds_guard",))
        is_known = name in stray.parent.members or any(lifetime("keys", _full_name(stray)))
        if not (is_comment or is_ours or is_known or stray.parent.name == "params"):
            yield stray


def _is_loss_scale_in_bf16(stray: Stray) -> bool:
    return stray.parent.path == "bf16" and stray.path[-1] in fp16.DEFAULTS


@rule(
    "error",
    zero(2, overlap_com=True),
    zero(2, overlap_comm=True),
    reviews=[keys.code_reads_it, keys.is_for_an_unused_block, keys.changes_no_training],
)
def unknown_key(run: Run) -> Reports:
    """A key that DeepSpeed does not know, often a misspelling.

    Blocks such as `zero_optimization` and `fp16` refuse it, which is an error. The top level and blocks such
    as `aio` ignore it, so the run goes on without the setting, which is a warning. Where keys are ignored,
    those that start with `_`, `#` or `//` count as comments. An ignored key that is no typo is advice if
    it asks for what happens anyway, as false does.

    Before 0.17.1, `fp16` and `bf16` ignore unknown keys too. One that is no slip for a real key, such as
    Apex's `opt_level`, is then advice.
    """
    strays = list(_never_read(run))
    yield from _loss_scaling_in_bf16(run, [stray for stray in strays if _is_loss_scale_in_bf16(stray)])
    for stray in strays:
        name, block = str(stray.path[-1]), stray.path[:-1]
        if not _is_loss_scale_in_bf16(stray) and not homes(run, name, block):
            paths, is_sure = guess(run, stray)
            if stray.parent.block == "open" and not (paths and paths[0][:-1] == block):
                continue
            help = did_you_mean(stray, paths) if paths else "delete it"
            if block[-1:] == (name,) and isinstance(stray.written, dict):
                help = f"move its keys up into {name}"
            elif not paths and stray.parent.block != "strict":
                help = 'set it in your script or launch instead; prefix it with "_" if your code reads it'
            message = f"unknown key {show(name)}" + (f" in {dotted(block)}" if block else "")
            # A typo or a misnamed block is a trap whatever it holds: the next change to it is lost.
            is_misspelt = is_sure or is_typo(name, stray.parent.members)
            is_misspelt |= bool(paths) and isinstance(stray.written, dict)
            is_unused = name in _NEEDLESS or any(
                _is_disabled(run, block[:end]) for end in range(1, len(block) + 1)
            )
            is_harmless = not is_misspelt and (is_unused or happens_anyway(run, stray.written, paths))
            fix = move(stray.path, paths[0]) if is_sure else None
            finding = _unread(run, stray, message, help, fix, is_harmless)
            yield finding if paths else _as_leftover(stray, finding)


def _is_disabled(run: Run, block: KeyPath) -> bool:
    return run.written((*block, "enabled")) is False


def _loss_scaling_in_bf16(run: Run, strays: list[Stray]) -> Reports:
    """Report the keys that were copied from an fp16 block as one finding."""
    if strays:
        first = next((stray for stray in strays if not is_auto(stray.written)), strays[0])
        message = f"bf16 has no loss scaling, so it has no {', '.join(str(one.path[-1]) for one in strays)}"
        help = (
            "delete these keys; they belong to fp16" if strays[1:] else "delete the key; it belongs to fp16"
        )
        fix = Fix(tuple(RemoveKey(stray.path) for stray in strays))
        yield _as_leftover(first, _unread(run, first, message, help, fix))


def _as_leftover(stray: Stray, finding: Finding) -> Finding:
    """Lower a key that an older release ignores in a precision block, where it stands for no setting."""
    if stray.parent.path not in ("fp16", "bf16") or stray.parent.block == "strict":
        return finding
    return replace(
        finding, severity="advice", label=f"DeepSpeed refuses it from {changes.FP16_IS_PYDANTIC} on"
    )


@rule(
    "error",
    zero(2, gradient_clipping=1.0),
    zero(2) | {"gradient_clipping": 1.0},
    reviews=[keys.launched_code_reads_it, keys.is_for_an_unused_block],
)
def misplaced_key(run: Run) -> Reports:
    """A real key in the wrong block.

    As with an unknown key, the block decides whether DeepSpeed refuses it or ignores it. One that is
    ignored is advice if the setting has its value anyway.
    """
    for stray in _never_read(run):
        name, block = str(stray.path[-1]), stray.path[:-1]
        if stray.parent.block != "open" and not _is_loss_scale_in_bf16(stray) and homes(run, name, block):
            paths, is_sure = guess(run, stray)
            message = f"{name} is not read " + (f"in {dotted(block)}" if block else "at the top level")
            places = [dotted(path) if len(path) > 1 else f"the top level, as {name}" for path in paths[:3]]
            help = f"move it to {' or '.join(places)}"
            if all(run.written(path) is not ABSENT for path in paths):
                help = f"delete it: {dotted(paths[0])} is the one that counts"
            fix = move(stray.path, paths[0]) if is_sure else None
            finding = _unread(run, stray, message, help, fix, happens_anyway(run, stray.written, paths))
            is_from_fp16 = block == ("bf16",) and all(path[0] == "fp16" for path in paths)
            yield _as_leftover(stray, finding) if is_from_fp16 else finding


@rule("error", config(amp={"enabled": False}), config())
def removed_key(run: Run) -> Reports:
    """A key that an earlier release read, and this one does not.

    DeepSpeed refuses the keys of most removed features even when they are switched off. One that it ignores
    is advice if it asks for what happens anyway.
    """
    for stray in run.strays.values():
        name, full_name = str(stray.path[-1]), _full_name(stray)
        key = stray.parent.members.get(name)
        removed = lifetime("keys", full_name)[1] or (next(iter(history("keys", full_name))) if key else None)
        if not key and not (removed and run.release.since(removed)):
            continue
        was_read = any(spec and not spec.get("refused") for spec in history("keys", full_name).values())
        message = (
            f"{name} {'was removed in' if was_read or not key else 'is refused since'} DeepSpeed {removed}"
        )
        help = f"delete it and {_INSTEAD[name]}" if name in _INSTEAD else "delete it"
        fix = remove(stray.path, safe=is_switched_off(stray.written))
        renamed = [(*stray.path[:-1], _RENAMED[full_name])] if full_name in _RENAMED else []
        if renamed:
            help, fix = f"rename it to {show(_RENAMED[full_name])}", move(stray.path, renamed[0])
        elif not fix.safe:
            help += f", or stay on a release before {removed}"
        if key:
            yield error("config", stray.path, message, help, on_key=True, fix=fix)
        else:
            yield _unread(run, stray, message, help, fix, happens_anyway(run, stray.written, renamed))


@rule("error", zero(2, compute_grad_norm=True), zero(2), options=on_release("0.18.9"))
def newer_key(run: Run) -> Reports:
    """A key that only later releases read. One that is ignored and switched off is advice."""
    for stray in run.strays.values():
        added, removed = lifetime("keys", _full_name(stray))
        if added and not (removed and run.release.since(removed)):
            message = f"{stray.path[-1]} was added in DeepSpeed {added}, and {run.release.name} lacks it"
            help = f"upgrade to {added} or later, or delete the key"
            yield _unread(run, stray, message, help, None, is_switched_off(stray.written))


@rule(
    "warning",
    zero(2, cpu_offload=True),
    zero(2, offload_optimizer={"device": "cpu"}),
    reviews=[keys.old_name_is_read],
)
def deprecated_key(run: Run) -> Reports:
    """An old spelling that still works.

    It is a warning where a front end that looks only for the new one may run the config, and otherwise
    advice.
    """
    for setting in run.written_settings:
        path, key = setting.path, setting.key
        if key.deprecated and key.replacement:
            new = run.at(f"{dotted(path[:-1])}.{key.replacement}")
            help, fix = f"use {show(new[-1])}", move(path, new)
            if key.name in _OFFLOAD_FLAGS:
                help = f'use {show(new[-1])}: {{"device": "cpu"}}' if setting.value else "delete it"
                fix = (
                    Fix((MoveKey(path, new), SetValue(new, {"device": "cpu"})))
                    if setting.value
                    else remove(path)
                )
            usable = setting.value is not INVALID and not _replacement_of(run, setting)
            is_overlooked = key.name in _OFFLOAD_FLAGS and setting.value
            report, label = (
                (warning, "Accelerate looks only for the new name") if is_overlooked else (advice, "")
            )
            yield report(
                path, f"{key.name} is deprecated", help, on_key=True, fix=fix if usable else None, label=label
            )
        elif key.deprecated:
            pins = key.name == "cpu_offload_use_pin_memory"
            help = 'set "pin_memory" in offload_optimizer or offload_param' if pins else "delete it"
            fix = remove(path, safe=pins or setting.value == key.default)
            yield advice(path, f"{key.name} is deprecated", help, on_key=True, fix=fix)
    if "bfloat16" in run.data:
        is_plain = run.frontends == PLAIN  # the others fill and check only the new name
        shadowed = run.data.get("bf16") is not None
        message = "bfloat16 is " + ("ignored beside bf16" if shadowed else "the old name of bf16")
        fix = remove(("bfloat16",)) if shadowed else move(("bfloat16",), ("bf16",), safe=is_plain)
        block = run.data["bfloat16"]
        is_harmless = (
            happens_anyway(run, block, [("bf16",)]) if shadowed else is_plain or is_switched_off(block)
        )
        report = advice if is_harmless else warning
        label = "" if is_harmless or shadowed else "Transformers and Accelerate look only for the new name"
        yield report(("bfloat16",), message, 'use only "bf16"', on_key=True, fix=fix, label=label)
    if isinstance(run.data.get("zero_optimization"), bool):
        path = ("zero_optimization",)
        rewrite = None if "allgather_size" in run.data else Fix((SetValue(path, {"stage": run.stage}),))
        yield advice(
            path, "a bare true or false is deprecated here", f'use {{"stage": {run.stage}}}', fix=rewrite
        )


def _replacement_of(run: Run, setting: Setting) -> Setting | None:
    """The key that is given beside `setting` and takes its place."""
    key = setting.key
    if setting.value is ABSENT:
        return None
    if key.replacement:
        other = run.settings.get(f"{key.path.rpartition('.')[0]}.{key.replacement}")
        return other if other and other.value is not ABSENT else None
    if key.alias and setting.path[-1] != key.alias:
        twins = (other for other in run.written_settings if other.key is key and other is not setting)
        return next((other for other in twins if other.value is not ABSENT), None)
    return None


@rule(
    "error",
    zero(3, stage3_gather_fp16_weights_on_model_save=True, **SAVES),
    zero(3, **SAVES),
)
def repeated_setting(run: Run) -> Reports:
    """One setting is given under two of its names."""
    for setting in run.written_settings:
        if (setting.key.alias or setting.key.replacement) and (other := _replacement_of(run, setting)):
            message = f"{setting.path[-1]} and {other.path[-1]} are the same setting"
            fix = Fix((RemoveKey(setting.path),), safe=setting.value == other.value)
            help = f"keep only {show(other.path[-1])}"
            yield error("config", setting.path, message, help, on_key=True, also=other.path, fix=fix)


@rule(
    "error",
    config(bf16=BF16, ds_guard={"on_nonfinite": "stop"}),
    config(bf16=BF16, ds_guard={"on_nonfinite": "raise"}),
    needs="ds_guard.initialize, since DeepSpeed itself ignores the block",
)
def guard_settings(run: Run) -> Reports:
    """The `ds_guard` block is no valid `GuardConfig`, or names a rule that does not exist."""
    if run.data.get("ds_guard") is None:
        return
    from pydantic import ValidationError  # slow to import, and most configs have no such block

    from ds_guard.config.guard_config import GuardConfig

    try:
        GuardConfig.model_validate(run.data["ds_guard"])
    except ValidationError as refusal:
        for problem in refusal.errors():
            path = ("ds_guard", *problem["loc"])
            message, help, fix = f"{dotted(path)}: {problem['msg']}", "see ds_guard.GuardConfig", None
            if unknown := problem["type"] == "extra_forbidden":
                message = f"unknown key {show(path[-1])} in ds_guard"
                if close := nearest(str(path[-1]), GuardConfig.model_fields):
                    help, fix = f"did you mean {show(close[0])}?", move(path, ("ds_guard", close[0]))
            label = "ds_guard.initialize refuses the config"
            yield error("initialize", path, message, help, on_key=unknown, fix=fix, label=label)

"""Reports on the `params` that DeepSpeed hands to an optimizer's or a scheduler's constructor."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ds_guard.config.document import KeyPath
from ds_guard.config.values import INVALID, is_number, show, unquoted
from ds_guard.lint.finding import Finding
from ds_guard.lint.rule import Phase, error_or_warning, move, remove, set_to
from ds_guard.lint.run import Run
from ds_guard.lint.spelling import nearest


def unless_newer(run: Run, phase: Phase) -> Phase | None:
    """A name that the data lacks may be one that a newer release added."""
    return None if run.release.is_newer_than_data else phase


def unknown_parameter(
    run: Run,
    path: KeyPath,
    owner: str,
    names: Collection[str],
    other_names: Mapping[str, str],
    phase: Phase | None,
) -> Finding:
    name, given = str(path[-1]), run.params(str(path[0]))
    close = [word for word in nearest(name, names) if word not in given]
    message, fix = f"{owner} takes no parameter {show(name)}", None
    if other_names.get(name) in names:
        help = f"did you mean {show(other_names[name])}?"
        # A ratio is not a rate, so that value would need converting.
        if not other_names[name].endswith("_ratio") and other_names[name] not in given:
            fix = move(path, (*path[:-1], other_names[name]))
    elif name in run.release.root.members and name not in run.data:
        help, fix = "move it to the top level", move(path, (name,), safe=False)
    elif close:
        help = f"did you mean {' or '.join(map(show, close))}?"
        fix = move(path, (*path[:-1], close[0])) if len(close) == 1 else None
    else:
        help, fix = f"delete it; {owner} takes {', '.join(names)}", remove(path, safe=False)
    label = "" if phase else "DeepSpeed may not use it"
    return error_or_warning(phase, path, message, help, on_key=True, fix=fix, label=label)


def not_a_number(path: KeyPath, value: Any, phase: Phase | None) -> Finding:
    name, meant = path[-1] if isinstance(path[-1], str) else f"each of {path[-2]}", unquoted(value)
    message = f"{name} must be a number, not {'the text ' * isinstance(value, str)}{show(value)}"
    if is_number(meant) and not isinstance(meant, bool):
        return error_or_warning(
            phase, path, message, f"write {show(meant)}, without quotes", fix=set_to(path, meant)
        )
    return error_or_warning(phase, path, message, "write a number")


def not_a_bool(path: KeyPath, value: str, phase: Phase | None = None) -> Finding:
    meant = unquoted(value)
    fix = set_to(path, bool(meant)) if meant is not INVALID else None
    message = f"{path[-1]} must be true or false, not the text {show(value)}"
    label = "" if phase else f"it counts as {show(bool(value))}"
    finding = error_or_warning(
        phase, path, message, "write true or false, without quotes", fix=fix, label=label
    )
    is_misread = meant is not INVALID and not meant
    return (
        finding
        if phase or is_misread or value.lower() in ("no", "off")
        else replace(finding, severity="advice")
    )

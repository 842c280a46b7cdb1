"""The guard's reports, as text for a terminal.

Names and errors come from the user's code, so their escape codes and line breaks are spelt out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ds_guard.escaping import printable
from ds_guard.events.examples import describe_example
from ds_guard.events.incident import Incident, Origin, TensorReport

if TYPE_CHECKING:
    from ds_guard.runtime.tensors.stats import TensorStats

NEVER_WRITTEN = "a finite_absmax of 0 points to memory that was never written, not to overflow"
_MAX_LISTED = 8
_MAX_EXAMPLES = 4


def name_ranks(ranks: Sequence[int], count: int | None = None) -> str:
    """Return "rank 1" or "ranks 1, 2". `count` is the full number, where `ranks` is only the first few."""
    return _listing("rank", ranks, count or len(ranks))


def _listing(noun: str, numbers: Sequence[int], count: int) -> str:
    shown = ", ".join(map(str, numbers[:_MAX_LISTED]))
    more = f" and {count - _MAX_LISTED} more" if count > _MAX_LISTED else ""
    return f"{noun}{'s' if count > 1 else ''} {shown}{more}"


def describe_features(features: Mapping[str, TensorStats]) -> str:
    """Return the counts of each non-finite input, on one line."""
    parts = [
        f"{printable(name)} has {stats.nan + stats.inf} of {stats.numel} values non-finite "
        f"({stats.nan} NaN, {stats.inf} inf, finite_absmax {stats.finite_absmax:.3g})"
        for name, stats in features.items()
    ]
    if any(stats.finite_absmax == 0 for stats in features.values()):
        parts.append(NEVER_WRITTEN)
    return "; ".join(parts)


def describe_origin(origin: Origin, samples: Sequence[int] = ()) -> str:
    """Return where a fault arose and what made it. The caller escapes the line that this goes in."""
    module = origin.module or "the top-level module"
    place = {
        "input": "the input",
        "forward": f"forward of {module}",
        "loss": f"the loss in {module}" if origin.module else "the loss",
        "backward": f"backward of {module}",
        "reduction": "the reduction",
        "reference": "the reference model",
        "generation": "generation",
    }[origin.phase]
    batch = [_listing("sample", samples, len(samples))] if samples else []
    batch += [f"micro-batch {origin.micro_batch}"] if origin.micro_batch else []
    return (
        place + (f", {' of '.join(batch)}" if batch else "") + (f": {origin.detail}" if origin.detail else "")
    )


def _tensor_table(tensors: Sequence[TensorReport]) -> list[str]:
    rows = [["tensor", "rank", "nan", "inf", "numel", "finite_absmax"]]
    rows += [
        [printable(t.name), *map(str, (t.rank, t.nan, t.inf, t.numel)), f"{t.finite_absmax:.3g}"]
        for t in tensors
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "   ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])]) for name, *numbers in rows
    ]


def _headline(incident: Incident, limit: int | None) -> str:
    action = "" if incident.kind == "divergence" and incident.action == "applied" else f" {incident.action}"
    if incident.rolled_back_to is not None:
        action = f" rolled back to step {incident.rolled_back_to}"
    line = f"step {incident.step}{action}: {incident.summary}"
    if incident.consecutive:
        line += f" ({incident.consecutive} in a row" + (f", stops at {limit})" if limit else ")")
    return line


def brief_report(incident: Incident) -> str:
    """Return one line, for a routine fp16 overflow."""
    line = _headline(incident, None)
    for t in incident.tensors[:1]:
        line += f"; {t.name} on rank {t.rank} has {t.nan} NaN and {t.inf} inf of {t.numel}"
        line += f", finite_absmax {t.finite_absmax:.3g}"
    return printable(line)


def full_report(incident: Incident, limit: int | None, stop: str | None = None) -> str:
    """Return a headline and indented details. `stop` says why the run ends, if it does."""
    lines = [f"stopped  {stop}"] if stop else []
    if incident.origin:
        lines.append(f"origin   {describe_origin(incident.origin, incident.samples)}")
    elif incident.origin_reason:
        lines.append(f"origin   unknown: {incident.origin_reason}")
    lines += [f"example  {describe_example(one)}" for one in incident.examples[:_MAX_EXAMPLES]]
    if len(incident.examples) > _MAX_EXAMPLES:
        lines.append(f"... and {len(incident.examples) - _MAX_EXAMPLES} more")
    if incident.healthy_until is not None and incident.rolled_back_to is None:
        good = incident.last_good_checkpoint or "none is left"
        lines.append(f"healthy  until step {incident.healthy_until}; the last checkpoint from then: {good}")
    if len(incident.tensors) > 1 and all(
        tensor.nan == tensor.numel for tensor in incident.tensors[:_MAX_LISTED]
    ):
        lines.append(f"tensors  {incident.tensor_count} are non-finite, and the worst are NaN throughout")
    elif incident.tensors:
        lines += _tensor_table(incident.tensors[:_MAX_LISTED])
        if incident.tensor_count > _MAX_LISTED:
            lines.append(f"... and {incident.tensor_count - _MAX_LISTED} more")
        if incident.counts_from != "hook":
            lines.append(f"counts   from the {incident.counts_from}")
    if incident.replay_file:
        lines.append(f"replay   {incident.replay_file}")
    if incident.hint:
        lines.append(f"hint     {incident.hint}")
    return "\n  ".join(map(printable, [_headline(incident, None if stop else limit), *lines]))

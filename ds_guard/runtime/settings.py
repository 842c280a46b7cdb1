"""Makes one set of settings out of what each rank was given."""

from __future__ import annotations

from pathlib import Path

from ds_guard.config.guard_config import GuardConfig
from ds_guard.errors import ConfigError
from ds_guard.events.writer import resolve_run_dir
from ds_guard.runtime.collectives import RankGroup, own_rank

MAY_DIFFER = frozenset(
    {
        "run_dir",
        "total_steps",
        "progress_every",
        "ignore",
        "range_warning",
        "max_held_bytes",
        "save_replays",
        "max_replay_bytes",
        "sanitize_inputs",
        "feature_names",
        "show_tokens",
    }
)
"""Each rank acts on these alone. On any other, ranks that differed would part ways at a collective."""


def reconcile(own: GuardConfig, ranks: RankGroup) -> tuple[GuardConfig, Path | None, ConfigError | None]:
    """The settings, the run directory, and the conflict if there is one. All ranks must call it.

    A rank that left a field unset takes it from the lowest rank that set it.
    """
    run_dir = resolve_run_dir(own.run_dir)
    given = ranks.gather_objects((own.model_dump(exclude_unset=True), run_dir))
    taken, conflicts = {}, []
    for name in GuardConfig.model_fields:
        values = {rank: fields[name] for rank, (fields, _) in given.items() if name in fields}
        if name == "run_dir":
            values = {rank: value for rank, value in values.items() if value is not None}
        if not values:
            continue
        first, value = next(iter(values.items()))
        taken[name] = values.get(own_rank(), value)
        other = next((rank for rank in values if values[rank] != value), None)
        if other is not None and name not in MAY_DIFFER:
            conflicts.append(f"{name} is {value!r} on rank {first} and {values[other]!r} on rank {other}")
    run_dir = run_dir or next((theirs for _, theirs in given.values() if theirs), None)
    conflict = f"the ranks' guard settings conflict: {'; '.join(conflicts)}; give every rank the same value"
    return own.model_copy(update=taken), run_dir, ConfigError(conflict) if conflicts else None

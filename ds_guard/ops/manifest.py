"""A run's account as JSON. The same events and checkpoints always give the same bytes."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ds_guard.events.models import MANIFEST_FILE, CheckpointEvent, IncidentEvent, RestartEvent, StartEvent
from ds_guard.events.outcome import outcome_of
from ds_guard.events.reader import read_events
from ds_guard.events.redaction import redact, redact_record
from ds_guard.events.summary import Relaunch, RunSummary
from ds_guard.files import replace_file
from ds_guard.ops.hashes import list_files
from ds_guard.ops.paths import checkpoint_path, shown_path

FORMAT_VERSION = 1
_NOTICE_FIELDS = {"attempt", "engine", "step", "topic", "ranks", "message"}


def write_manifest(run_dir: Path, output: Path | None = None, hashes: bool = True) -> Path:
    """Writes `run_dir/manifest.json`, or `output`, and returns its path."""
    path = output or run_dir / MANIFEST_FILE
    replace_file(path, render_manifest(run_dir, hashes))
    return path


def render_manifest(run_dir: Path, hashes: bool = True) -> str:
    summary = RunSummary()
    saves: dict[Path, CheckpointEvent] = {}
    for event in map(redact_record, read_events(run_dir)):  # older releases wrote some secrets
        summary.add(event)
        if isinstance(event, CheckpointEvent) and event.action == "saved":
            saves[checkpoint_path(event)] = event
    main, outcome = summary.main, outcome_of(summary)
    incidents = sorted([*summary.faults, *summary.overflows], key=lambda event: event.time)
    is_diverged, stop = outcome.reason == "diverged", outcome.stop
    good = summary.divergence and summary.divergence.incident.last_good_checkpoint
    account = {
        "version": FORMAT_VERSION,
        "outcome": outcome.reason,
        "message": outcome.explanation if is_diverged else stop.message if stop else "",
        "last_good_checkpoint": good and shown_path(good, run_dir),
        **_settings(main.start),
        "steps": {"last": main.step, "total": main.total_steps, "skipped": summary.skipped_steps},
        "memory": main.memory and main.memory.model_dump(),
        "starts": [_start(start, main.start) for start in summary.starts],
        "incident_counts": summary.kinds,
        "incidents": [_incident(event) for event in incidents],
        "incidents_omitted": summary.faults.omitted + summary.overflows.omitted,
        "notice_counts": summary.topics,
        "notices": [one.model_dump(include=_NOTICE_FIELDS) for one in summary.learning_notices],
        "checked": sorted(summary.checked),
        "restart_count": summary.restarts.count,
        "restarts": [_restart(restart, run_dir) for restart in summary.restarts],
        "profiles": summary.profiles,
        "refused_checkpoints": summary.refused_checkpoints,
    }
    checkpoints = [_checkpoint(event, run_dir, hashes) for event in saves.values()]
    manifest = _strict(account) | {"checkpoints": checkpoints}
    return json.dumps(manifest, indent=2, sort_keys=True, allow_nan=False) + "\n"


def config_hash(config: Mapping[str, Any]) -> str:
    """Of the config as the manifest shows it, so that anyone can check it and no secret can be guessed."""
    canonical = json.dumps(_strict(redact(config)), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _strict(value: Any) -> Any:
    """Spells NaN and inf as the events do."""
    if isinstance(value, dict):
        return {key: _strict(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_strict(inner) for inner in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _settings(start: StartEvent | None) -> dict[str, Any]:
    """A command that never used the guard leaves all of these unknown."""
    names = ("config", "guard", "mode", "versions", "world_size", "git_commit")
    settings = {name: getattr(start, name, None) for name in names}
    return settings | {"config_sha256": config_hash(start.config) if start else None}


def _start(start: StartEvent, main: StartEvent | None) -> dict[str, Any]:
    """Lists a setting only where it differs from the manifest's own."""
    own, usual = _strict(_settings(start)), _strict(_settings(main))
    differences = {name: value for name, value in own.items() if value != usual[name]}
    return {"attempt": start.attempt, "engine": start.engine, "step": start.step, **differences}


def _incident(event: IncidentEvent) -> dict[str, Any]:
    return {"attempt": event.attempt, "engine": event.engine, **event.incident.model_dump()}


def _restart(restart: RestartEvent | Relaunch, run_dir: Path) -> dict[str, Any]:
    if isinstance(restart, Relaunch):
        return {"attempt": restart.attempt, "step": restart.step, "cause": "unknown", "profiles": []}
    # A stack quotes source lines, which may hold anything.
    account = restart.model_dump(exclude={"version", "time", "type", "engine", "stack", "awaits_resume"})
    return account | {"resume_from": restart.resume_from and shown_path(restart.resume_from, run_dir)}


def _checkpoint(event: CheckpointEvent, run_dir: Path, hashes: bool) -> dict[str, Any]:
    path = checkpoint_path(event)
    exists = os.path.exists(path)
    account = {
        "path": shown_path(path, run_dir),
        "tag": event.tag,
        "step": event.step,
        "attempt": event.attempt,
        "engine": event.engine,
        "exists": exists,
    }
    return account | list_files(path, hashes)

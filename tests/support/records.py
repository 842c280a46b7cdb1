"""Run directories made of given events."""

from ds_guard.events.incident import Incident
from ds_guard.events.models import EVENTS_FILE, IncidentEvent, StartEvent


def record(run_dir, *events):
    run_dir.mkdir(parents=True, exist_ok=True)
    lines = "".join(event.model_dump_json() + "\n" for event in events)
    (run_dir / EVENTS_FILE).write_text(lines, encoding="utf-8")
    return run_dir


def start(**fields):
    return StartEvent(**{"world_size": 2, **fields})


def incident(step, **fields):
    details = {"step": step, "kind": "gradient", "action": "skipped", **fields}
    return IncidentEvent(step=step, incident=Incident(**details))

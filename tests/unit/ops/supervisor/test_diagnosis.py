"""Which profiles a failure gets."""

import pytest

from ds_guard.events.incident import Example, Incident, Origin
from ds_guard.events.models import IncidentEvent, StartEvent
from ds_guard.events.summary import RunSummary
from ds_guard.ops.supervisor.diagnosis import diagnose
from ds_guard.ops.supervisor.profiles import PROFILES, Recovery

NAMED = [Example(index=1, loader_index=1)]
UPDATES = ["clip", "lower-lr", "reset-optimizer"]


def diagnosis_of(mode, phase, detail, **facts):
    summary = RunSummary()
    summary.add(StartEvent(world_size=1, mode=mode))
    origin = phase and Origin(phase=phase, detail=detail)
    summary.add(
        IncidentEvent(incident=Incident(step=9, kind="gradient", action="raised", origin=origin, **facts))
    )
    return diagnose(summary, 0)


@pytest.mark.parametrize(
    ("mode", "phase", "detail", "facts", "order"),
    [
        ("fp16", "input", "x holds inf", {"examples": NAMED}, ["quarantine", "skip-data"]),
        ("bf16", "forward", "sqrt gave NaN", {"is_data_fault": True}, ["skip-data", "bf16"]),
        ("fp16", "forward", "mm gave inf", {"is_data_fault": False}, ["bf16", *UPDATES]),
        (
            "fp16",
            "forward",
            "sqrt gave NaN",
            {"is_data_fault": True, "examples": NAMED},
            ["quarantine", "skip-data", "bf16"],
        ),
        (
            "bf16",
            "forward",
            "w holds NaN",
            {"is_data_fault": False},
            ["clip", "lower-lr", "bf16", "reset-optimizer"],
        ),
        ("bf16", "reference", "", {}, ["bf16", "skip-data"]),
    ],
)
def test_the_order_follows_the_cause(mode, phase, detail, facts, order):
    assert diagnosis_of(mode, phase, detail, **facts).ordered(list(PROFILES)) == order


def test_profiles_that_cannot_help_are_not_tried():
    recovery = Recovery(["clip", "lower-lr"], lambda _: [])
    notes = recovery.advance({}, diagnosis_of("bf16", "input", "x holds NaN"))
    assert (notes, recovery.in_force) == (
        ["the inputs are non-finite, which clip or lower-lr cannot help"],
        {},
    )

"""The supervisor's own lines on the terminal."""

from __future__ import annotations

from ds_guard.checkpoints.layout import Checkpoint
from ds_guard.escaping import printable
from ds_guard.events.models import ResumeEvent
from ds_guard.events.redaction import redact_text
from ds_guard.ops.supervisor.processes import write_all


def say(headline: str, *details: str) -> None:
    first, *rest = [line for text in (headline, *details) for line in redact_text(text).splitlines()]
    lines = [f"ds_guard: {printable(first)}", *(f"  {printable(line)}" for line in rest)]
    write_all(2, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))


def announce_resume(event: ResumeEvent) -> None:
    """Say what the ranks have loaded, and what they have not."""
    if event.checkpoint:
        verb = "resumed from" if event.is_own else "began from another training's"
        say(f"{verb} {event.checkpoint} at step {event.step}")
    if event.unused:
        why = (
            f"it is of a training with other {' and '.join(event.differences)}"
            if event.differences
            else "the script must load its checkpoint to resume"
        )
        if event.is_rotated_by_guard:
            safety = "no save will overwrite that checkpoint or rotate it away"
        elif event.linked_as:
            safety = f"should the script delete that checkpoint, its files are also in {event.linked_as}"
        else:
            safety = "no save will overwrite that checkpoint, but copy it now if the script deletes old ones"
        say(
            f"training starts over at step {event.step}, "
            f"although {event.unused} holds step {event.unused_step}",
            f"{why}; {safety}",
        )


def describe_first_step(step: int, checkpoint: Checkpoint) -> str:
    """Say what the output of a command without the guard shows of its resume."""
    if step >= (checkpoint.step or 0):
        return f"the output goes on at step {step}"
    return (
        f"the output starts over at step {step}, although {checkpoint.path} holds step {checkpoint.step}\n"
        "if the script did not load that checkpoint, copy it now: without the guard, a save may replace it"
    )

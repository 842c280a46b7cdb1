"""The few sentences at the top of the page: how the run ended, and why."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, NamedTuple

from ds_guard.events.models import RestartEvent
from ds_guard.ops.history import History, checkpoint_path, shown_path
from ds_guard.ops.report.markup import clip, count

_STOPPED = {
    "nonfinite": "Stopped at step {step}: NaN or inf values",
    "config": "Stopped: the config has errors",
    "error": "Crashed at step {step}",
    "signal": "Interrupted at step {step}",
    "gave-up": "Stopped at step {step}: the supervisor gave up",
}


class Verdict(NamedTuple):
    tone: Literal["good", "mixed", "bad", "open"]
    headline: str
    details: list[str]


def judge(history: History, run_dir: Path) -> Verdict:
    stop, main = history.stop, history.main
    step = f"{main.step:,}"
    if history.first_time is None:
        return Verdict("open", "Nothing recorded yet", ["The run's record holds no readable event."])
    details = _harm(history)
    if stop is None:
        details.insert(0, "The run is still going, or it was killed before it could say so.")
        headline = f"No ending recorded: last seen at step {step}"
        return Verdict("open", headline, details + _way_on(history, run_dir))
    if stop.reason != "finished":
        causes = [cause for cause in (stop, history.guard_stop) if cause and cause.reason != "finished"]
        messages = list(dict.fromkeys(clip(cause.message, 1500) for cause in causes if cause.message))
        tone: Literal["mixed", "bad"] = "mixed" if stop.reason == "signal" else "bad"
        headline = _STOPPED[stop.reason].format(step=step)
        return Verdict(tone, headline, messages + details + _way_on(history, run_dir))

    troubles = [(history.faults.count, "incident"), (history.restarts.count, "restart")]
    survived = " and ".join(count(amount, noun) for amount, noun in troubles if amount)
    ended_early = bool(main.total_steps and main.step < main.total_steps)
    headline = f"Ended at step {step} of {main.total_steps:,}" if ended_early else "Finished"
    headline += f" {count(main.step, 'step')}" if main.step and not ended_early else ""
    if survived:
        headline += f", through {survived}"
    if history.applied_nonfinite:
        return Verdict("bad", f"{headline}, but the weights may be damaged", details)
    if survived or ended_early or history.topics["metric"]:
        return Verdict("mixed", headline, details)
    if main.start is None:
        return Verdict("good", headline, ["The command exited with success. No guard watched its gradients."])
    return Verdict("good", f"{headline} cleanly", details or ["No step had a NaN or inf value."])


def _harm(history: History) -> list[str]:
    sentences = []
    if skipped := history.actions["skipped"]:
        routine = min(skipped, history.overflows.count)
        search = f" ({routine:,} in fp16's routine search for a loss scale)" if routine else ""
        sentences.append(f"Skipped {count(skipped, 'bad step')}{search}.")
    if masked := history.actions["masked"]:
        sentences.append(f"Masked non-finite inputs in {count(masked, 'step')}.")
    if history.applied_nonfinite:
        steps = count(history.applied_nonfinite, "step")
        sentences.append(f"Non-finite gradients were applied in {steps}; run ds-guard check-checkpoint.")
    if metrics := history.topics["metric"]:
        sentences.append(f"A logged metric was NaN or inf {count(metrics, 'time')}.")
    restart = history.restarts.last
    if isinstance(restart, RestartEvent) and restart.profiles:
        sentences.append(f"The last attempt ran with recovery profiles: {clip(', '.join(restart.profiles))}.")
    return [" ".join(sentences)] if sentences else []


def _way_on(history: History, run_dir: Path) -> list[str]:
    sentences = []
    if (last := history.faults.last) and last.incident.step >= history.main.step - 1:
        incident = last.incident
        module = incident.origin and incident.origin.module
        arose = f" It arose in {clip(module, 200)}." if module else ""
        hint = f" Advice: {clip(incident.hint)}" if incident.hint else ""
        sentences.append(f"Last incident: {clip(incident.summary or incident.kind)}.{arose}{hint}")
    if saved := history.last_saved:
        path = clip(shown_path(checkpoint_path(saved), run_dir))
        sentences.append(f"The last checkpoint saved is {path}, at step {saved.step:,}.")
    elif history.main.step:
        sentences.append("No checkpoint was recorded.")
    return sentences

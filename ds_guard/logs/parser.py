"""The status of a run, from what it prints."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Literal

from ds_guard.events.redaction import redact_text
from ds_guard.liveness.heartbeats import Phase
from ds_guard.logs import lines
from ds_guard.logs.blocks import BlockReader
from ds_guard.logs.flood import Counts
from ds_guard.logs.lines import Bar, Metrics
from ds_guard.logs.status import Pace, Status
from ds_guard.logs.stuck import SkipStreak, StuckMetrics
from ds_guard.logs.tally import Tally

_MAX_PENDING_BYTES = 2**16
_CURSOR_UP = "\x1b[A"
_LOOKS_COMPLETE = re.compile(rb"(?:\}|(?:it|/s)(?:, [^\]]*)?\])(?: |\x1b\[[0-9;]*[A-Za-z])*$")
_EXCEPTION = re.compile(r"^(?:\[rank(\d+)\]: *|\[?[\w.-]+\]?: *)?((?:\w+\.)*\w*(?:Error|Exception)): ?(.*)")
_CONFIG_ERRORS = re.compile(r"(?:ds_guard\.(?:errors\.)?)?ConfigError|(?:\w+\.)*DeepSpeedConfigError")
_SAVING = re.compile(r"Saving model checkpoint(?:: (.+)/[^/]+| to (.+))$")
_OVERFLOW = re.compile(r"overflow!(?: rank 0)? skipping|grad overflow on iteration:? (\d+)")
_SKIPPED = re.compile(r"\bskipped=(\d{1,12})")
_RESTART = re.compile(r"ds_guard: restart \d+ of ")
_KILLED = re.compile(r"code(?: =|:) -|Killed|signal|SIG|CANCELLED|Out Of Memory")
_DIAGNOSIS = re.compile(r"ds_guard: (?:(attempt \d+ failed \(\w+\): )|(?=ranks? \d|the ranks ))(.+)")
_EVALUATION = re.compile(r"\*{5} running |(?:evaluating|validating)\b\D{0,20}\d+ */ *\d")
# Python prints these tracebacks and goes on.
_SURVIVED = ("--- logging error ---", "exception ignored", "in _run_finalizers")
_GUARD_STEP = re.compile(r"ds_guard: step (\d{1,12}) skipped")


class LineBuffer:
    """Turns a stream into blocks of whole lines. A carriage return ends a line too."""

    def __init__(self) -> None:
        self._pending = b""

    def add(self, chunk: bytes) -> bytes:
        text = self._pending + chunk.replace(b"\r", b"\n")
        end = text.rfind(b"\n") + 1
        # tqdm does not end its line. Any other half line must wait: "inf" may yet become "info".
        if _LOOKS_COMPLETE.search(text[max(end, len(text) - 512) :]):
            text, end = text + b"\n", len(text) + 1
        self._pending = text[end:][:_MAX_PENDING_BYTES]
        return text[:end]


class LogParser:
    """Follows a run through the lines that it prints."""

    def __init__(self) -> None:
        self.tally = Tally()
        self.stuck = StuckMetrics()
        self.phase: Phase = "start-up"
        self.advances = 0
        """Grows whenever the run is seen to get on."""
        self.failure: Literal["nonfinite", "config", "error"] | None = None
        self.failure_message = ""
        self.launcher_exit: str | None = None
        """The launcher's word that the job is dead, until the run takes a step again."""
        self.inherited_skips: int | None = None
        """By how much DeepSpeed's first count of skipped steps exceeded its messages, as after a resume."""
        self.saved: list[Path] = []
        """The last few checkpoints that it began to save."""
        self.has_ended = False
        self._blocks = BlockReader(self)
        self._status = Status()
        self._skip_streak = SkipStreak()
        self._failed_rank: str | None = None
        self._diagnosis: str | None = None
        """The guard's word on a hang or the supervisor's on a failure, until the run takes a step again."""
        self._attempt_has_failed = False
        self._pace = Pace()
        self._bar: Bar | None = None
        self._bar_is_confirmed = False
        self._recent_bar: Bar | None = None
        self._own_skips = self._guard_skips = self._restarts = self._unnumbered_steps = 0
        self._in_guard_report = self._survives_next_error = False
        self._epochs_left = 0.0
        self._last_overflow: str | None = None

    @property
    def steps_taken(self) -> int:
        """The step; where the log numbers none, how many times it has reported a loss."""
        return self._unnumbered_steps if self._status.step is None else self._status.step

    @property
    def bar_total(self) -> int | None:
        return self._bar.total if self._bar else None

    @property
    def counts(self) -> Counts:
        return Counts(self.tally.events, self._own_skips, self._guard_skips, self._restarts)

    def set_counts(self, counts: Counts) -> None:
        self.tally.events, self._own_skips, self._guard_skips, self._restarts = counts

    def divergence(self, max_nonfinite: int) -> str | None:
        """Why the metrics leave no doubt that the run has diverged. A loss of 0 alone does leave some."""
        if self.tally.is_diverged(max_nonfinite):
            return f"{self.tally.consecutive} non-finite metric lines in a row"
        return self.stuck.sentinel(max_nonfinite) or self._skip_streak.problem(max_nonfinite)

    def feed(self, block: bytes) -> None:
        bar_total = self.bar_total
        self._blocks.read(block)
        if self._bar and self._bar.total != bar_total:  # only now is it known which bar to look for
            end = block.rfind(b"/%d [" % self._bar.total)
            line = block[block.rfind(b"\n", 0, end) + 1 : block.find(b"\n", end)][:_MAX_PENDING_BYTES]
            bar, _, _ = lines.split_bar(lines.plain(line.decode(errors="replace")).lower(), b"\x1b[A" in line)
            if end >= 0 and bar and not bar.is_other_work:
                self._follow_bar(bar)

    def status(self, max_nonfinite: int) -> Status:
        status = self._status.model_copy()
        status.nonfinite_events, status.consecutive_nonfinite = self.tally.events, self.tally.consecutive
        if skips := max(self._own_skips, self._guard_skips):
            status.skipped_steps = max(skips, status.skipped_steps or 0)
        if self._bar:
            status.steps_per_second, status.eta_seconds = self._bar.rate, self._bar.remaining
        else:
            status.steps_per_second = self._pace.steps_per_second
        status.restarts = self._restarts or None
        is_dead = self.launcher_exit or self._attempt_has_failed
        if self.failure == "nonfinite":
            status.state, status.message = "diverged", redact_text(self.failure_message)
        elif reason := self.divergence(max_nonfinite) or self.stuck.zero_loss(max_nonfinite):
            status.state, status.message = "diverged", reason
        elif not is_dead and self.is_complete:
            status.state = "finished"
        elif self.failure or is_dead:
            status.state, status.message = "stopped", redact_text(self._why_stopped())
        elif self._diagnosis:
            status.message = redact_text(self._diagnosis)
        return status

    def _why_stopped(self) -> str:
        if self._diagnosis:
            return self._diagnosis
        rank = f"rank {self._failed_rank}: " if self._failed_rank else ""
        causes = [rank + self.failure_message if self.failure else None, self.launcher_exit]
        # A rank that was killed left no traceback, and the others' errors only follow from its end.
        was_killed = _KILLED.search(self.launcher_exit or "")
        return "\n".join(filter(None, reversed(causes) if was_killed else causes))

    @property
    def may_be_complete(self) -> bool:
        """The count is full, though it may be one epoch's, or some other job's before training."""
        is_full = self._status.total_steps and (self._status.step or 0) >= self._status.total_steps
        return bool(is_full) and self._epochs_left in (0, 1, math.inf)  # epochs may be counted from 0

    @property
    def is_complete(self) -> bool:
        is_training = self._bar is None or self._bar_is_confirmed or self._bar.is_labelled_training
        return self.has_ended or (self.may_be_complete and is_training and not self._epochs_left)

    def add_line(self, data: bytes) -> None:
        raw = data.decode(errors="replace")
        text = lines.plain(raw)
        line = text.lower()
        if self._in_guard_report and lines.is_continuation(line):
            return
        self._in_guard_report = lines.GUARD_PREFIX in line and not _EXCEPTION.match(text)
        if self._in_guard_report:
            self._add_guard_line(text, line)
            line = line[: line.find(lines.GUARD_PREFIX)]
        elif ("Error" in text or "Exception" in text) and (match := _EXCEPTION.match(text)):
            self._add_exception(*match.groups())
            return
        bar, inside, line = lines.split_bar(line, _CURSOR_UP in raw)
        if bar:
            self._add_bar(bar)
            if inside.strip() and (metrics := lines.find_metrics(inside)):
                self._add_metrics(metrics._replace(step=bar.step, total=None), inside, bar.is_other_work)
        if (has_search := lines.has_scale_search(line)) is not None:
            self.tally.may_search_for_scale = has_search
        if last_words := lines.find_launcher_exit(text):
            self.launcher_exit = self.launcher_exit or f"the launcher says: {last_words}"
        if "loss" in line or "norm" in line:
            if scale := lines.find_loss_scale(line):
                self._status.loss_scale = scale
            if metrics := lines.find_metrics(line):
                self._add_metrics(metrics, line, metrics.is_evaluation)
                return
        if line:
            self._add_message(text, line)

    def _add_guard_line(self, text: str, line: str) -> None:
        """The guard repeats what the metrics show, so only its skips, diagnoses and restarts are news."""
        self._guard_skips += bool(_GUARD_STEP.search(line))
        if match := _DIAGNOSIS.search(text):
            self._diagnosis, self._attempt_has_failed = match[2][:500], bool(match[1])
        if _RESTART.search(line):
            self._restarts += 1
            self.stuck, self.launcher_exit, self._attempt_has_failed = StuckMetrics(), None, False
            self.tally.forget_steps()

    def _add_message(self, text: str, line: str) -> None:
        if "overflow" in line and (match := _OVERFLOW.search(line)):
            self._own_skips += match[1] is None or match[1] != self._last_overflow
            self._last_overflow = match[1]
            if lines.has_scale_search(line) is False:
                self._skip_streak.add_skip()
        elif "skipped=" in line and (match := _SKIPPED.search(line)):
            if step := lines.find_step(line):
                self._add_step(*step, line)
                if step[0] and self.inherited_skips is None:
                    self.inherited_skips = max(0, int(match[1]) - self._own_skips)
            self._status.skipped_steps = self._own_skips = int(match[1])
        elif "train_runtime" in line or "`trainer.fit` stopped" in line:
            self.has_ended = self._bar_is_confirmed = True
            self.stuck.end_stage()
            self.tally.forget_steps()
            self._enter("finishing")
        elif match := _SAVING.search(text.rstrip()):
            self.saved = [*self.saved[-7:], Path(match[1] or match[2])]
            self._enter("saving")
        elif _EVALUATION.search(line) and "training" not in line:
            self._enter("evaluation")
        elif any(words in line for words in _SURVIVED):
            self._survives_next_error = True
        elif lines.announces_step(line) and (step := lines.find_step(line)):
            self._add_step(*step, line)

    def _add_exception(self, rank: str | None, name: str, message: str) -> None:
        if self._survives_next_error:
            self._survives_next_error = False
            return
        self.tally.forget_steps()
        if name.endswith("NonFiniteError") or message.startswith("Current loss scale already at minimum"):
            self.failure = "nonfinite"
        elif _CONFIG_ERRORS.fullmatch(name):
            self.failure = "config"
        elif self.failure is None:  # later ones are the launcher's and the other ranks' echoes
            self.failure = "error"
        else:
            return
        self._failed_rank = rank
        self.failure_message = f"{name.rpartition('.')[2]}: {message}"[:500].rstrip(": ")

    def _add_bar(self, bar: Bar) -> None:
        current = self._bar
        self._recent_bar = None if bar.is_other_work else bar
        if bar.is_other_work:
            is_training = False
        elif current is None or bar.total == current.total:
            # Trainer's evaluation bar starts over while a finished training bar stays where it is.
            is_training = not (current and self.has_ended and bar.step > 0)
        else:
            may_be_wrong = current.step >= current.total or bar.is_labelled_training
            is_training = may_be_wrong and not self._bar_is_confirmed
        if is_training:
            self._follow_bar(bar)
        elif self.phase == "training":
            self._enter("evaluation")
        else:
            self.advances += 1

    def _follow_bar(self, bar: Bar) -> None:
        if self._bar and bar.step < self._bar.step:
            self.tally.forget_steps()
        self._bar, self._epochs_left = bar, bar.epochs_left
        self._move_to(bar.step, bar.total)

    def _add_metrics(self, metrics: Metrics, line: str, is_evaluation: bool) -> None:
        if not is_evaluation:
            if self._recent_bar:  # whichever bar runs beside the training loss is the training bar
                self._follow_bar(self._recent_bar)
                self._bar_is_confirmed = True
            if metrics.loss is not None:
                self._status.loss = metrics.loss
            if metrics.step is not None:
                self._add_step(metrics.step, metrics.total, line)
            elif self._bar is None:
                self._unnumbered_steps += 1
                self._forget_ending()
                self._enter("training")
        self._recent_bar = None
        bar_step = self._bar.step if self._bar else None
        self.tally.add(metrics, bar_step)
        self.stuck.add(metrics, bar_step)

    def _add_step(self, step: int, total: int | None, line: str) -> None:
        bar = self._bar
        if bar and bar.step >= bar.total and abs(step - bar.step) > 1:  # it was some earlier job's bar
            self._bar = self._status.total_steps = None
            self._bar_is_confirmed = False
        if self._bar is None:
            if step != self._status.step and (moment := lines.find_time(line)):
                self._pace.add(moment, step)
            self._epochs_left = lines.epochs_left(line)
            self._move_to(step, total)

    def _move_to(self, step: int, total: int | None) -> None:
        status = self._status
        if total and total != status.total_steps:
            status.total_steps = total
        if step != status.step:
            self._skip_streak.advance(step - (status.step or 0))
            status.step = step
            self.failure, self.has_ended = None, False
            self._forget_ending()
            is_last = status.total_steps is not None and step >= status.total_steps
            self._enter("finishing" if is_last else "start-up" if self._bar and not step else "training")

    def _forget_ending(self) -> None:
        self.launcher_exit, self._diagnosis, self._attempt_has_failed = None, None, False
        self._survives_next_error = False

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self.advances += 1

"""The status of a run, from what it prints."""

from __future__ import annotations

import re
import time
from pathlib import Path
from typing import Literal

from ds_guard.events.heartbeats import Phase
from ds_guard.events.tail import Tail
from ds_guard.ops.monitor import lines
from ds_guard.ops.monitor.lines import Bar, Metrics
from ds_guard.ops.monitor.skim import skim
from ds_guard.ops.monitor.status import Pace, Status
from ds_guard.ops.monitor.tally import Tally

DEFAULT_MAX_NONFINITE = 3
_MAX_PENDING_BYTES = 2**16
_CURSOR_UP = "\x1b[A"
_LOOKS_COMPLETE = re.compile(rb"(?:\}|(?:it|/s)(?:, [^\]]*)?\])(?: |\x1b\[[0-9;]*[A-Za-z])*$")
_EXCEPTION = re.compile(r"^(?:\[?[\w.-]+\]?: *)?((?:\w+\.)*\w*(?:Error|Exception)): ?(.*)")
_CONFIG_ERRORS = re.compile(r"(?:ds_guard\.(?:errors\.)?)?ConfigError|(?:\w+\.)*DeepSpeedConfigError")
_SAVING = re.compile(r"Saving model checkpoint(?:: (.+)/[^/]+| to (.+))$")
_OVERFLOW = re.compile(r"overflow!(?: rank 0)? skipping|grad overflow on iteration:? (\d+)")
_SKIPPED = re.compile(r"\bskipped=(\d{1,12})")
_RESTART = re.compile(r"ds_guard: restart \d+ of ")
_KILLED_RANK = re.compile(r"failed \(exitcode: -(\d{1,2})\) local_rank: (\d+)")  # from torchrun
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
    def __init__(self) -> None:
        self.tally = Tally()
        self.phase: Phase = "start-up"
        self.advances = 0
        """Grows whenever the run is seen to get on."""
        self.failure: Literal["nonfinite", "config", "error"] | None = None
        self.failure_message = ""
        self.killed_rank: str | None = None
        """The launcher's word on a rank that left no traceback; the others' errors only follow from it."""
        self.saved: list[Path] = []
        """The last few checkpoints that it began to save."""
        self.has_ended = False
        self._status = Status()
        self._pace = Pace()
        self._bar: Bar | None = None
        self._bar_is_confirmed = False
        self._recent_bar: Bar | None = None
        self._own_skips = self._guard_skips = self._unnumbered_steps = 0
        self._in_guard_report = False
        self._last_overflow: str | None = None

    @property
    def steps_taken(self) -> int:
        """The step; where the log numbers none, how many times it has reported a loss."""
        return self._unnumbered_steps if self._status.step is None else self._status.step

    def feed(self, block: bytes) -> None:
        bar_total = self._bar.total if self._bar else None
        for line in skim(block, bar_total):
            self._add_line(line.decode(errors="replace"))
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
        if self.failure == "nonfinite" or self.tally.is_diverged(max_nonfinite):
            status.state = "diverged"
        elif self.has_ended or (status.total_steps and (status.step or 0) >= status.total_steps):
            status.state = "finished"
        elif self.failure:
            status.state = "stopped"
        return status

    def _add_line(self, raw: str) -> None:
        text = lines.plain(raw)
        line = text.lower()
        if self._in_guard_report and lines.is_continuation(line):
            return
        self._in_guard_report = lines.GUARD_PREFIX in line and not _EXCEPTION.match(text)
        if self._in_guard_report:
            self._add_guard_line(line)
            line = line[: line.find(lines.GUARD_PREFIX)]
        elif ("Error" in text or "Exception" in text) and (match := _EXCEPTION.match(text)):
            self._add_exception(match[1], match[2])
            return
        bar, inside, line = lines.split_bar(line, _CURSOR_UP in raw)
        if bar:
            self._add_bar(bar)
            if inside.strip() and (metrics := lines.find_metrics(inside)):
                self._add_metrics(metrics._replace(step=bar.step, total=None), inside, bar.is_other_work)
        if "loss" in line or "norm" in line:
            if scale := lines.find_loss_scale(line):
                self._status.loss_scale = scale
            if metrics := lines.find_metrics(line):
                self._add_metrics(metrics, line, metrics.is_evaluation)
                return
        if line:
            self._add_message(text, line)

    def _add_guard_line(self, line: str) -> None:
        """The guard repeats what the metrics show, so only its skips and restarts are news."""
        self._guard_skips += bool(_GUARD_STEP.search(line))
        if _RESTART.search(line):
            self._status.restarts = (self._status.restarts or 0) + 1
            self.tally.forget_steps()

    def _add_message(self, text: str, line: str) -> None:
        if "overflow" in line and (match := _OVERFLOW.search(line)):
            self._own_skips += match[1] is None or match[1] != self._last_overflow
            self._last_overflow = match[1]
        elif "skipped=" in line and (match := _SKIPPED.search(line)):
            self._status.skipped_steps = self._own_skips = int(match[1])
            if step := lines.find_step(line):
                self._add_step(*step, line)
        elif match := _KILLED_RANK.search(line):
            self.killed_rank = f"local rank {match[2]} was killed by signal {match[1]}"
        elif "train_runtime" in line:
            self.has_ended = self._bar_is_confirmed = True
            self.tally.forget_steps()
            self._enter("finishing")
        elif match := _SAVING.search(text.rstrip()):
            self.saved = [*self.saved[-7:], Path(match[1] or match[2])]
            self._enter("saving")
        elif "***** running" in line and "training" not in line:
            self._enter("evaluation")
        elif lines.announces_step(line) and (step := lines.find_step(line)):
            self._add_step(*step, line)

    def _add_exception(self, name: str, message: str) -> None:
        self.tally.forget_steps()
        if name.endswith("NonFiniteError") or message.startswith("Current loss scale already at minimum"):
            self.failure = "nonfinite"
        elif _CONFIG_ERRORS.fullmatch(name):
            self.failure = "config"
        elif self.failure is None:  # later ones are the launcher's and the other ranks' echoes
            self.failure = "error"
        else:
            return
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
        self._bar = bar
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
                self._enter("training")
        self._recent_bar = None
        self.tally.add(metrics, self._bar.step if self._bar else None)

    def _add_step(self, step: int, total: int | None, line: str) -> None:
        bar = self._bar
        if bar and bar.step >= bar.total and abs(step - bar.step) > 1:  # it was some earlier job's bar
            self._bar = self._status.total_steps = None
            self._bar_is_confirmed = False
        if self._bar is None:
            if step != self._status.step and (moment := lines.find_time(line)):
                self._pace.add(moment, step)
            self._move_to(step, total)

    def _move_to(self, step: int, total: int | None) -> None:
        status = self._status
        if total and total != status.total_steps:
            status.total_steps = total
        if step != status.step:
            status.step = step
            self.failure, self.has_ended = None, False
            is_last = status.total_steps is not None and step >= status.total_steps
            self._enter("finishing" if is_last else "start-up" if self._bar and not step else "training")

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self.advances += 1


class TextLog:
    def __init__(self, path: Path, max_nonfinite: int = DEFAULT_MAX_NONFINITE) -> None:
        self._tail = Tail(path)
        self._buffer = LineBuffer()
        self._parser = LogParser()
        self._max_nonfinite = max_nonfinite
        self._pace = Pace()
        self._advances = 0
        self._advanced_at: float | None = None
        self.is_over = False

    def status(self, stall_timeout: float) -> Status:
        for chunk in self._tail.chunks():
            if not chunk:
                self._buffer = LineBuffer()
            self._parser.feed(self._buffer.add(chunk))
        status = self._parser.status(self._max_nonfinite)
        # Once training has begun, a hung job that keeps printing warnings is not getting on.
        if (
            self._parser.advances != self._advances
            or self._parser.phase == "start-up"
            or not self._advanced_at
        ):
            self._advances, self._advanced_at = self._parser.advances, self._tail.modified
        if self._advanced_at is not None:
            status.idle_seconds = round(max(0, time.time() - self._advanced_at), 1)
            if status.step is not None:
                self._pace.add(self._advanced_at, status.step)
        status.steps_per_second = status.steps_per_second or self._pace.steps_per_second
        if status.state == "running" and stall_timeout and (status.idle_seconds or 0) > stall_timeout:
            status.state = "stalled"
        # A full bar may be one epoch's, or some other job's before training: wait for quiet to be sure.
        has_gone_quiet = bool(stall_timeout) and (status.idle_seconds or 0) > stall_timeout
        self.is_over = self._parser.has_ended or (status.state == "finished" and has_gone_quiet)
        return status

    def close(self) -> None:
        self._tail.close()

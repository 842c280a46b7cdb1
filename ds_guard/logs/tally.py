"""Counts non-finite metric lines, once however many ranks print them."""

from __future__ import annotations

import math
from collections import OrderedDict

from ds_guard.logs.metrics import Metrics

_REMEMBERED = 4096
# So many identical lines may be one report from several ranks; more, only if healthy lines show it.
_ASSUMED_COPIES = 8
# fp16 reports a non-finite norm beside a healthy loss while it looks for its first scale.
_PATIENCE_FOR_SCALE_SEARCH = 10

_Moment = tuple[bool, str | None, int | None, int | None]
"""Whether it is an evaluation; the epoch, the step, and where the progress bar stood."""


class Tally:
    def __init__(self) -> None:
        self.events = 0
        self.consecutive = 0
        self._without_healthy_loss = 0
        self._reports: OrderedDict[_Moment, dict[str | None, int]] = OrderedDict()
        """How many bad lines each rank has printed for a moment."""
        self._last_bad: _Moment | None = None
        self._last_bad_rank: str | None = None
        self._interrupted: tuple[_Moment, int, int] | None = None
        """The streak that the latest step's healthy line ended; another rank may yet continue it."""
        self._previous: Metrics | None = None
        self._steps_by_rank: dict[str, int] = {}
        self._epoch_tells_steps_apart = True
        self._healthy_copies = 0
        self._most_copies = _ASSUMED_COPIES

    def is_diverged(self, limit: int, may_search_for_scale: bool) -> bool:
        patience = _PATIENCE_FOR_SCALE_SEARCH if may_search_for_scale else 1
        return self._without_healthy_loss >= limit or self.consecutive >= limit * patience

    def forget_steps(self) -> None:
        """Let steps count anew. After a restart the same steps are taken again, and can fail again."""
        self._reports.clear()
        self._steps_by_rank.clear()
        self._last_bad = self._previous = self._interrupted = None

    def add(self, metrics: Metrics, bar_step: int | None) -> None:
        if metrics.rank is not None and metrics.step is not None and not metrics.is_evaluation:
            if metrics.epoch is None and metrics.step < self._steps_by_rank.get(metrics.rank, 0):
                self.forget_steps()
            if len(self._steps_by_rank) < _REMEMBERED:
                self._steps_by_rank[metrics.rank] = metrics.step
        # Rank 0's bar may move on between two ranks' reports, so it counts only where nothing better does.
        needs_bar = metrics.step is None and metrics.rank is None
        moment = (metrics.is_evaluation, metrics.epoch, metrics.step, bar_step if needs_bar else None)
        if not metrics.is_bad:
            self._add_healthy(metrics, moment)
        elif self._is_new(metrics, moment):
            if self._interrupted and self._interrupted[0] == moment:  # only some ranks were healthy
                _, self.consecutive, self._without_healthy_loss = self._interrupted
            self._interrupted = None
            self.events += 1
            self.consecutive += 1
            self._last_bad, self._last_bad_rank = moment, metrics.rank
            # Trainer logs a loss of 0 when it has filtered out every value as non-finite.
            has_healthy_loss = metrics.is_policy or bool(metrics.loss and math.isfinite(metrics.loss))
            self._without_healthy_loss = 0 if has_healthy_loss else self._without_healthy_loss + 1
        self._previous = metrics

    def _add_healthy(self, metrics: Metrics, moment: _Moment) -> None:
        reports, previous = self._reports.get(moment, {}), self._previous
        is_another_ranks_view = metrics.step is not None or (
            metrics.rank is not None and metrics.rank not in reports
        )
        if moment == self._last_bad and is_another_ranks_view:
            return
        bad_step = self._last_bad[2] if self._last_bad and self._last_bad[:2] == moment[:2] else None
        if metrics.rank != self._last_bad_rank and bad_step and (metrics.step or bad_step) < bad_step:
            return  # launchers forward each rank's output in bursts
        if self.consecutive and metrics.step is not None:
            self._interrupted = (moment, self.consecutive, self._without_healthy_loss)
        self.consecutive = self._without_healthy_loss = 0
        self._last_bad = None
        if previous and previous.text == metrics.text:
            self._healthy_copies += 1
            self._most_copies = max(self._most_copies, self._healthy_copies)
        else:
            self._healthy_copies = 1
        if metrics.step is None and metrics.rank in reports:
            del self._reports[moment]
        if (
            previous
            and not (previous.is_evaluation or metrics.is_evaluation)
            and previous.text != metrics.text
        ):
            self._epoch_tells_steps_apart &= metrics.epoch is None or previous.epoch != metrics.epoch

    def _is_new(self, metrics: Metrics, moment: _Moment) -> bool:
        previous = self._previous
        # Trainer.log_metrics prints the last evaluation again, as a table.
        if previous and previous.is_bad and previous.is_evaluation and metrics.is_table_row:
            return previous.is_table_row and previous.rank == metrics.rank
        if moment not in self._reports:
            if len(self._reports) >= _REMEMBERED:
                self._reports.popitem(last=False)
            self._reports[moment] = {metrics.rank: 1}
            return True
        reports = self._reports[moment]
        most = max(reports.values())
        reports[metrics.rank] = reports.get(metrics.rank, 0) + 1
        if metrics.step is not None:
            return False
        if metrics.rank is None and metrics.epoch is not None and self._epoch_tells_steps_apart:
            is_copy = previous is not None and previous.text == metrics.text
            return not is_copy or reports[None] % self._most_copies == 1
        # Every rank prints each step once, so only a rank's further line is a further step.
        return reports[metrics.rank] > most

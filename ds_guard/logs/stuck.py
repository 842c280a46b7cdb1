"""Finds divergence that prints no NaN.

Trainer's filter logs a NaN loss as 0. DeepSpeed replaces the non-finite norm of each parameter group
with -1, so that the norm of k groups reads as the square root of k.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from itertools import islice

from ds_guard.logs.metrics import Metrics

FEWEST_REPORTS = 3
_MOST_RANKS = 4096
# Some roots above that of 20 look like a healthy norm that is printed with two decimals.
_SENTINELS_IN_THOUSANDTHS = {-1000, *(round(1000 * math.sqrt(groups)) for groups in range(1, 21))}
_CLIPPED_NORMS = (1, 2, 3, 4)
_CLEARLY_POSITIVE = 0.1
_LARGEST_POLICY_LOSS = 1.0
_CONVERGED_NORM = 0.01
_JUMP = 0.01


class StuckMetrics:
    """Follows the training reports for a loss that stays at 0 and a norm that stays at a sentinel."""

    def __init__(self) -> None:
        self._ranks: OrderedDict[str | None, _RankReports] = OrderedDict()

    def add(self, metrics: Metrics, bar_step: int | None) -> None:
        if metrics.is_evaluation:
            return
        if metrics.rank not in self._ranks:
            if len(self._ranks) == _MOST_RANKS:
                self._ranks.popitem(last=False)
            self._ranks[metrics.rank] = _RankReports()
        self._ranks.move_to_end(metrics.rank)
        self._ranks[metrics.rank].add(metrics, bar_step)

    def end_stage(self) -> None:
        """Forget the losses. The next stage of training may have another kind, which is no fall."""
        for reports in self._ranks.values():
            reports.forget_loss()

    def sentinel(self, limit: int) -> str | None:
        """Describe a norm that shows that the run has diverged, or return None."""
        ranks = [reports for reports in self._latest_ranks() if reports.norm is not None]
        if not ranks or not all(reports.has_sentinel(max(limit, FEWEST_REPORTS)) for reports in ranks):
            return None
        return f"the gradient norm is stuck at {ranks[0].norm:.4g}, DeepSpeed's mark for NaN or inf gradients"

    def zero_loss(self, limit: int) -> str | None:
        """Describe a loss that has collapsed, or return None."""
        ranks = [reports for reports in self._latest_ranks() if reports.zeros.has_begun or reports.loss]
        if not ranks or not all(reports.has_collapsed(max(limit, FEWEST_REPORTS)) for reports in ranks):
            return None
        return (
            f"the loss fell to exactly 0 from {ranks[0].fell_from:.4g} and has stayed there\n"
            "Trainer logs a NaN loss as 0: check the last checkpoint with ds-guard check-checkpoint, "
            "and that the labels are not all masked."
        )

    def _latest_ranks(self) -> list[_RankReports]:
        """Return the last two ranks to report. Poisoned weights show on both, and odd batches on one."""
        return list(islice(reversed(self._ranks.values()), 2))


class _Streak:
    def __init__(self) -> None:
        self.length = self._longest_before = 0

    @property
    def has_begun(self) -> bool:
        return self.length > 0

    def end(self) -> None:
        if self.length:
            self.length, self._longest_before = 0, max(self._longest_before, self.length)

    def has_lasted(self, limit: int) -> bool:
        """Whether it is long enough. A value that has come and gone before must stay for longer."""
        return self.length >= limit + 2 * self._longest_before


class _RankReports:
    """The losses and norms that one rank has printed."""

    def __init__(self) -> None:
        self.loss: float | None = None
        self.norm: float | None = None
        self.fell_from: float | None = None
        self.zeros = _Streak()
        self._sentinels = _Streak()
        self._equal_losses = 0
        self._finite_loss = 0.0
        self._moment: tuple[object, ...] | None = None
        self._may_reach_zero = self._norm_jumped = False

    def add(self, metrics: Metrics, bar_step: int | None) -> None:
        # Ranks that print no prefix repeat a step's report, each with its own loss.
        content = metrics.text if metrics.step is None else metrics.loss is None
        moment = (metrics.epoch, metrics.step, bar_step, content)
        is_new = moment != self._moment or moment[:3] == (None, None, None)
        self._moment = moment
        if metrics.loss is not None:
            self._add_loss(metrics.loss, metrics.is_policy, is_new)
        if metrics.grad_norm is not None:
            self._add_norm(metrics.grad_norm, is_new)

    def forget_loss(self) -> None:
        self.loss, self._finite_loss = None, 0.0

    def has_collapsed(self, limit: int) -> bool:
        return self.fell_from is not None and self.zeros.has_lasted(limit)

    def has_sentinel(self, limit: int) -> bool:
        if self._sentinels.length < limit:
            return False
        if self.norm in _CLIPPED_NORMS:  # which do not begin just as the loss falls
            return self.has_collapsed(limit) and self._sentinels.length <= self.zeros.length + 1
        # A healthy norm passes through such a value now and then, but beside a loss that moves.
        if self._equal_losses >= limit or _is_exact_root(self.norm or 0):
            return True
        return self._norm_jumped and self._sentinels.has_lasted(2 * limit)

    def _add_loss(self, loss: float, is_policy: bool, is_new: bool) -> None:
        before, self.loss = self.loss, loss
        self._equal_losses = self._equal_losses + is_new if loss == before else 1
        self._may_reach_zero |= loss < 0
        if loss != 0:
            self.zeros.end()
        else:
            self.zeros.length += is_new or not self.zeros.has_begun
        if loss != 0 or is_policy or self._may_reach_zero:
            self.fell_from = None
        elif self._finite_loss > _CLEARLY_POSITIVE:
            self.fell_from = self._finite_loss
        if math.isfinite(loss):
            self._finite_loss = loss

    def _add_norm(self, norm: float, is_new: bool) -> None:
        before, self.norm = self.norm, norm
        if norm == before:
            self._sentinels.length += is_new and self._sentinels.has_begun
            return
        if before in _CLIPPED_NORMS:
            self._sentinels.length = 0
        self._sentinels.end()
        if -2 < norm < 5 and round(1000 * norm) in _SENTINELS_IN_THOUSANDTHS:
            self._sentinels.length = 1
            # A script that has no norm may print -1 from the start.
            self._norm_jumped = norm > 0 if before is None else not abs(norm - before) <= _JUMP * abs(norm)
        elif self.fell_from and self.zeros.length > 1 and 0 < norm < math.inf:
            # Gradients still flow. That fits the small loss of a policy, or a loss that is only rounded to 0.
            is_healthy = self.fell_from < _LARGEST_POLICY_LOSS or norm < _CONVERGED_NORM
            self.fell_from = None if is_healthy else self.fell_from


def _is_exact_root(norm: float) -> bool:
    """Whether it is a whole number's root to the precision of fp32, which no healthy norm keeps up."""
    return norm > 0 and math.isclose(norm**2, round(norm**2), rel_tol=1e-6)

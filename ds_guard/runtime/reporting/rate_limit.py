"""Keeps repeated reports and diagnoses from flooding a run."""

from __future__ import annotations


class RateLimit:
    """A few at once, then one for every `refill_steps` steps."""

    def __init__(self, burst: int, refill_steps: int) -> None:
        self._burst = burst
        self._refill_steps = refill_steps
        self._left = float(burst)
        self._last_step = 0
        self.refused = 0
        """Since the last grant."""

    def take(self, step: int) -> bool:
        earned = max(0, step - self._last_step) / self._refill_steps
        self._left = min(self._burst, self._left + earned)
        self._last_step = step
        # Shares that add up to 1 may fall short of it by a rounding error.
        if self._left < 1 - 1e-9:
            self.refused += 1
            return False
        self._left -= 1
        self.refused = 0
        return True

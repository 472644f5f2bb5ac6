"""Decides whether a thread should read ahead, by timing the consumer's loop with and without one."""

from statistics import median

_LEAST_READ_SECONDS = 3e-4  # a thread costs about as much as it could hide of a quicker read
_TRIAL = 6  # batches
_SETTLING = 3  # the first batches of a trial, which still show the other way
_FIRST_SPAN, _LONGEST_SPAN = 128, 8192  # batches between trials


class Pace:
    def __init__(self) -> None:
        self.ahead = False
        self.left = _SETTLING + _TRIAL  # batches until the next decision
        self._on_trial = True
        self._reads: list[float] = []
        self._periods: list[float] = []
        self._plain_period, self._span = 0.0, _FIRST_SPAN

    def count(self, read: float, period: float) -> None:
        """How long the consumer waited for a batch, and how long its whole turn took."""
        if self._on_trial:
            self._reads.append(read)
            self._periods.append(period)
        self.left -= 1
        if not self.left:
            self.decide()

    def untimed_turns(self) -> int:
        """How many batches may now be read without a thread and without a call of `count`."""
        if self.ahead or self._on_trial:
            return 0
        turns, self.left = self.left - 1, 1
        return turns

    def decide(self) -> None:
        if not self._on_trial:
            self.ahead, self._on_trial, self.left = False, True, _SETTLING + _TRIAL
            return
        read, period = median(self._reads[-_TRIAL:]), median(self._periods[-_TRIAL:])
        self._reads, self._periods = [], []
        if not self.ahead and read >= _LEAST_READ_SECONDS:
            self.ahead, self._plain_period, self.left = True, period, _SETTLING + _TRIAL
            return
        self.ahead = self.ahead and period < 0.97 * self._plain_period
        self._on_trial, self.left, self._span = False, self._span, min(2 * self._span, _LONGEST_SPAN)

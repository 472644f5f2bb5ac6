"""Progress on stderr: bars on a terminal, plain lines elsewhere."""

import statistics
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rollstore_contrib.demo._logs import Audit

_BEST_RETURN = 500
_PLAIN_LINES = 10


class Display:
    def __init__(self, steps: int) -> None:
        self._steps, self._lines, self._start = steps, 0, time.monotonic()
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bars = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.completed:>7,.0f} {task.fields[unit]}"),
            console=self._console,
        )
        self._tasks = [
            self._bars.add_task("written", total=steps, unit="records"),
            self._bars.add_task("delivered", total=steps, unit="records"),
            self._bars.add_task("return", total=_BEST_RETURN, unit="while exploring"),
        ]

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bars.stop()

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(f"{time.monotonic() - self._start:5.1f} s  {text}", style=style, soft_wrap=True)

    def show(self, audit: Audit) -> None:
        delivered, recent = len(audit.trained), statistics.fmean(audit.returns[-20:] or [0])
        written = max(len(audit.stored), delivered)
        for task, value in zip(self._tasks, (written, delivered, recent), strict=True):
            self._bars.update(task, completed=value)
        due = delivered * _PLAIN_LINES // self._steps
        if due > self._lines and not self._console.is_interactive:
            self._lines = due
            self.say(f"{written:,} written, {delivered:,} delivered, return {recent:.0f} while exploring")

"""What a run of the kit found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Result:
    """The outcome for one guarantee. `detail` says why it failed or was skipped, or how much was tried."""

    guarantee: str
    promise: str
    outcome: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float


@dataclass(frozen=True)
class Report:
    """The results for one storage. It is true only if it `passed`, so `assert report` works."""

    storage: str
    seed: int
    results: tuple[Result, ...]

    @property
    def failures(self) -> list[Result]:
        """The guarantees that do not hold."""
        return [result for result in self.results if result.outcome == "failed"]

    @property
    def passed(self) -> bool:
        """Nothing failed, and something was tested."""
        return not self.failures and any(result.outcome == "passed" for result in self.results)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """A verdict, and each failure in full."""
        outcomes = [result.outcome for result in self.results]
        counts = ", ".join(f"{outcomes.count(each)} {each}" for each in ("passed", "failed", "skipped"))
        nothing = "" if self.passed or self.failures else ": nothing was tested"
        verdict = f"{self.storage}: {counts} with seed {self.seed}{nothing}"
        failures = (f"{each.guarantee}: {each.promise}\n{each.detail}" for each in self.failures)
        return "\n\n".join([verdict, *failures])

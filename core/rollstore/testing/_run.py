"""Runs the guarantees, as one function or as pytest tests."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Literal

from rollstore._base.arguments import whole_number
from rollstore._base.errors import ConfigError
from rollstore._base.logs import logger
from rollstore._base.names import require, unknown
from rollstore._base.secrets import redact, scrub, secrets_in
from rollstore._config.config import StorageConfig, Target, make_config
from rollstore.testing import _buffers, _contract, _midway, _races, _sizes
from rollstore.testing._expecting import NotApplicable, describe
from rollstore.testing._model import guarantees as model
from rollstore.testing._report import Report, Result
from rollstore.testing._scratch import PREFIX, Scratch

Guarantee = Callable[[Scratch], str | None]

_OF_THE_BACKEND: list[Guarantee] = [
    guarantee for section in (_contract, _sizes, _races, _midway) for guarantee in section.GUARANTEES
]
_GUARANTEES: dict[str, Guarantee] = {
    guarantee.__name__: guarantee
    for section in (_contract, _sizes, _buffers, model, _races, _midway)
    for guarantee in section.GUARANTEES
}


def check(
    target: Target,
    *,
    deep: bool = False,
    seed: int = 0,
    only: Iterable[str] | None = None,
    on_result: Callable[[Result], object] | None = None,
) -> Report:
    """Test a storage under scratch names. `target` is as for `rollstore.open`.

    `only` names the guarantees to test, and `on_result` hears of each as it ends. A storage that cannot
    be opened at all raises, as it would in `open`.
    """
    names = list(_GUARANTEES if only is None else [only] if isinstance(only, str) else only)
    for name in names:
        if name not in _GUARANTEES:
            raise ConfigError(unknown("guarantee", name, _GUARANTEES))
    if any(_GUARANTEES[name] in model.GUARANTEES for name in names):
        require("hypothesis", "the conformance kit")
    config = make_config(target, {})
    scratch = Scratch(config, deep, whole_number("seed", seed, least=0))
    results: list[Result] = []
    for name in names:
        broken = [each for each in results if each.outcome == "failed"]
        causes = [each.guarantee for each in broken if _GUARANTEES[each.guarantee] in _contract.GUARANTEES]
        results.append(_test(_GUARANTEES[name], scratch, config, causes))
        if on_result:
            on_result(results[-1])
    return Report(redact(config.path or config.storage_type), seed, tuple(results))


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Scratch buffers are jammed and starved on purpose."""

    def about_others(record: logging.LogRecord) -> bool:
        return PREFIX not in record.getMessage()

    logger.addFilter(about_others)
    try:
        yield
    finally:
        logger.removeFilter(about_others)


def _naming(names: list[str]) -> str:
    """So that a failure can be matched with the storage's own logs."""
    if not names:
        return ""
    shown = [repr(name) if len(name) < 80 else f"{name[:36]!r}...{name[-8:]!r}" for name in names[-12:]]
    earlier = f", and {len(names) - len(shown)} earlier ones" * (len(names) > len(shown))
    return f"\nin buffer{'s' * (len(names) > 1)} {', '.join(shown)}{earlier}"


def _test(guarantee: Guarantee, scratch: Scratch, config: StorageConfig, causes: list[str]) -> Result:
    outcome: Literal["passed", "failed", "skipped"]
    started = time.monotonic()
    scratch.names_used.clear()
    try:
        if scratch.is_remote and guarantee in _OF_THE_BACKEND:
            raise NotApplicable("it tests the backend itself: run it on the storage, without Ray or a server")
        if causes and guarantee not in _contract.GUARANTEES:
            raise NotApplicable(f"it builds on {causes[0]}, which failed")
        with scratch, _without_warnings():
            outcome, detail = "passed", guarantee(scratch) or ""
    except NotApplicable as reason:
        outcome, detail = "skipped", str(reason)
    except Exception as error:
        complaint = describe(error) + _naming(scratch.names_used)
        outcome, detail = "failed", scrub(complaint, secrets_in(config.path, config.options))
    return Result(guarantee.__name__, guarantee.__doc__ or "", outcome, detail, time.monotonic() - started)


class ConformanceSuite:
    """One pytest test for each guarantee. A subclass supplies the fixture `target`, as for `check`."""

    deep: ClassVar[bool] = False
    seed: ClassVar[int] = 0

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "guarantee" in metafunc.fixturenames:
            metafunc.parametrize("guarantee", list(_GUARANTEES))

    def test_guarantee(self, target: Target, guarantee: str) -> None:
        import pytest

        report = check(target, deep=self.deep, seed=self.seed, only=[guarantee])
        if report.results[0].outcome == "skipped":
            pytest.skip(report.results[0].detail)
        if not report.passed:
            pytest.fail(str(report), pytrace=False)

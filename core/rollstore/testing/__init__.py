"""The conformance kit: proves that a storage keeps Rollstore's guarantees. See docs/conformance.md."""

from rollstore.testing._report import Report, Result
from rollstore.testing._run import ConformanceSuite, check

__all__ = ["ConformanceSuite", "Report", "Result", "check"]

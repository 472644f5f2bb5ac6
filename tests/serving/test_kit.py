import contextlib

from rollstore import testing
from tests.serving.tools import LossyProxy


def test_the_kit_passes_while_messages_are_lost_and_repeated(server, place):
    with contextlib.closing(LossyProxy(place, server.url, odds=0.1)) as proxy:
        report = testing.check(proxy.url)
    assert report.passed, str(report)
    passed = {result.guarantee for result in report.results if result.outcome == "passed"}
    assert passed > {"round_trip", "waiting", "real_time"}
    assert min(proxy.done[harm] for harm in proxy.HARMS) >= 10

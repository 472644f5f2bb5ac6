import contextlib

from rollstore import testing
from rollstore._service import bypass
from tests.serving.tools import LossyProxy


def test_the_kit_passes_while_messages_are_lost_and_repeated(server, memory_server, place, monkeypatch):
    # The kit's records are small. This way about half of its writes go through shared memory.
    monkeypatch.setattr(bypass, "_LEAST_SLOT_BYTES", 100)
    monkeypatch.setattr(bypass, "LEAST_RECORD_BYTES", 0)
    some = ["round_trip", "waiting", "real_time", "model_queue", "model_changes"]  # to save time on SQLite
    with contextlib.closing(LossyProxy(place, server.url, odds=0.05)) as proxy:
        report = testing.check(proxy.url, only=None if server is memory_server else some)
    assert report.passed, str(report)
    passed = {result.guarantee for result in report.results if result.outcome == "passed"}
    assert passed >= set(some)
    assert min(proxy.done[harm] for harm in proxy.HARMS) >= 5

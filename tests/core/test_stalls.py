"""`rollstore stats` and the errors of timeouts say why a call waits."""

import re
import time

import pytest

import rollstore
from tests.support import stalls
from tests.support.terminal import succeeds


@pytest.mark.parametrize("name", stalls.STALLS)
def test_the_stats_command_names_the_cause_of_each_stall(open_sqlite, tmp_path, name):
    stalls.check(stall := stalls.STALLS[name], open_sqlite)
    shown = succeeds(f"rollstore stats {tmp_path}/buffer.db")
    assert re.search(rf"^{stall.affects} .*{stall.in_stats}", shown, re.MULTILINE), shown


def test_a_buffer_that_holds_nobody_up_shows_no_cause(open_sqlite, tmp_path):
    open_sqlite(capacity=8, min_size=2).write(stalls.FOUR)
    assert "may wait" not in succeeds(f"rollstore stats {tmp_path}/buffer.db")


@pytest.mark.parametrize("settings", [{"on_full": "evict"}, {"keep_consumed": True}])
def test_a_full_buffer_that_can_make_room_holds_up_no_writer(open_buffer, settings):
    (buffer := open_buffer(capacity=4, **settings)).write(stalls.FOUR)
    if "keep_consumed" in settings:
        buffer.take(4)
    assert [each for each in buffer.stats()["stalls"] if each["affects"] == "writers"] == []
    buffer.write(stalls.FOUR, timeout=0)


def test_an_error_leaves_out_what_holds_up_other_subscriptions(open_buffer):
    (buffer := open_buffer(subscriptions=["a", "b"], max_deliveries=1)).write(stalls.FOUR)
    buffer.lease(2, subscription="a")
    with pytest.raises(ZeroDivisionError), buffer.lease(2, subscription="a"):
        raise ZeroDivisionError
    with pytest.raises(rollstore.WaitTimeoutError) as error:
        buffer.lease(5, subscription="b", timeout=0)
    assert str(error.value) == "'default' had 4 of 5 records after 0 s."


def test_the_command_shows_what_each_client_holds_and_since_when(open_sqlite, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda now=time.time: now() - 500)
        trainer = open_sqlite(label="trainer\x1b[2J", capacity=8, lease_seconds=400)
        trainer.write(stalls.FOUR)
        trainer.lease(3)
        trainer.reserve(2)
        trainer.compact()  # so that all comes from a checkpoint
    shown = succeeds(f"rollstore stats {tmp_path}/buffer.db")
    held = (
        r"trainer\\x1b\[2J +3 leased records for 5\d\d s; room for 2 records for 5\d\d s; last heard 5\d\d s"
    )
    assert re.search(held, shown) and "so perhaps dead" in shown and "\x1b" not in shown

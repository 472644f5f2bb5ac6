"""Each way in which a buffer can hold a call up, staged through any kind of handle.

A stage takes a function that opens another handle on one new buffer, and gives the call that now waits.
"""

import re
from typing import NamedTuple

import pytest

import rollstore
from rollstore.units import Episodes, Groups
from tests.support.helpers import step

FOUR = [{"text": "a"}] * 4
STALLS = {}


class Stall(NamedTuple):
    stage: object
    affects: str
    cause: str
    in_stats: str  # patterns
    in_error: str


def stall(affects, cause, in_stats, in_error=None):
    def register(stage):
        STALLS[stage.__name__] = Stall(stage, affects, cause, in_stats, in_error or in_stats)

    return register


def check(stall, open_handle):
    """Stages it, and finds its cause in the error of the call and in `stats`."""
    with pytest.raises(rollstore.WaitTimeoutError, match=f"(?i){stall.in_error}"):
        stall.stage(open_handle)()
    found = [each for each in open_handle().stats()["stalls"] if re.search(stall.in_stats, each["message"])]
    assert [(each["affects"], each["cause"]) for each in found] == [(stall.affects, stall.cause)]


def leasing(buffer, **read):
    return lambda: buffer.lease(2, timeout=0, **read)


def writing(buffer):
    return lambda: buffer.write(FOUR[:1], timeout=0)


@stall("readers", "set_aside", "4 records are set aside as 'lacking_fields'.* lack 'reward'")
def a_required_field_is_missing(open_handle):
    open_handle(required_fields=["reward"]).write(FOUR)
    return leasing(open_handle())


@stall("readers", "set_aside", "4 records are set aside as 'failed'.*max_deliveries")
def deliveries_failed(open_handle):
    (buffer := open_handle(max_deliveries=1)).write(FOUR)
    with pytest.raises(ZeroDivisionError), buffer.lease(4):
        raise ZeroDivisionError
    return leasing(buffer)


@stall("readers", "waiting_for_fields", "4 records wait for fields in 'trainer': 'reward'")
def nobody_scores(open_handle):
    open_handle(subscriptions=["scorer", "trainer"], wait_for={"trainer": ["reward"]}).write(FOUR)
    return leasing(open_handle(), subscription="trainer")


@stall("readers", "min_size", "samples wait for min_size=10 records, and 4 are stored", "4 of min_size=10")
def too_few_to_sample(open_handle):
    (buffer := open_handle(min_size=10)).write(FOUR)
    return lambda: buffer.sample(2, timeout=0)


@stall("readers", "sample_ratio", "readers are 6 samples ahead of samples_per_insert=1")
def readers_are_ahead(open_handle):
    (buffer := open_handle(samples_per_insert=1, sample_tolerance=1)).write(FOUR)
    buffer.sample(10)
    return lambda: buffer.sample(2, timeout=0)


@stall("writers", "sample_ratio", "readers are 4 samples behind samples_per_insert=1")
def readers_are_behind(open_handle):
    (buffer := open_handle(samples_per_insert=1, sample_tolerance=1)).write(FOUR)
    return writing(buffer)


@stall("readers", "open_episodes", "2 episodes are open, written by 'actor'")
def episodes_never_end(open_handle):
    open_handle(label="actor").write([step(n) for n in range(4)], episode=[0, 1, 0, 1])
    return leasing(open_handle(), unit=Episodes())


@stall("readers", "open_episodes", "1 episodes are open, and their writers are gone")
def an_actor_left_in_mid_episode(open_handle):
    reader = open_handle()
    with open_handle() as actor:
        actor.write([step(0), step(1)], episode=0)
    return leasing(reader, unit=Episodes())


@stall(
    "readers", "incomplete_groups", "1 groups are incomplete, and no group_timeout", "1 more are incomplete"
)
def a_group_lacks_members(open_handle):
    (buffer := open_handle()).write(FOUR, group="g", group_size=8)
    return leasing(buffer, unit=Groups())


@stall("readers", "leased", r"4 records are leased, by 'hung' for \d+ s")
def a_holder_hangs(open_handle):
    (buffer := open_handle()).write(FOUR)
    open_handle(label="hung").lease(4)
    return leasing(buffer)


@stall("readers", "delayed", "4 records are delayed after a requeue")
def records_are_delayed(open_handle):
    (buffer := open_handle()).write(FOUR)
    buffer.lease(4).requeue(delay=600)
    return leasing(buffer)


@stall("readers", "empty", r"no records are there to read, and the stream is kept open by 'hung' for \d+ s")
def a_writer_hangs(open_handle):
    open_handle(label="hung").acquire()
    return leasing(open_handle())


@stall("readers", "empty", "the stream needs min_writers=2 to end")
def a_writer_never_came(open_handle):
    (buffer := open_handle(min_writers=2)).acquire()
    buffer.release()
    return leasing(buffer)


@stall("writers", "unread", "4 records take room until the subscription 'audit' has read them")
def a_subscription_has_no_reader(open_handle):
    (buffer := open_handle(capacity=4, subscriptions=["audit", "trainer"])).write(FOUR)
    buffer.take(4, subscription="trainer")
    return writing(buffer)


@stall("writers", "full", "holds 4 of max_bytes=4")
def the_bytes_are_used_up(open_handle):
    (buffer := open_handle(max_bytes=4)).write(FOUR)
    return writing(buffer)


@stall("writers", "leases_fill_capacity", r"4 leased records take room .* by 'hung' for \d+ s")
def leases_fill_the_capacity(open_handle):
    (buffer := open_handle(capacity=4, on_full="evict")).write(FOUR)
    open_handle(label="hung").lease(4)
    return writing(buffer)


@stall("writers", "mark", r"4 records came back in a rewind to a mark \('step-1'\)")
def a_rewind_overfills(open_handle):
    (buffer := open_handle(capacity=4, on_full="evict")).mark("step-1")
    buffer.write(FOUR)
    buffer.take(4)
    buffer.rewind("step-1")
    return writing(buffer)


@stall("writers", "reservations", r"room for 4 records is reserved, by 'generator' for \d+ s")
def the_room_is_reserved(open_handle):
    open_handle(capacity=4, label="generator").reserve(4)
    return writing(open_handle())


@stall("writers", "reservations", r"room for 3 records is reserved, by 'generator' for \d+ s")
def no_room_is_left_to_reserve(open_handle):
    open_handle(capacity=4, label="generator").reserve(3)
    return lambda: open_handle().reserve(3, timeout=0)

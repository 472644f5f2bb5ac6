import collections

import pytest

import rollstore
from rollstore import ConfigError, WaitTimeoutError
from rollstore.units import Episodes
from tests.support.helpers import in_thread, numbered, numbers, step


def test_sample_waits_for_min_size(open_buffer):
    buffer = open_buffer(min_size=3)
    buffer.write(numbered(0, 1))
    with pytest.raises(WaitTimeoutError, match="2 of min_size=3"):
        buffer.sample(1, timeout=0)
    buffer.write({"n": 2})
    assert len(buffer.sample(50, timeout=0)) == 50


@pytest.mark.parametrize("strategy", ["uniform", "prioritized"])
def test_no_record_is_sampled_more_than_max_uses_across_handles(open_sqlite, strategy):
    handles = [open_sqlite(max_uses=3, seed=0), open_sqlite(seed=1)]
    handles[0].write(numbered(0, 1, 2, 3), priority=[100, 1, 1, 1])
    seen = [
        n for turn in range(3) for n in numbers(handles[turn % 2].sample(4, strategy=strategy, timeout=0))
    ]
    assert (collections.Counter(seen), len(handles[0])) == (dict.fromkeys(range(4), 3), 0)


def test_samples_are_counted_per_handle_unless_a_setting_shares_them(open_sqlite):
    first, second = open_sqlite(), open_sqlite()
    first.write({"n": 0})
    assert [handle.sample(1).uses[0] for handle in (first, first, second)] == [1, 2, 1]


def test_ratio_holds_both_sides_within_the_tolerance(open_buffer):
    buffer = open_buffer(samples_per_insert=4, sample_tolerance=8, min_size=2)
    written = sampled = 0
    for _ in range(3):
        with pytest.raises(WaitTimeoutError, match="behind samples_per_insert"):
            while True:
                buffer.write({"n": written}, timeout=0)
                written += 1
        assert 8 < 4 * (written - 2) - sampled <= 8 + 4
        with pytest.raises(WaitTimeoutError, match="ahead of samples_per_insert"):
            while True:
                sampled += len(buffer.sample(3, timeout=0))
        assert -8 - 3 <= 4 * (written - 2) - sampled < -8


def test_ratio_never_holds_back_the_steps_that_a_sampler_waits_for(open_buffer):
    buffer = open_buffer(samples_per_insert=1, sample_tolerance=0)
    reader = in_thread(buffer.sample, 1, unit=Episodes())
    for number in range(6):
        buffer.write(step(number, terminated=number == 5), episode=0, timeout=60)
    assert len(reader.result(60)) == 6


def test_sampling_outlives_the_stream_unless_it_could_never_succeed(open_buffer):
    buffer = open_buffer(samples_per_insert=1)
    with buffer.writer() as writer:
        writer.write({"n": 0})
    assert [len(buffer.sample(100, timeout=0)) for _ in range(2)] == [100, 100]
    with pytest.raises(rollstore.EndOfStream):
        buffer.sample(2, strategy="fifo")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"min_size": 5, "capacity": 4}, "wait for ever"),
        ({"samples_per_insert": 3, "max_uses": 2}, "would leave before"),
        ({"samples_per_insert": 3, "capacity": 9}, "deadlock"),
        ({"samples_per_insert": 3, "capacity": 9, "max_uses": 4}, "deadlock"),
    ],
)
def test_settings_that_must_deadlock_are_refused(open_buffer, settings, reason):
    with pytest.raises(ConfigError, match=reason):
        open_buffer(**settings)
    with pytest.raises(ConfigError, match=reason):
        open_buffer().reconfigure(**settings)

import gc
import itertools
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rollstore
from rollstore import Batch
from rollstore.plugins import gather_into
from rollstore.strategies import Prioritized
from rollstore.units import NStep, Slices
from rollstore_contrib.trainers import _pace

pytestmark = pytest.mark.torch

LARGE = 1 << 15  # numbers in a record, so that one is enough for pinned memory


@pytest.fixture(params=["torch-cpu", "torch-cuda", "jax-cpu", "jax-cuda"])
def feed(request, monkeypatch):
    """`prefetch` for a library and a device, and how to get at a batch's arrays there."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    name, device = request.param.split("-")
    library = pytest.importorskip(name)
    module = pytest.importorskip(f"rollstore_contrib.trainers.{name}")
    if device == "cuda" and not (
        library.cuda.is_available() if name == "torch" else library.default_backend() == "gpu"
    ):
        pytest.skip("needs a CUDA device")

    def on_host(array):
        if name == "torch":
            assert array.device.type == device
            return array.cpu().numpy()
        assert array.device == library.devices(device)[0]
        return np.asarray(array)

    yield types.SimpleNamespace(
        start=lambda reader, n, **read: module.prefetch(reader, n, device=device, **read),
        fields=lambda batch: getattr(batch, f"to_{name}")(),
        on_host=on_host,
    )
    wait_until(lambda: not own_threads())


@pytest.fixture
def always_ahead(monkeypatch):
    monkeypatch.setattr(_pace.Pace, "ahead", property(lambda _: True, lambda *_: None), raising=False)


@pytest.fixture(params=["ahead", "changing"])
def pace(request, monkeypatch):
    """Whether a thread reads ahead depends on timing, so tests decide it themselves."""
    if request.param == "ahead":
        request.getfixturevalue("always_ahead")
    else:
        monkeypatch.setattr(_pace, "_TRIAL", 1)
        monkeypatch.setattr(_pace.Pace, "decide", lambda own: vars(own).update(ahead=not own.ahead, left=3))


def own_threads():
    return [
        each for each in threading.enumerate() if each.name.startswith(("rollstore-pre", "rollstore-gath"))
    ]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def numbered(buffer, count, width=3, **metadata):
    numbers = np.arange(count, dtype=np.float32)
    obs = numbers[:, None] + np.arange(width, dtype=np.float32)
    buffer.write(Batch({"obs": obs, "reward": numbers, "more": {"twice": 2 * numbers}}), **metadata)
    return buffer


@pytest.mark.parametrize("width", [3, LARGE])
@pytest.mark.parametrize(
    "read", [{}, {"strategy": Prioritized(), "unit": NStep(2, 0.5)}, {"unit": Slices(2)}]
)
def test_batches_are_those_of_the_plain_loop_and_stay_so(feed, pace, width, read):
    buffer, twin = (
        numbered(rollstore.open(seed=1), 20, width, episode=0, priority=range(1, 21)) for _ in "ab"
    )
    with feed.start(buffer, 4, **read) as batches:
        kept = [(feed.fields(batch), batch.ids, batch.weights) for batch in itertools.islice(batches, 16)]
    for fields, ids, weights in kept:
        expected = twin.sample(4, **read)
        assert ids.tolist() == expected.ids.tolist() and np.allclose(weights, expected.weights)
        assert np.array_equal(feed.on_host(fields["obs"]), expected["obs"])
        assert np.array_equal(feed.on_host(fields["more"]["twice"]), expected["more.twice"])


def test_a_long_run_of_small_batches_is_the_plain_loop(feed):
    buffer, twin = (numbered(rollstore.open(seed=1), 99) for _ in "ab")
    with feed.start(buffer, 4, fields=["reward"]) as batches:
        for batch in itertools.islice(batches, 300):
            (rewards,) = feed.fields(batch).values()
            assert feed.on_host(rewards).tolist() == twin.sample(4).ids.tolist()
    assert not list(batches)


def test_converting_a_batch_copies_nothing(feed, open_buffer):
    buffer = open_buffer()
    buffer.write(
        [{"tokens": np.arange(n, dtype=np.int32), "text": "é" * n, "reward": 0.5} for n in (1, 2, 3)]
    )
    with feed.start(rollstore.mix([(buffer.view(), 1)]), 3, strategy="fifo") as batches:
        batch = next(batches)
    first, second = feed.fields(batch), feed.fields(batch)
    assert first["reward"] is second["reward"] and first["tokens"][2] is second["tokens"][2]
    assert feed.on_host(first["tokens"][2]).tolist() == [0, 1, 2] and first["text"] == ["é", "éé", "ééé"]
    assert isinstance(batch, Batch) and batch["reward"].tolist() == [0.5] * 3


def test_a_seed_decides_all_draws(feed, pace):
    buffer, runs = numbered(rollstore.open(), 99), []
    for seed in (1, 1, 2):
        with feed.start(buffer, 5, seed=seed) as batches:
            runs.append([tuple(batch.ids) for batch in itertools.islice(batches, 12)])
    assert runs[0] == runs[1] != runs[2] and len(set(runs[0])) == 12


def test_an_error_reaches_the_consumer_in_its_turn(feed, pace):
    calls = itertools.count()

    class Failing:
        def pick(self, candidates, n, rng):
            if next(calls) == 5:
                raise ZeroDivisionError("the sixth")
            return [0]

    with feed.start(numbered(rollstore.open(), 3), 1, strategy=Failing()) as batches:
        assert len(list(itertools.islice(batches, 5))) == 5
        with pytest.raises(ZeroDivisionError, match="the sixth"):
            next(batches)
        assert next(batches).ids.tolist() == [0]


def test_a_timeout_counts_only_while_the_consumer_waits(feed, always_ahead):
    queue = numbered(rollstore.open(), 1)
    with feed.start(queue, 1, lease=True, timeout=0.05) as batches:
        next(batches)
        time.sleep(0.25)
        numbered(queue, 1)
        assert next(batches).ids.tolist() == [1]
        with pytest.raises(rollstore.WaitTimeoutError, match=r"0\.05 s"):
            next(batches)


def unread(queue):
    lease = queue.lease(99, partial=True, timeout=0)
    lease.requeue()
    return lease.batch.ids.tolist()


def test_a_lease_is_acknowledged_only_when_the_next_is_asked_for(feed, always_ahead, open_buffer):
    queue = numbered(open_buffer(max_deliveries=1), 10)
    with feed.start(queue, 2, lease=True) as batches:
        for step in range(2):
            assert next(batches).ids.tolist() == [2 * step, 2 * step + 1]
            wait_until(lambda step=step: queue.stats()["subscriptions"]["default"]["leased"] == 6)
            assert len(queue) == 10 - 2 * step
    assert unread(queue) == list(range(2, 10))
    assert not list(batches)


def test_only_the_batch_of_a_failed_step_counts_as_failed(feed, always_ahead):
    queue = numbered(rollstore.open(max_deliveries=1), 4)
    with pytest.raises(ZeroDivisionError), feed.start(queue, 1, subscription="default") as batches:
        next(batches)
        raise ZeroDivisionError
    assert unread(queue) == [1, 2, 3]


def test_leases_end_with_the_stream(feed, pace, open_buffer):
    queue = open_buffer()
    queue.acquire()
    numbered(queue, 25).release()
    assert [each for batch in feed.start(queue, 2, lease=True) for each in batch.ids] == list(range(25))
    assert len(queue) == 0 and not own_threads()


def test_dropping_it_stops_a_thread_that_waits(feed, always_ahead):
    queue = numbered(rollstore.open(), 2)
    for _ in feed.start(queue, 1, lease=True):
        break
    gc.collect()
    wait_until(lambda: not own_threads())
    assert unread(queue) == [0, 1]


def test_a_program_can_end_without_closing_it(torch, tmp_path):
    program = f"""
import rollstore
from rollstore_contrib.trainers import _pace, torch
_pace.Pace.ahead = property(lambda _: True, lambda *_: None)
queue = rollstore.open("{tmp_path}/queue.db")
queue.write([{{"n": n}} for n in range(3)])
batches = torch.prefetch(queue, 1, lease=True)
next(batches), next(batches)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    with rollstore.open(f"{tmp_path}/queue.db") as queue:
        assert unread(queue) == [1, 2]


def test_bad_arguments_are_refused_at_once(feed):
    buffer = rollstore.open()
    for reader, read, message in [
        ([], {}, "needs a Reader"),
        (buffer.view(), {"lease": True}, "needs a Queue"),
        (buffer, {"lease": True, "partial": True}, "unknown argument 'partial'"),
        (buffer, {"seed": -1}, "seed must be"),
        (buffer, {"timeout": "long"}, "timeout must be"),
    ]:
        with pytest.raises(rollstore.ConfigError, match=message):
            feed.start(reader, 1, **read)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_device_that_is_not_there_is_refused(name):
    pytest.importorskip(name)
    with pytest.raises(rollstore.ConfigError, match="cannot use the device 'cuda:99'"):
        pytest.importorskip(f"rollstore_contrib.trainers.{name}").prefetch(
            rollstore.open(), 1, device="cuda:99"
        )


@pytest.mark.parametrize(
    ("read", "plain", "threaded", "expected"), [(1e-4, 2, 1, False), (1e-2, 2, 1, True), (1e-2, 2, 3, False)]
)
def test_a_thread_stays_only_where_it_makes_the_loop_faster(read, plain, threaded, expected):
    pace, ahead = _pace.Pace(), []
    for _ in range(2000):
        ahead.append(pace.ahead)
        pace.count(read, threaded if pace.ahead else plain)
    assert ahead.count(expected) > 0.97 * len(ahead)


@pytest.mark.parametrize("frames", [None, {"obs": None}, {"obs": -1}])
def test_large_columns_are_gathered_straight_into_the_given_memory(open_buffer, frames):
    buffer, given = open_buffer(frames=frames), []
    obs = np.random.default_rng(0).integers(255, size=(9, LARGE, 4), dtype=np.uint8)
    buffer.write(Batch({"obs": obs, "reward": np.arange(9)}))
    buffer.sample(99)  # fills the cache of a durable buffer

    def allocate(nbytes):
        given.append(np.empty(nbytes, np.uint8))
        return given[-1]

    with ThreadPoolExecutor(3) as threads, gather_into(allocate, threads):
        batch = buffer.sample(37)
    assert len(given) == 1 and np.shares_memory(batch["obs"], given[0])
    assert np.array_equal(batch["obs"], obs[batch.ids])
    assert not np.shares_memory(buffer.sample(37)["obs"], given[0])


@pytest.mark.parametrize("home", [None, "cuda"])
def test_a_slow_step_reads_its_own_batch(torch, cuda, pace, home):
    from rollstore_contrib.trainers.torch import prefetch

    buffer, sums, expected = numbered(rollstore.open(device=home), 50, 8 * LARGE), [], []
    with prefetch(buffer, 8, device="cuda") as batches, cuda.stream(cuda.Stream()):
        for batch in itertools.islice(batches, 40):
            assert home or torch.from_numpy(batch["obs"]).is_pinned()
            early = batch.to_torch()["obs"][:, -1].clone()
            cuda._sleep(20_000_000)
            sums.append(torch.stack([early, batch.to_torch()["obs"][:, -1]]))
            expected.append([(batch.ids + 8 * LARGE - 1).tolist()] * 2)
        assert torch.stack(sums).tolist() == expected


def test_a_lease_is_acknowledged_only_when_the_device_has_done_the_step(cuda):
    from rollstore_contrib.trainers.torch import prefetch

    with prefetch(numbered(rollstore.open(), 2), 1, lease=True) as batches:
        next(batches)
        cuda._sleep(200_000_000)
        done = cuda.current_stream().record_event()
        next(batches)
        assert done.query()

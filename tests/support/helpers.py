"""Small things that many tests need."""

import asyncio
import concurrent.futures
import inspect
import multiprocessing
import threading
import time

import numpy as np

import rollstore
from rollstore._api.handle import Handle
from rollstore._config.config import make_config
from rollstore._engine.opening import open_engine
from rollstore._extensions.registry import find_backend

spawn = multiprocessing.get_context("spawn")


def numbered(*numbers):
    return [{"n": number} for number in numbers]


def numbers(batch):
    return batch["n"].tolist() if len(batch) else []


def step(number, reward=1.0, terminated=False, truncated=False):
    return {
        "obs": np.float32([number]),
        "action": 0,
        "reward": reward,
        "next_obs": np.float32([number + 0.5]),
        "terminated": terminated,
        "truncated": truncated,
    }


def assert_same(actual, expected):
    """Equal in type, dtype, shape and bits."""
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic | float | complex):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape, actual.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )
    else:
        assert actual == expected


def with_a_flipped_bit(data, at=0.5):
    """`at` is the place in the data, from 0 to 1."""
    changed = bytearray(data)
    changed[int(len(changed) * at)] ^= 1
    return changed


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def in_thread(action, *args, **kwargs):
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(action(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def until_waiting(buffer, count=1):
    """Until that many calls of this handle are asleep."""
    eventually(lambda: len(buffer._handle.engine.replica.changes.waiters) >= count)


class Clock:
    """Stands still until told. Handles opened with it send no heartbeats."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def open(self, target, **settings):
        config = make_config(target, settings)
        engine = open_engine(config, find_backend(config.storage_type), clock=self)
        return rollstore.Buffer(Handle(config, engine=engine))


class Blocking:
    """Drives an AsyncBuffer or AsyncLease from plain code, so that one test covers both APIs."""

    _loop = None

    def __init__(self, target):
        self._target = target

    @classmethod
    def wait_for(cls, awaitable):
        if cls._loop is None:
            cls._loop = asyncio.new_event_loop()
            threading.Thread(target=cls._loop.run_forever, daemon=True).start()

        async def run():
            return await awaitable

        result = asyncio.run_coroutine_threadsafe(run(), cls._loop).result()
        return cls(result) if isinstance(result, rollstore.AsyncBuffer | rollstore.AsyncLease) else result

    def __getattr__(self, name):
        found = getattr(self._target, name)
        if not inspect.ismethod(found):
            return found
        return lambda *args, **kwargs: self.wait_for(found(*args, **kwargs))

    def __len__(self):
        return self.size()

    def __bool__(self):
        return True


def open_as(api, target, **settings):
    if api == "sync":
        return rollstore.open(target, **settings)
    return Blocking.wait_for(rollstore.open_async(target, **settings))

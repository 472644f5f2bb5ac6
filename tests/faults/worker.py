"""A process that writes or leases, and reports each call before it begins and after it ends."""

import contextlib
import itertools
import logging
import os
import random
import resource
import signal
import threading
import time
import traceback
import zlib

import numpy as np

import rollstore
from rollstore._cli import repair
from rollstore._config.config import make_config
from rollstore._engine.compaction import Compaction
from rollstore._repair import verification
from rollstore._storage import caller as storage
from rollstore.units import Groups
from tests.faults.history import digest, metadata_of, records_of
from tests.faults.tripwire import Tripwire

LEASE_SECONDS = 1.0
_STORED = {"capacity": 120, "lease_seconds": LEASE_SECONDS}
_FAILED = object()


def _is_served(settings):
    return settings["path"].startswith("rollstore")


def _ballast(record):
    """Makes a write large enough to go round a server. Each record's is different throughout."""
    seed = zlib.crc32(f"{record['name']} {record['index']}".encode())
    return np.arange(seed, seed + 17_000 * (1 + seed % 4), dtype=np.int64)


def _without_ballast(record):
    """Ballast that is torn stays in the record, which then counts as altered."""
    if "ballast" in record and np.array_equal(record["ballast"], _ballast(record)):
        del record["ballast"]
    return record


class Role(threading.Thread):
    """One handle. A subclass gives `step`, which runs over and over."""

    def __init__(self, name, settings, send):
        super().__init__(name=name, daemon=True)
        self.settings, self._send, self.rng = settings, send, random.Random(name)
        self.stopping = self.may_retry = False
        self.trap = (None, None)  # a kind of call, and its tripwire

    def call(self, kind, action, subject=None, report=lambda result: None):
        self._send("began", self.name, kind, subject, time.monotonic())
        try:
            with self.trap[1] if self._is_trapped(kind) else contextlib.nullcontext():
                result = action()
            outcome = (report(result), None, "")
        except Exception as error:
            name = "BackendError" if isinstance(error, rollstore.BackendError) else type(error).__name__
            result, outcome = (
                _FAILED,
                (None, name, "".join(traceback.format_exception(error, limit=-3))[-1500:]),
            )
        self.may_retry = outcome[1] == "BackendError"
        self._send("ended", self.name, time.monotonic(), *outcome)
        return result

    def _is_trapped(self, kind):
        return kind is not None and self.trap[0] == kind and not self.trap[1].tripped

    def run(self):
        while (buffer := self.call("open", lambda: rollstore.open(self.settings, **_STORED))) is _FAILED:
            time.sleep(0.1)
        while not self.stopping:
            self.step(buffer)
            if self._is_trapped("compact") or self.rng.random() < 0.005:
                self.call("compact", buffer.compact)
            if not self._is_trapped(self.trap[0]):
                time.sleep(self.rng.uniform(0, 0.1))
        self.call("close", buffer.close)


class Writer(Role):
    def run(self):
        self._numbers = itertools.count()
        super().run()

    def step(self, buffer):
        name = f"{self.name}/{next(self._numbers)}"
        key = self.rng.choice([name, None])  # only a write with a key may be repeated

        records = records_of(name)
        if _is_served(self.settings) and self.rng.random() < 0.8:
            records = [record | {"ballast": _ballast(record)} for record in records]

        def write():
            return buffer.write(records, key=key, timeout=0.2, **metadata_of(name)).tolist()

        while self.call("write", write, name, list) is _FAILED and key and not self.stopping:
            time.sleep(0.02)


class Reader(Role):
    def step(self, buffer):
        choice = self.rng.choice
        read = {"strategy": choice(["fifo", "fifo", "prioritized"]), "unit": choice([None, Groups()])}
        count = self.rng.randint(1, 6)
        lease = self.call(
            "lease", lambda: buffer.lease(count, partial=True, timeout=0.1, **read), None, _seen
        )
        if lease is _FAILED or not len(lease.batch):
            return
        if self.rng.random() < 0.05:
            ending = ("requeue", lambda: lease.requeue(choice([0, 0.05])))
        else:
            ending = ("ack", lease.ack, _seen(lease))
        # A live handle keeps its leases, so after a failure it has to ask again.
        while self.call(*ending) is _FAILED and self.may_retry:
            time.sleep(0.02)


class Drainer(Reader):
    """Takes what is left, and verifies the storage."""

    def step(self, buffer):
        super().step(buffer)
        stats = self.call("stats", buffer.stats)
        self.stopping = stats is not _FAILED and not stats["size"] and not stats["waiting_writes"]

    def run(self):
        super().run()
        if not (self.settings.get("wrap_in_ray") or _is_served(self.settings)):
            self.call("verify", self._verify, None, list)

    def _verify(self):
        with repair._inspector(make_config(self.settings, {"create": False})) as reader:
            return verification.verify(reader).problems


def _seen(lease):
    batch = lease.batch
    rows = zip(
        batch.ids.tolist(),
        map(_without_ballast, batch.records()),
        batch.priorities,
        batch.versions,
        batch.groups,
        strict=True,
    )
    return [(record_id, r["name"], r["index"], digest(r, *metadata)) for record_id, r, *metadata in rows]


def main(name, roles, settings, connection):
    """Reports go through a socket, where neither a kill nor a file size limit can lose them."""
    logging.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # So that compactions are frequent, and failures reach the caller as often as they are retried away.
    Compaction.least_entries, storage.RETRY_SECONDS = 100, 0.3
    lock = threading.Lock()

    def send(*event):
        with lock:
            connection.send(event)

    def freeze():
        send("frozen")
        os.kill(os.getpid(), signal.SIGSTOP)

    kinds = {"writer": Writer, "reader": Reader, "drainer": Drainer}
    threads = [kinds[role](f"{name}-{role}", settings, send) for role in roles]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        match connection.recv() if connection.poll(0.1) else None:
            case ("freeze in", kind, fraction):
                trap = (kind, Tripwire(fraction, freeze))
                threads[0 if kind == "write" else -1].trap = trap
            case ("die when full",):
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                send("fragile")
            case ("stop",):
                for thread in threads:
                    thread.stopping = True

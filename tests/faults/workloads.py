"""What the workers do. Each workload has its roles and the settings of its buffer."""

import dataclasses
import time

from rollstore._cli import repair
from rollstore._config.config import make_config
from rollstore._repair import verification
from rollstore.units import Groups
from tests.faults.history import ALLOWED_ERRORS, LEASE_SECONDS
from tests.faults.records import FRAMED, ballast_of, metadata_of, records_of, seen_in, update_of
from tests.faults.worker import FAILED, Role


def _is_served(settings):
    return settings["path"].startswith("rollstore")


class Writer(Role):
    calls = ("write",)

    def step(self):
        self.write(self.buffer, self.new_name() + FRAMED * ("frames" in self.settings))

    def write(self, target, name):
        key = self.rng.choice([name, None])  # only a write with a key may be repeated
        records = records_of(name)
        if _is_served(self.settings) and self.rng.random() < 0.4:
            records = [record | {"ballast": ballast_of(record)} for record in records]

        def write():
            return target.write(records, key=key, timeout=0.2, **metadata_of(name)).tolist()

        while self.call("write", write, name, list) is FAILED and key and self.is_working:
            if self.last_error not in ALLOWED_ERRORS:
                return
            self.pause(0.02)


class Reserver(Writer):
    calls = ("reserve", "write", "release")

    def step(self):
        name, buffer = self.new_name(), self.buffer
        count = len(records_of(name)) + self.rng.randint(0, 2)
        if (room := self.call("reserve", lambda: buffer.reserve(count, timeout=0.1), name)) is not FAILED:
            self.call("room", buffer.stats, self.settings["capacity"], lambda s: s["size"] + s["reserved"])
            self.write(room, name)
            self.insist("release", room.release)


class Reader(Role):
    calls = ("lease", "ack")

    def step(self):
        if self.is_trapped("take"):  # only for a signal, since nobody could say what a killed `take` took
            self.call("take", lambda: self.buffer.take(2, timeout=0.1), None, seen_in)
        elif lease := self.lease("lease"):
            self.settle(lease, "ack", lease.ack, seen_in(lease.batch))

    def lease(self, kind, subscription="default"):
        choice, count = self.rng.choice, self.rng.randint(1, 6)
        read = {"strategy": choice(["fifo", "fifo", "prioritized"]), "unit": choice([None, Groups()])}
        read["timeout"] = choice([0, 0, 0.05])

        def lease():
            return self.buffer.lease(count, subscription=subscription, partial=True, **read)

        found = self.call(kind, lease, None, lambda found: seen_in(found.batch))
        return found if found is not FAILED and len(found.batch) else None

    def settle(self, lease, *ending):
        if self.rng.random() < 0.05:
            ending = ("requeue", lambda: lease.requeue(self.rng.choice([0, 0.05])))
        self.insist(*ending)  # a live handle keeps its leases, so after a failure it has to ask again


class Sampler(Reader):
    """Samples come from the handle's cache, where frames are shared among writes."""

    calls = ("sample", "lease", "ack")

    def step(self):
        self.call("sample", lambda: self.buffer.sample(4, timeout=0.1), None, seen_in)
        super().step()


class Scorer(Reader):
    calls = ("score",)

    def step(self):
        if lease := self.lease("scorer's lease", "scorer"):
            stamp, ids = self.new_name(), lease.batch.ids.tolist()
            self.settle(lease, "score", lambda: lease.ack(update=update_of(stamp, ids)), (stamp, ids))


class Trainer(Reader):
    """Sets a mark now and then. It goes back to the newest when it starts, and sometimes later."""

    calls = ("mark", "unmark", "rewind", "ack")

    def begin(self):
        newest = max(self._marks(), default=None)
        self.insist("rewind", lambda: self.buffer.rewind(newest), newest)

    def step(self):
        super().step()
        if self.is_trapped("unmark") or self.wants("mark", 0.25):
            older, name = self._marks(), f"{time.monotonic_ns():020}"
            self.insist("mark", lambda: self.buffer.mark(name), name)
            for each in older:
                self.insist("unmark", lambda each=each: self.buffer.unmark(each), each)
        elif self.wants("rewind", 0.1):
            self.begin()

    def _marks(self):
        return list(self.insist("marks", lambda: self.buffer.stats()["marks"], None, list))


class Editor(Role):
    """Updates and reads the same few records, which stay in the buffer."""

    calls = ("update", "get")

    def begin(self):
        self._ids = [*self._write("board-a"), *self._write("board-b")]

    def _write(self, name):
        def write():
            return self.buffer.write(records_of(name), key=name, **metadata_of(name)).tolist()

        return self.insist("write", write, name, list)

    def step(self):
        self.call("get", lambda: self.buffer.get(self._ids), None, seen_in)
        stamp = self.new_name()
        self.call("update", lambda: self.buffer.update(self._ids, update_of(stamp, self._ids)), stamp)


class Verifier(Role):
    """The last to use a buffer. It verifies the storage, if it has opened that directly."""

    is_working = False

    def run(self):
        super().run()
        if not (self.settings.get("wrap_in_ray") or _is_served(self.settings)):
            self.call("verify", self._verify, None, list)

    def _verify(self):
        with repair._inspector(make_config(self.settings, {"create": False})) as reader:
            return verification.verify(reader).problems


class Drainer(Verifier, Scorer):
    """Takes what is left, until nothing is stored, reserved or waiting."""

    is_working, longest_pause = True, 0.03

    def step(self):
        if "wait_for" in self.settings:
            Scorer.step(self)
        Reader.step(self)
        stats = self.call("stats", self.buffer.stats)
        self.is_working = stats is FAILED or any(stats[key] for key in ("size", "waiting_writes", "reserved"))


@dataclasses.dataclass
class Workload:
    """It has recovered from a fault when each call of `progress` has succeeded again."""

    roles: list
    progress: tuple = ("write", "ack")
    stored: dict = dataclasses.field(default_factory=dict)
    last: type = Drainer

    @property
    def settings(self):
        return {"capacity": 120, "lease_seconds": LEASE_SECONDS} | self.stored


WORKLOADS = {
    "queue": Workload([Reader, Writer, Reader, Writer]),
    "updates": Workload([Editor, Editor], ("update", "get"), last=Verifier),
    "scores": Workload(
        [Scorer, Writer, Scorer, Reader],
        ("write", "score", "ack"),
        {"subscriptions": ["scorer", "default"], "wait_for": {"default": ["stamp"]}},
    ),
    "marks": Workload([Trainer, Writer]),
    "reservations": Workload([Reserver, Reader, Reserver, Writer], stored={"capacity": 40}),
    "frames": Workload([Sampler, Writer, Writer], stored={"frames": {"obs": 0}, "compress": "lz4"}),
}

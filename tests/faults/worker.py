"""A process that uses a buffer, and reports each call before it begins and after it ends."""

import contextlib
import itertools
import logging
import os
import random
import resource
import signal
import tempfile
import threading
import time
import traceback

import rollstore
from rollstore._engine.compaction import Compaction
from rollstore._storage import caller as storage
from tests.faults import tripwire
from tests.faults.history import IN_DOUBT, INTERRUPTED

FAILED = object()


class Role:
    """One handle. A subclass gives `step`, which runs over and over, and `calls`, in which faults land."""

    calls = ()
    longest_pause = 0.8  # any order ends it, so that the work is done when the faults come

    def __init__(self, name, settings, worker):
        self.name, self.settings, self._worker = name, settings, worker
        self.rng, self._numbers = random.Random(name), itertools.count()
        self.buffer, self.last_error = None, None
        self.trap = (None, None)  # a kind of call, and its tripwire

    def new_name(self):
        return f"{self.name}/{next(self._numbers)}"

    def call(self, kind, action, subject=None, report=lambda result: None):
        worker, wire = self._worker, self.trap[1] if self.is_trapped(kind) else None
        worker.send("began", self.name, kind, subject, time.monotonic())
        result, outcome = FAILED, (None, INTERRUPTED, "")
        try:
            with wire or contextlib.nullcontext():
                answer = action()
            result, outcome = answer, (report(answer), None, "")
        except (KeyboardInterrupt, SystemExit):
            worker.unanswered_signal = None
        except Exception as error:
            name = "BackendError" if isinstance(error, rollstore.BackendError) else type(error).__name__
            outcome = (None, name, "".join(traceback.format_exception(error, limit=-3))[-1500:])
        self.last_error = outcome[1]
        was_signalled = wire is not None and wire is worker.signal_wire and wire.tripped
        if was_signalled and worker.unanswered_signal:
            outcome = (None, "SignalLost", f"the program never got {worker.unanswered_signal.name}")
            worker.unanswered_signal = None
        worker.send("ended", self.name, time.monotonic(), *outcome)
        if was_signalled:
            worker.send("signalled")
        if worker.is_terminated and kind != "close":
            raise SystemExit
        return result

    def insist(self, *call):
        """Repeats a call for as long as its outcome is in doubt."""
        while (result := self.call(*call)) is FAILED and self.last_error in IN_DOUBT:
            self.pause(0.02)
        return result

    def is_trapped(self, kind):
        return kind is not None and self.trap[0] == kind and not self.trap[1].tripped

    def wants(self, kind, chance):
        return self.is_trapped(kind) or self.rng.random() < chance

    def pause(self, seconds):
        self._worker.pause(0 if self.is_trapped(self.trap[0]) else seconds)

    @property
    def is_working(self):
        return self._worker.orders == "work"

    def begin(self):
        """Before the first step."""

    def run(self):
        with contextlib.suppress(SystemExit):
            while (buffer := self.call("open", lambda: rollstore.open(self.settings))) is FAILED:
                self.pause(0.1)
            self.buffer = buffer
            try:
                self.begin()
                while self.is_working:
                    self.step()
                    if self.wants("compact", 0.005):
                        self.call("compact", buffer.compact)
                    self.pause(self.rng.uniform(0, self.longest_pause))
                self._worker.rest()
            finally:
                self.call("close", buffer.close)


class Worker:
    """The first role has the main thread, so it gets the signals. It reads the orders between its calls."""

    def __init__(self, name, roles, settings, connection):
        self._connection, self._sending = connection, threading.Lock()
        self._roles = [role(f"{name}-{role.__name__}", settings, self) for role in roles]
        self.orders, self._resting = "work", []
        self.signal_wire, self.unanswered_signal, self.is_terminated = None, None, False

    def run(self):
        threads = [threading.Thread(target=role.run, daemon=True) for role in self._roles[1:]]
        for thread in threads:
            thread.start()
        self._roles[0].run()
        for thread in threads:
            thread.join()

    def send(self, *event):
        """Through a socket, where neither a kill nor a file size limit can lose it."""
        with self._sending:
            self._connection.send(event)

    def pause(self, seconds):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(min(seconds, 0.1))
            return
        while self._connection.poll(seconds):
            self._obey(*self._connection.recv())
            seconds = 0

    def rest(self):
        """Keeps the handle open, so that whatever it holds by mistake stays held."""
        self._resting.append(None)
        if len(self._resting) == len(self._roles):
            self.send("resting")
        while self.orders != "stop":
            self.pause(0.1)

    def _obey(self, *order):
        match order:
            case ("freeze in", kind, fraction):
                role = next((role for role in self._roles if kind in role.calls), self._roles[-1])
                role.trap = (kind, tripwire.Tripwire(fraction, self._freeze))
            case ("signal in", kind, fraction, number):
                signal.signal(number, self._handle)
                wire = tripwire.Tripwire(fraction, lambda: self._signal(number), tripwire.where_handlers_run)
                self.signal_wire, self._roles[0].trap = wire, (kind, wire)
            case ("die when full",):
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                self.send("fragile")
            case ("rest" | "stop" as orders,):
                self.orders = orders

    def _freeze(self):
        self.send("frozen")
        os.kill(os.getpid(), signal.SIGSTOP)

    def _signal(self, number):
        self.unanswered_signal = number
        signal.raise_signal(number)

    def _handle(self, number, _):
        """Raises as usual, but not in the worker's own code, where that would garble the report."""
        if number == signal.SIGTERM:
            self._save()
            self.is_terminated = True
        if any(tripwire.is_rollstore(frame) for frame, _ in traceback.walk_stack(None)):
            raise SystemExit if self.is_terminated else KeyboardInterrupt
        self.unanswered_signal = None

    def _save(self):
        """As a job does when it is preempted: the handler uses the handle that it has interrupted."""
        role = self._roles[0]
        handler = Role(f"{role.name}-handler", role.settings, self)
        with tempfile.TemporaryDirectory(prefix="rollstore-faults-") as folder:
            handler.call("snapshot", lambda: role.buffer.snapshot(f"{folder}/saved"))


def main(name, roles, settings, environment, connection):
    os.environ.update(environment)  # a site may have been set up after the process that this is forked from
    logging.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # So that compactions are frequent, and failures reach the caller as often as they are retried away.
    Compaction.least_entries, storage.RETRY_SECONDS = 100, 0.3
    Worker(name, roles, settings, connection).run()

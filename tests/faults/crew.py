"""Starts the workers of one buffer, and gathers their reports into a history."""

import itertools
import multiprocessing
import os
import threading
import time

import psutil

from tests.faults import worker
from tests.faults.history import KILLED, LONGEST_CALL, Call

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["s3fs", *(f"tests.faults.{name}" for name in ("faults", "sites", "warm"))])
_starting = threading.Lock()  # starting a process also polls the others, which is not thread-safe


class Stalled(Exception):
    pass


def happens(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def wait_for(condition, what, seconds=LONGEST_CALL):
    if not happens(condition, seconds):
        raise Stalled(f"waited {seconds} s for {what}")


class Member:
    def __init__(self, name, roles, settings, calls):
        self.roles, self._calls = roles, calls
        self.notices = set()
        self.last_ended = dict.fromkeys((f"{name}-{role.__name__}" for role in roles), 0.0)
        self._open = {}
        self._connection, theirs = processes.Pipe()
        self._process = processes.Process(
            target=worker.main, args=(name, roles, settings, dict(os.environ), theirs), daemon=True
        )
        with _starting:
            self._process.start()
        theirs.close()
        self.process = psutil.Process(self._process.pid)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @property
    def has_exited(self):
        return not self._listener.is_alive()

    def _listen(self):
        while True:
            try:
                event = self._connection.recv()
            except (EOFError, OSError):
                return
            match event:
                case ("began", caller, *details):
                    self._calls.append(self._open.setdefault(caller, Call(caller, *details)))
                case ("ended", caller, ended, *outcome):
                    call = self._open.pop(caller)
                    call.result, call.error, call.message = outcome
                    call.ended = ended
                    if caller in self.last_ended:  # which a signal handler is not
                        self.last_ended[caller] = ended
                case (notice,):
                    self.notices.add(notice)

    def tell(self, *command):
        try:
            self._connection.send(command)
        except OSError:
            raise Stalled("a worker died by itself") from None

    def await_notice(self, notice):
        wait_for(lambda: notice in self.notices or self.has_exited, f"a worker to be {notice}")
        if notice not in self.notices:
            raise Stalled("a worker died by itself")
        self.notices.remove(notice)

    def freeze_in(self, kind, fraction):
        """Returns once it has stopped itself with SIGSTOP, this far into a call of this kind."""
        self.tell("freeze in", kind, fraction)
        self.await_notice("frozen")
        wait_for(lambda: self.process.status() == psutil.STATUS_STOPPED, "a worker to stop")

    def signal_in(self, kind, fraction, number):
        """Returns once it has got the signal this far into a call of this kind, and that call has ended."""
        self.tell("signal in", kind, fraction, number)
        self.await_notice("signalled")

    def kill(self, excused=True):
        """The calls that it was in count as ended only if the kill is a fault."""
        self._process.kill()
        self._listener.join()
        with _starting:
            self._process.join()
            self._process.close()
        self._connection.close()
        for call in self._open.values() if excused else ():
            call.error, call.ended = KILLED, time.monotonic()


class Crew:
    def __init__(self, settings, workload, seed):
        self._settings, self.workload = settings | workload.settings, workload
        self._names = (f"{seed}.{number}" for number in itertools.count())
        self.calls, self.members = [], []

    def add(self, *roles):
        self.members.append(Member(next(self._names), roles, self._settings, self.calls))
        return self.members[-1]

    def dismiss(self, member, excused=True):
        self.members.remove(member)
        member.kill(excused)

    def wake(self):
        """Has each worker take its next step now."""
        for member in self.members:
            member.tell("wake")

    def watch(self, condition):
        """A function that tells whether some call from now on has met the condition."""
        start = len(self.calls)
        return lambda: any(map(condition, self.calls[start:]))

    def await_recovery(self):
        """Without this, the next kill would hide a call that hangs."""
        now, start = time.monotonic(), len(self.calls)
        self.wake()

        def recovered():
            if any(member.has_exited for member in self.members):
                raise Stalled("a worker died by itself")
            return all(min(member.last_ended.values()) > now for member in self.members)

        def progressed():
            return {call.kind for call in self.calls[start:] if call.succeeded} >= set(self.workload.progress)

        wait_for(recovered, "every call to end")
        wait_for(progressed, f"a successful {' and '.join(self.workload.progress)}")

    def finish(self, alone=False, seconds=LONGEST_CALL):
        """Empties the buffer beside the idle workers, so that it shows if one holds what it should not.

        With `alone` they leave first, for storage that only one process can open.
        """
        for member in self.members:
            member.tell("rest")
        for member in self.members:
            member.await_notice("resting")
        if alone:
            self._stop()
        last = self.add(self.workload.last)
        wait_for(lambda: "resting" in last.notices, "the buffer to be empty", seconds)
        self._stop()

    def _stop(self):
        for member in self.members:
            member.tell("stop")
        wait_for(lambda: all(member.has_exited for member in self.members), "the workers to finish")
        self.close()

    def close(self):
        while self.members:
            self.members.pop().kill(excused=False)

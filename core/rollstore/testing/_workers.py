"""Threads and processes that work for a guarantee, and that cannot make it wait for ever."""

import contextlib
import functools
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import IO, Any, TypeVar, cast

from rollstore.testing._expecting import PATIENCE, Broken, describe, expect

T = TypeVar("T")

# Not multiprocessing: a fork would copy the drivers' threads, and a spawn would run the user's script again.
_PROGRAM = """
import os, pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
from rollstore.testing._workers import serve
serve(sys.stdin.buffer, replies)
"""


def in_thread(what: str, function: Callable[..., T], *args: Any) -> Callable[[], T]:
    """Start a call, and give a function that waits for its result."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    def result() -> T:
        expect(wait([future], PATIENCE).done, f"{what} did not return within {PATIENCE:g} s")
        return future.result()

    threading.Thread(target=work, name="rollstore-check", daemon=True).start()
    return result


def _messages(stream: IO[bytes]) -> Iterator[tuple[str, Any]]:
    """Until the other end closes, or dies in the middle of one."""
    with stream, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)


def _send(stream: IO[bytes], kind: str, value: Any) -> None:
    pickle.dump((kind, value), stream)
    stream.flush()


def in_fork(work: Callable[[Callable[[Any], None]], T]) -> tuple[list[Any], T | None]:
    """Run `work(report)` in a fork. Gives what it reported, and its result or None after a SIGKILL.

    Only for a `Process` that has opened no storage.
    """
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(math.ceil(PATIENCE))  # or one that hangs would outlive the kit
            replies = os.fdopen(writing, "wb")
            try:
                _send(replies, "result", work(functools.partial(_send, replies, "report")))
            except Exception as error:
                _send(replies, "error", describe(error))
        finally:
            os._exit(0)
    os.close(writing)
    messages = list(_messages(os.fdopen(reading, "rb")))
    status, last = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), dict(messages)
    expect("error" not in last, last.get("error", ""))
    expect("result" in last or status == -signal.SIGKILL, f"it exited with status {status}")
    return [value for kind, value in messages if kind == "report"], last.get("result")


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """In the child: run one generator, and send each value that it yields."""
    send = functools.partial(_send, replies)
    try:
        job, args = pickle.load(requests)
        for value in job(requests.read, *args):
            send("value", value)
    except Exception as error:
        send("error", describe(error))
    else:
        send("end", None)


class Process:
    """Runs `job(pause, *args)`, a generator. Its `pause()` blocks until `resume` is called here."""

    def __init__(self, job: Callable[..., Iterator[Any]], *args: Any) -> None:
        command = [sys.executable, "-c", _PROGRAM]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._requests = cast(IO[bytes], self._child.stdin)
        self._replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._killed = False
        self._listened = in_thread("a process", self._listen)
        self._requests.write(pickle.dumps(sys.path) + pickle.dumps((job, args)))
        self._requests.flush()

    def _listen(self) -> None:
        for message in _messages(cast(IO[bytes], self._child.stdout)):
            self._replies.put(message)
        status = self._child.wait()
        self._replies.put(("end", None) if self._killed else ("error", f"it exited with status {status}"))

    def __iter__(self) -> "Process":
        return self

    def __next__(self) -> Any:
        try:
            kind, value = self._replies.get(timeout=PATIENCE)
        except queue.Empty:
            raise Broken(f"another process got no further for {PATIENCE:g} s") from None
        if kind == "end":
            raise StopIteration
        expect(kind == "value", f"another process failed: {value}")
        return value

    def resume(self) -> None:
        self._requests.close()

    def kill(self) -> None:
        """SIGKILL. What it sent before can still be read."""
        self._killed = True
        self._child.kill()
        self._listened()
        self.resume()

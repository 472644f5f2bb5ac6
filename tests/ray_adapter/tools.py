import contextlib
import subprocess
import sys
import time

PATIENCE = 90


def numbered(numbers):
    return [{"number": number} for number in numbers]


def numbers_of(batch):
    return [record["number"] for record in batch.records()]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def actor_of(name):
    import ray

    return ray.get_actor(f"rollstore:{name}")


def kill_actor(name):
    """With SIGKILL, from inside. Ray then restarts it."""
    import os
    import signal

    import ray

    def pid():
        with contextlib.suppress(ray.exceptions.ActorUnavailableError):
            return ray.get(actor_of(name).__ray_call__.remote(lambda _: os.getpid()), timeout=PATIENCE)

    found = []
    wait_until(lambda: found.append(pid()) or found[-1])
    os.kill(found[-1], signal.SIGKILL)


@contextlib.contextmanager
def driver(program, *arguments):
    """Another program. It finds the test's cluster through RAY_ADDRESS."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()

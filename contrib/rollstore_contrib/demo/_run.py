"""The course of the demo: start everyone, kill two of them, resume, and check the books."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollstore import Buffer
from rollstore.plugins import redact
from rollstore_contrib.demo import _roles
from rollstore_contrib.demo._logs import Audit
from rollstore_contrib.demo._policy import Policy
from rollstore_contrib.demo._processes import Crew
from rollstore_contrib.demo._progress import Display
from rollstore_contrib.demo._storage import scratch_buffer

_GREEDY_EPISODES = 20


def run(storage: str | None, steps: int, in_ray: bool) -> dict[str, Any]:
    start, batch_size = time.monotonic(), min(2000, steps // 20)
    with tempfile.TemporaryDirectory(prefix="rollstore-demo-") as name:
        folder = Path(name)
        storage = storage or f"sqlite:///{folder}/demo.db"
        Policy().save(folder / _roles.POLICY_FILE)
        audit = Audit(folder)
        with (
            # A short queue holds the collectors back, which keeps their experience fresh.
            scratch_buffer(storage, 2 * batch_size, in_ray) as buffer,
            contextlib.closing(Crew(buffer)) as crew,
            Display(steps) as display,
        ):
            place = f"{buffer.name} at {redact(storage)}"
            display.say(f"{_roles.COLLECTORS} collectors and a learner play CartPole-v1 through {place}")
            killed = _train(buffer, crew, audit, display, steps, batch_size)
        returns = _roles.greedy_returns(folder, _GREEDY_EPISODES)
    return {
        "storage": redact(storage),
        "mean_return": statistics.fmean(returns),
        "episodes": len(returns),
        **audit.counts(),
        "killed": killed,
        "seconds": round(time.monotonic() - start, 1),
    }


def _train(
    buffer: Buffer, crew: Crew, audit: Audit, display: Display, steps: int, batch_size: int
) -> list[str]:
    def wait_until(done: Callable[[set[str]], object]) -> None:
        while True:
            running = crew.running()
            audit.catch_up()
            display.show(audit)
            if done(running):
                return
            time.sleep(0.05)

    def start_collector(number: int) -> None:
        role = _roles.collector_role(number)
        played = len(audit.offered.get(role, ()))
        crew.start(role, _roles.collect, audit.folder, number, played, steps // _roles.COLLECTORS)

    for number in range(_roles.COLLECTORS):
        start_collector(number)
    # It stops a third of the way, and the full queue stops the collectors: no victim can finish early.
    crew.start("learner", _roles.learn, audit.folder, batch_size, steps // 3 // batch_size)

    victim = _roles.collector_role(0)
    wait_until(lambda _: len(audit.stored) >= steps // 6)
    display.say(f"SIGKILL to {victim} (pid {crew.kill(victim)}); a new one takes over", "yellow")
    audit.catch_up()
    start_collector(0)

    wait_until(lambda _: audit.held)
    pid = crew.kill("learner")
    display.say(f"SIGKILL to the learner (pid {pid}), which holds {len(audit.held):,} records", "yellow")
    crew.start("learner", _roles.learn, audit.folder, batch_size, None)
    wait_until(lambda running: audit.held <= audit.trained.keys() or running <= {"learner"})
    if audit.held <= audit.trained.keys():
        display.say("A new learner has loaded the policy and received those records", "green")

    wait_until(lambda running: running <= {"learner"})
    # The stream ends when its last writer leaves. This process stands for all collectors, dead ones included.
    buffer.acquire()
    buffer.release()
    wait_until(lambda running: not running)
    return [victim, "learner"]

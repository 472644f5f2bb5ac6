"""Starts the processes, kills a rollout worker and the trainer on the way, and checks what became of it all.

tasks -> 2 rollout workers -> rollouts -> 2 trainer ranks -> checkpoint
                               |    |
                          reward    reference
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rollstore
from rollstore_contrib.demo._storage import scratch_buffer
from rollstore_contrib.demo.llm import _checkpoints as checkpoints
from rollstore_contrib.demo.llm._crew import ForkedCrew
from rollstore_contrib.demo.llm._evidence import audit, waits_to_be_killed
from rollstore_contrib.demo.llm._model import LanguageModel
from rollstore_contrib.demo.llm._task import GROUP_SIZE, add_rewards, grade, make_tasks
from rollstore_contrib.demo.llm._trainer import RANKS, train
from rollstore_contrib.demo.llm._workers import add_reference_logprobs, roll_out

_TASKS, _TEST_TASKS = 160, 24
_WORKERS_LAST_ROUND, _TRAINERS_LAST_STEP = 2, 4
_CAPACITY, _LEASE_SECONDS = 24 * GROUP_SIZE, 10
_PIPELINE: dict[str, Any] = {
    "subscriptions": ["reward", "reference", "trainer"],
    "wait_for": {"reference": ["reward"], "trainer": ["reward", "reference"]},
    "indexed": ["tokens", "reward"],
    "lease_seconds": _LEASE_SECONDS,
}


def run(model_name: str, storage: str | None, in_ray: bool) -> dict[str, Any]:
    started = time.monotonic()
    try:
        model = LanguageModel(model_name)  # before the others, so that only one process downloads it
    except (OSError, ValueError) as error:
        raise rollstore.ConfigError(f"cannot load the model {model_name!r}: {error}") from error
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollstore-demo-")))
        tasks = stack.enter_context(
            rollstore.open(folder / "tasks.db", name="tasks", indexed=["level"], lease_seconds=_LEASE_SECONDS)
        )
        rollouts = stack.enter_context(
            scratch_buffer(storage or str(folder / "rollouts.db"), _CAPACITY, in_ray)
        )
        rollouts.reconfigure(**_PIPELINE)
        with tasks.writer() as writer:
            writer.write(make_tasks(_TASKS, seed=0))
        rollouts.mark("step-0", "trainer")
        crew = stack.enter_context(contextlib.closing(ForkedCrew(rollouts, [__name__, *model.modules])))
        pipeline = _Pipeline(crew, tasks, model_name, folder)
        rollouts.acquire()
        pipeline.start()
        before = _mean_reward(model)
        pipeline.supervise(until_done={"rollout-0", "rollout-1"})
        rollouts.release()
        pipeline.supervise(until_done={"rank-0", "rank-1"})
        model.load(checkpoints.load(folder)["weights"])
        return {
            "reward_before": before,
            "reward_after": _mean_reward(model),
            **audit(folder, _TASKS, GROUP_SIZE, rollouts.stats()["dropped"]["trainer"]),
            "seconds": time.monotonic() - started,
        }


def _mean_reward(model: LanguageModel) -> float:
    """Of sampled answers to tasks of all levels, drawn apart from those for training."""
    tasks = make_tasks(_TEST_TASKS, seed=1)
    torch.manual_seed(0)
    groups = model.generate([task["prompt"] for task in tasks], [task["level"] for task in tasks], GROUP_SIZE)
    pairs = zip(groups, tasks, strict=True)
    return float(np.mean([grade(each["answer"], task["words"]) for group, task in pairs for each in group]))


class _Pipeline:
    def __init__(self, crew: ForkedCrew, tasks: rollstore.Buffer, model_name: str, folder: Path) -> None:
        self._crew, self._tasks, self._model_name, self._folder = crew, tasks, model_name, folder
        self._ranks = [f"rank-{rank}" for rank in range(RANKS)]
        self._worker_was_killed = self._trainer_was_killed = False

    def start(self) -> None:
        self._start_worker("rollout-0", 0, _WORKERS_LAST_ROUND)
        self._start_worker("rollout-1", 1, None)
        self._crew.start("reward", add_rewards)
        self._crew.start("reference", add_reference_logprobs, self._model_name)
        self._start_trainer("first-meeting", _TRAINERS_LAST_STEP)

    def _start_worker(self, role: str, seed: int, last_round: int | None) -> None:
        self._crew.start(role, roll_out, self._tasks, self._model_name, self._folder, seed, last_round)

    def _start_trainer(self, meeting: str, last_step: int | None) -> None:
        for rank, role in enumerate(self._ranks):
            self._crew.start(role, train, rank, self._model_name, self._folder, meeting, last_step)

    def supervise(self, until_done: set[str]) -> None:
        while self._crew.running() & until_done:
            if not self._worker_was_killed and waits_to_be_killed(self._folder, "rollout-0"):
                self._worker_was_killed = True
                self._kill(["rollout-0"], "a rollout worker, with its groups half written")
                self._start_worker("rollout-0", 2, None)
            if not self._trainer_was_killed and all(waits_to_be_killed(self._folder, r) for r in self._ranks):
                self._trainer_was_killed = True
                self._kill(self._ranks, "both ranks of the trainer, just before a checkpoint")
                self._start_trainer("second-meeting", None)
            time.sleep(0.05)

    def _kill(self, roles: list[str], whom: str) -> None:
        for role in roles:
            self._crew.kill(role)
        print(f"SIGKILL to {whom}", file=sys.stderr)


def summary(result: dict[str, Any]) -> str:
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in result["dropped"].items()) or "none"
    repeated = " and ".join(map(str, result["repeated_steps"]))
    records = "OTHER records" if result["changed_steps"] else "the same records"
    repeats = f"Steps {repeated} were repeated, with {records}" if repeated else "No step was repeated"
    return (
        "Mean reward on test tasks: {reward_before:.2f} before, {reward_after:.2f} after {steps} steps.\n"
        "Rollouts, checked against the ranks' own logs:\n"
        "  {generated:,} generated, {trained:,} trained on, {lost:,} lost, {trained_twice:,} used twice\n"
        "  dropped and counted: {0}\n"
        "  {tokens_by_rank[0]:,} tokens on rank 0 and {tokens_by_rank[1]:,} on rank 1\n"
        "{1}.\nIt took {seconds:.0f} s."
    ).format(dropped, repeats, **result)

"""The data path of asynchronous GRPO, on one buffer. Any of its child processes may be killed at any time.

    rollout workers write groups -> reward workers add "reward" -> the trainer -> checkpoint.json

Run it as `python grpo.py SOLUTIONS FOLDER`. Recorded answers stand in for a model: each line of SOLUTIONS
has a `question`, a `ground_truth` and several objects with a `solution`, as in GSM8K's model solutions.
"""

import contextlib
import itertools
import json
import multiprocessing
import sys
import time
from pathlib import Path

import rollstore
from rollstore.units import Groups

GROUPS_PER_STEP, STEPS_BETWEEN_CHECKPOINTS, MAX_STALENESS, WORKERS = 16, 2, 4, 2
SETTINGS = {
    "subscriptions": ["scorer", "trainer"],
    "wait_for": {"trainer": ["reward"]},
    "indexed": ["reward"],
    "capacity": 2 * GROUPS_PER_STEP * 4,  # a short queue holds the workers back, so little grows stale
    "lease_seconds": 5,
}


def load(checkpoint):
    return json.loads(checkpoint.read_text())


def save(queue, checkpoint, state):
    """In this order, a saved checkpoint always has its mark."""
    mark = f"step-{state['version']}"
    queue.mark(mark, "trainer")
    checkpoint.with_suffix(".draft").write_text(json.dumps(state))
    checkpoint.with_suffix(".draft").replace(checkpoint)
    for older in queue.stats()["marks"].keys() - {mark}:
        queue.unmark(older)


def roll_out(queue, checkpoint, problems, turn):
    for number, problem in problems:
        answers = [value["solution"] for value in problem.values() if isinstance(value, dict)]
        with queue.reserve(len(answers)) as room:
            version = load(checkpoint)["version"]  # a real worker would load these weights, and generate
            records = [{"truth": problem["ground_truth"], "answer": answer} for answer in answers]
            # With the key, a worker that starts again stores nothing twice.
            room.write(records, group=number, version=version, key=f"{turn}/{number}")


def grade(rollout):
    answer, truth = (rollout[name].rpartition("A:")[2].replace(",", "") for name in ("answer", "truth"))
    return float(answer.strip() == truth.strip())


def score(queue):
    with contextlib.suppress(rollstore.EndOfStream):
        while True:
            lease = queue.lease(4, unit=Groups(), subscription="scorer")
            lease.ack(update={"reward": [grade(rollout) for rollout in lease.batch.records()]})


def train(queue, checkpoint):
    state = load(checkpoint)
    queue.rewind(f"step-{state['version']}", "trainer", max_version=state["version"])
    with contextlib.suppress(rollstore.EndOfStream):
        while True:
            batch = queue.take(
                GROUPS_PER_STEP,
                unit=Groups(varied="reward"),  # equal rewards would teach nothing
                subscription="trainer",
                min_version=state["version"] - MAX_STALENESS,
            )
            for group in batch.units():
                time.sleep(0.004)  # a real trainer would follow the advantages, reward - reward.mean()
                staleness = state["version"] - int(group.versions.min())
                state["trained"].append([group.groups[0], group["reward"].tolist(), staleness])
            state["version"] += 1
            if state["version"] % STEPS_BETWEEN_CHECKPOINTS == 0:
                save(queue, checkpoint, state)
    save(queue, checkpoint, state)


def start(work, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=work, args=arguments, daemon=True)
    process.start()
    print(f"{work.__name__} started: pid {process.pid}", flush=True)
    return process


def supervise(queue, writers, readers):
    """Restart each job that is killed, and end the stream when the writers are done."""
    queue.acquire()
    running = {start(*job): job for job in writers + readers}
    while running:
        time.sleep(0.05)
        for ended in [process for process in running if process.exitcode is not None]:
            job = running.pop(ended)
            if ended.exitcode > 0:
                sys.exit(f"{job[0].__name__} failed")
            if ended.exitcode < 0:
                running[start(*job)] = job
            if job in writers and not any(other in writers for other in running.values()):
                queue.release()


def main(solutions, folder):
    problems = [json.loads(line) for line in solutions.read_text(encoding="utf-8").splitlines()]
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = folder / "checkpoint.json"
    with rollstore.open(folder / "grpo.db", **SETTINGS) as queue:
        if not checkpoint.exists():
            save(queue, checkpoint, {"version": 0, "trained": []})
        # The trainer drops groups that are too stale, so go round again until it has dropped none.
        for turn in itertools.count():
            stale = queue.stats()["dropped"]["trainer"]["stale"]
            trained = {number for number, _, _ in load(checkpoint)["trained"]}
            left = [(number, problem) for number, problem in enumerate(problems) if number not in trained]
            writers = [(roll_out, queue, checkpoint, left[i::WORKERS], turn) for i in range(WORKERS)]
            supervise(queue, writers, [(score, queue)] * WORKERS + [(train, queue, checkpoint)])
            if queue.stats()["dropped"]["trainer"]["stale"] == stale:
                break
    rewards = [rewards for _, rewards, _ in load(checkpoint)["trained"]]
    correct = sum(map(sum, rewards))
    print(f"trained on {len(rewards)} groups with {correct:.0f} correct answers; {stale} answers were stale")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

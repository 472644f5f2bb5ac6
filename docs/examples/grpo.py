"""The data path of asynchronous GRPO. Any of its child processes may be killed at any time.

    rollout workers -> "rollouts" -> reward workers -> "scored" -> trainer -> checkpoint.json

Run it as `python grpo.py SOLUTIONS FOLDER`. Recorded answers stand in for a model: each line of SOLUTIONS
has a `question`, a `ground_truth` and several objects with a `solution`, as in GSM8K's model solutions.
"""

import json
import multiprocessing
import sys
import time
from itertools import pairwise
from pathlib import Path

import rollstore
from rollstore.units import Groups
from rollstore_contrib.hooks import DropEqualRewardGroups

GROUPS_PER_STEP, MAX_STALENESS, WORKERS = 16, 4, 2


def load(checkpoint):
    return json.loads(checkpoint.read_text()) if checkpoint.exists() else {"version": 0, "trained": {}}


def leases(queue, groups, min_version=lambda: None):
    while True:
        try:
            yield queue.lease(groups, unit=Groups(), min_version=min_version())
        except rollstore.EndOfStream:
            return


def split(batch):
    return [batch.select(slice(*bounds)) for bounds in pairwise(batch.offsets)]


def roll_out(problems, rollouts, checkpoint):
    for number, problem in problems:
        version = load(checkpoint)["version"]  # a real worker would load these weights, and generate
        answers = [value["solution"] for value in problem.values() if isinstance(value, dict)]
        prompt = {"question": problem["question"], "truth": problem["ground_truth"]}
        rollouts.write([prompt | {"answer": answer} for answer in answers], group=number, version=version)


def grade(rollout):
    answer, truth = (rollout[name].rpartition("A:")[2].replace(",", "") for name in ("answer", "truth"))
    return float(answer.strip() == truth.strip())


def score(rollouts, scored):
    for lease in leases(rollouts, 4):
        with lease:  # acknowledged only after the scores are stored
            for group in split(lease.batch):
                rewards = [grade(rollout) for rollout in group.records()]
                # The batch keeps its group and version. The key makes a repeat after a crash harmless.
                scored.write(group.with_columns(reward=rewards), key=group.ids[0])


def train(scored, checkpoint):
    state = load(checkpoint)
    for lease in leases(scored, GROUPS_PER_STEP, min_version=lambda: state["version"] - MAX_STALENESS):
        with lease:  # acknowledged only after the checkpoint is saved
            # A crash between the two brings groups again, and the checkpoint knows them.
            groups = [group for group in split(lease.batch) if str(group.groups[0]) not in state["trained"]]
            for group in groups:
                time.sleep(0.004)  # a real trainer would follow the advantages, reward - reward.mean()
                staleness = state["version"] - int(group.versions.min())
                state["trained"][str(group.groups[0])] = {
                    "rewards": group["reward"].tolist(),
                    "staleness": staleness,
                }
            state["version"] += 1
            draft = checkpoint.with_suffix(".draft")
            draft.write_text(json.dumps(state))
            draft.replace(checkpoint)


def start(work, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=work, args=arguments, daemon=True)
    process.start()
    print(f"{work.__name__} started: pid {process.pid}", flush=True)
    return process


def supervise(stages):
    """Restart each job that is killed. When a stage is done, end the stream that it writes to."""
    for output, _ in stages[:-1]:
        output.acquire()
    running = [(output, {start(*job): job for job in jobs}) for output, jobs in stages]
    while any(processes for _, processes in running):
        time.sleep(0.05)
        for output, processes in running:
            for ended in [process for process in processes if process.exitcode is not None]:
                job = processes.pop(ended)
                if ended.exitcode > 0:
                    sys.exit(f"{job[0].__name__} failed")
                if ended.exitcode < 0:
                    processes[start(*job)] = job
                if output and not processes:
                    output.release()


def main(solutions, folder):
    problems = [json.loads(line) for line in solutions.read_text(encoding="utf-8").splitlines()]
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = folder / "checkpoint.json"
    # Short queues hold the rollout workers back, so few groups grow stale.
    storage = {"path": folder / "grpo.db", "max_groups": 2 * GROUPS_PER_STEP, "lease_seconds": 5}
    with (
        rollstore.open(storage, name="rollouts") as rollouts,
        rollstore.open(storage, name="scored", hooks=[DropEqualRewardGroups()]) as scored,
    ):
        stale = None
        # The trainer drops groups that are too stale, so go round again until it has dropped none.
        while stale != scored.stats()["totals"]["stale"]:
            stale = scored.stats()["totals"]["stale"]
            trained = load(checkpoint)["trained"]
            left = [(n, problem) for n, problem in enumerate(problems) if str(n) not in trained]
            supervise(
                [
                    (rollouts, [(roll_out, left[i::WORKERS], rollouts, checkpoint) for i in range(WORKERS)]),
                    (scored, [(score, rollouts, scored)] * WORKERS),
                    (None, [(train, scored, checkpoint)]),
                ]
            )
    groups = load(checkpoint)["trained"].values()
    correct = sum(sum(group["rewards"]) for group in groups)
    print(f"trained on {len(groups)} groups with {correct:.0f} correct answers; {stale} answers were stale")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

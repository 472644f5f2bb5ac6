import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import rollstore

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "docs/examples"
GSM8K = ROOT.parent / "shared/data/llm/gsm8k_model_solutions.jsonl"

pytestmark = pytest.mark.slow


def test_dqn_learns_cartpole():
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, EXAMPLES / "dqn.py"], text=True, env=environment)
    assert float(re.search(r"over 20 episodes: (\S+)", output)[1]) >= 100


@pytest.mark.torch
def test_dqn_learns_to_catch_from_pixels():
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, EXAMPLES / "dqn_pixels.py"], text=True, env=environment)
    staying, learned = map(int, re.findall(r"(\d+)%", output))
    assert staying <= 20 and learned >= 80


def figures_of(example):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, EXAMPLES / example], text=True, env=environment)
    return [float(line.rpartition(": ")[2]) for line in output.splitlines()]


@pytest.mark.torch
def test_a_recurrent_learner_remembers_its_cue_and_keeps_the_stored_states_fresh():
    written_back, as_collected, right_answers = figures_of("recurrent.py")
    assert written_back < as_collected / 5 and right_answers >= 0.95


def test_hindsight_replay_solves_bit_flipping_and_plain_replay_does_not():
    with_hindsight, plain = figures_of("bit_flipping.py")
    assert with_hindsight >= 0.8 and plain <= 0.05


def kill_a_reward_worker_and_the_trainer(program, folder):
    pids = {}
    while "train" not in pids:
        role, pid = re.match(r"(\w+) started: pid (\d+)", program.stdout.readline()).groups()
        pids[role] = int(pid)
    # The trainer has work that no checkpoint holds, and each reward worker a lease on 4 groups of 4.
    moments = {
        "train": lambda stats: any(mark["records"] >= 200 for mark in stats["marks"].values()),
        "score": lambda stats: stats["subscriptions"]["scorer"]["leased"] == 32,
    }
    for role, has_come in moments.items():
        with rollstore.open(folder / "grpo.db", create=False) as queue:
            while not has_come(queue.stats()):
                assert program.poll() is None
                time.sleep(0.002)
            os.kill(pids[role], signal.SIGKILL)


def trained_groups(solutions, folder, kill):
    """Run the example, check it against the file's own grades, and give each trained group's rewards."""
    command = [sys.executable, EXAMPLES / "grpo.py", solutions, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as program:
        try:
            if kill:
                kill_a_reward_worker_and_the_trainer(program, folder)
            output = program.stdout.read()
            assert program.wait() == 0
        finally:
            program.send_signal(signal.SIGINT)  # so that it ends its children
    if kill:
        assert {line.split()[0] for line in output.splitlines()[:2]} == {"score", "train"}
    grades = [
        [value["is_correct"] for value in json.loads(line).values() if isinstance(value, dict)]
        for line in solutions.read_text().splitlines()
    ]
    trained = json.loads((folder / "checkpoint.json").read_text())["trained"]
    rewards = {number: group for number, group, _ in trained}
    assert len(rewards) == len(trained)
    assert rewards == {number: group for number, group in enumerate(grades) if len(set(group)) > 1}
    assert max(staleness for _, _, staleness in trained) <= 4
    return list(rewards.values())


def test_grpo_trains_on_each_mixed_group(tmp_path):
    with open(tmp_path / "solutions.jsonl", "w") as file:
        for n in range(100):
            answers = {
                f"model{i}": {"solution": f"A: {n + (i >= n % 5)}", "is_correct": i < n % 5} for i in range(4)
            }
            print(json.dumps({"question": f"{n} + 0?", "ground_truth": f"A: {n}", **answers}), file=file)
    groups = trained_groups(tmp_path / "solutions.jsonl", tmp_path, kill=False)
    assert (len(groups), sum(map(sum, groups))) == (60, 20 * (1 + 2 + 3))


@pytest.mark.skipif(not GSM8K.exists(), reason="needs ../shared/data")
def test_grpo_loses_no_group_of_gsm8k_when_a_reward_worker_and_the_trainer_are_killed(tmp_path):
    groups = trained_groups(GSM8K, tmp_path, kill=True)
    assert (len(groups), set(map(len, groups)), sum(map(sum, groups))) == (731, {4}, 1377)

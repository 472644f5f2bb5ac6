"""TRL's own training loop and rollout worker on the durable queue. trl_job.py says what is replaced."""

import collections
import contextlib
import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys

import pytest
from trl.trainer.async_grpo_trainer import RolloutSample

import rollstore
from rollstore_contrib.frameworks._trl_queue import RolloutQueue
from tests.contrib.frameworks import trl_job
from tests.support import manual


def script_in(folder, replace=None):
    (script := folder / "train.py").write_text(
        manual.block("frameworks.md", "py", "AsyncGRPOTrainer", replace=replace)
    )
    return str(script)


def run_job(folder, name, killed_at):
    """Gives the samples of each step, as (prompt, name, staleness)."""
    log, output = folder / f"{name}.jsonl", folder / f"{name}.txt"
    command = [sys.executable, trl_job.__file__, script_in(folder), folder / "run", log, str(killed_at)]
    with (
        output.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, process_group=0) as job,
    ):
        try:
            assert job.wait(240) == (-signal.SIGKILL if killed_at else 0), output.read_text()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)  # TRL's worker outlives a trainer that is killed
    steps = collections.defaultdict(list)
    for step, version, samples in map(json.loads, log.read_text().splitlines()):
        steps[step] += [(prompt, name, version - made_by) for prompt, name, made_by in samples]
    return dict(steps)


def test_a_killed_trainer_repeats_its_steps_on_the_same_rollouts_and_trains_on_each_prompt_once(tmp_path):
    first = run_job(tmp_path, "first", killed_at=7)
    version = json.loads((tmp_path / "run/checkpoint-4/rollout_state.json").read_text())["model_version"]
    with rollstore.open(tmp_path / "run/rollouts.db", name="trl") as buffer:
        stored = [record for batch in buffer.scan(99) for record in batch.records() if "input_ids" in record]
    kept = {each["input_ids"][1] for each in stored if each["model_version"] <= version}
    discarded = {
        each["input_ids"][1]: each["input_ids"][0] for each in stored if each["model_version"] > version
    }
    assert kept and discarded

    second = run_job(tmp_path, "second", killed_at=0)
    assert min(second) == 5 and all(second[step] == first[step] for step in (5, 6, 7))
    prompts, names, _ = zip(*(sample for step in (first | second).values() for sample in step), strict=True)
    assert len(set(names)) == len(names)
    assert kept <= set(names) and not discarded.keys() & set(names)
    *whole, _ = collections.Counter(prompts).values()  # the last step may end inside a group
    assert set(whole) == {trl_job.GENERATIONS}
    done = {*prompts, *trl_job.DROPPED}
    assert done >= {*range(20), *discarded.values()} and len(done) in (trl_job.PROMPTS, trl_job.PROMPTS + 1)
    with rollstore.open(tmp_path / "run/rollouts.db", name="trl") as buffer:
        assert len(buffer.stats()["marks"]) == 2


def test_what_was_read_ahead_is_no_staler_after_resuming(open_sqlite):
    buffer = open_sqlite()
    fields = {field.name: 0 for field in dataclasses.fields(RolloutSample) if field.name != "group_id"}
    buffer.write([fields | {"prompt_number": 0, "model_version": 1}] * 2)
    before, after = RolloutQueue(buffer, version=lambda: 4), RolloutQueue(buffer, version=lambda: 5)
    assert 4 - before.get().model_version == 3
    buffer.rewind()
    after.read_at = before.read_at
    assert [5 - after.get().model_version for _ in range(2)] == [3, 4]
    with pytest.raises(queue.Empty):
        after.get(timeout=0)


def test_a_buffer_that_the_worker_cannot_open_is_refused(tmp_path):
    script = script_in(tmp_path, {"args=config": "args=config, buffer='queue://'"})
    with pytest.raises(rollstore.ConfigError, match="another process"):
        trl_job.run_script(script, tmp_path)

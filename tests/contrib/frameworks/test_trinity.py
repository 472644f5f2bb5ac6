"""Trinity-RFT 0.6.0's plugin loader, experience pipeline, sample strategies and saved state, on real Ray."""

import asyncio
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import ray
import torch
import trinity
from trinity.algorithm import SAMPLE_STRATEGY
from trinity.buffer.pipelines.experience_pipeline import ExperiencePipeline
from trinity.common.config import load_config
from trinity.common.constants import PLUGIN_DIRS_ENV_VAR
from trinity.common.experience import EID, CustomField, Experience
from trinity.manager.state_manager import StateManager

import rollstore
from rollstore_contrib.frameworks.trinity import Reader, Writer, install
from tests.contrib.frameworks.same import assert_same
from tests.support import manual

PLUGIN = manual.block("frameworks.md", "py", "frameworks.trinity")
REST_OF_THE_CONFIG = """\
      batch_size: 2  # Trinity fills this in from train_batch_size
      max_read_timeout: 20
data_processor:
  experience_pipeline:
    save_input: false
"""


@pytest.fixture
def config(tmp_path):
    own = {"/data/run": tmp_path, "name: experiences": f"name: run-{uuid.uuid4().hex}"}
    text = manual.block("frameworks.md", "yaml", "experience_buffer", replace=own)
    (file := tmp_path / "config.yaml").write_text(text + REST_OF_THE_CONFIG)
    return load_config(file)


@pytest.fixture
def storage(config):
    storage = config.buffer.trainer_input.experience_buffer.to_storage_config()
    storage.wrap_in_ray = False
    return storage


def experiences(numbers, version):
    return [Experience(tokens=[0, n], reward=float(n), info={"model_version": version}) for n in numbers]


async def rewards(reader, **arguments):
    return [each.reward for each in await reader.read(**arguments)]


def test_a_trainer_that_resumes_gets_the_same_batches_and_none_of_its_discarded_weights(
    cluster, config, tmp_path
):
    @ray.remote(num_cpus=0)
    class Explorer:
        async def start(self, config):
            self.pipeline = ExperiencePipeline(config)  # loads the plugins, and chooses the writer
            self.pipeline.operators = []  # in place of `prepare`, which imports vLLM
            await self.pipeline.output.acquire()

        async def process(self, data):
            await self.pipeline.process(data)

        async def close(self):
            await self.pipeline.close()

    (plugins := tmp_path / "plugins").mkdir()
    (plugins / "use_rollstore.py").write_text(PLUGIN)
    explorer = Explorer.options(runtime_env={"env_vars": {PLUGIN_DIRS_ENV_VAR: str(plugins)}}).remote()
    try:
        ray.get(explorer.start.remote(config))
    finally:  # Trinity keeps a copy of each plugin that it loads
        Path(trinity.__file__).with_name("plugins").joinpath("use_rollstore.py").unlink(missing_ok=True)
    install()
    state = StateManager(str(tmp_path), trainer_name="trainer")

    def new_trainer():
        strategy = SAMPLE_STRATEGY.get("staleness_control")(buffer_config=config.buffer, max_staleness=1)
        strategy.load_state_dict(state.load_trainer().get("sample_strategy_state", {}))
        return strategy

    async def step(strategy, number):
        return [each.reward for each in (await strategy.sample(number))[0]]

    async def explore(numbers, version):
        await explorer.process.remote(Experience.serialize_many(experiences(numbers, version)))

    async def run():
        await explore(range(5), version=0)
        assert await step(new_trainer(), 1) == [0, 1]  # and it dies before its first checkpoint
        trainer = new_trainer()
        assert await step(trainer, 1) == [0, 1]
        state.save_trainer(1, trainer.state_dict())
        await explore([5, 6], version=1)
        later = [await step(trainer, number) for number in (2, 3)]
        assert later == [[2, 3], [5, 6]]  # 4 has gone stale
        await explore([7, 8], version=3)
        trainer = new_trainer()
        assert [await step(trainer, number) for number in (2, 3)] == later
        await explore([9, 10, 11], version=2)
        await explorer.close.remote()
        assert await step(trainer, 4) == [9, 10]
        with pytest.raises(StopAsyncIteration):
            await step(trainer, 4)

    asyncio.run(run())
    with rollstore.open(name=config.buffer.trainer_input.experience_buffer.name, wrap_in_ray=True) as buffer:
        assert buffer.set_aside()["reward"].tolist() == [7, 8]
        assert buffer.take(1)["reward"].tolist() == [11]
        rollstore.shutdown(buffer)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_length": 2, "advantages": [1.0], "teacher_logprobs": torch.ones(1, dtype=torch.bfloat16)},
        {"action_mask": [True, False], "messages": [{"role": "user", "content": "hi"}], "tools": []},
        {"chosen": [4], "rejected": [5, 6]},
        {"multi_modal_inputs": {"pixel_values": torch.ones(2, 2)}, "info": {"pair": (1, torch.ones(1))}},
        {"custom_fields": [CustomField("is_expert", "expert_mask", torch.bool)]},
    ],
    ids=["single_turn", "multi_turn", "dpo", "images", "custom_fields"],
)
def test_each_kind_of_experience_comes_back_as_it_was_written(storage, fields):
    written = Experience(eid=EID(batch=1, task="t", run=2), tokens=[1, 2, 3], **fields)
    asyncio.run(Writer(storage).write([written]))
    (read,) = asyncio.run(Reader(storage).read(1))
    assert type(read) is Experience
    assert_same(vars(read), vars(written))


def test_only_the_old_experiences_of_a_write_go_stale(storage):
    asyncio.run(Writer(storage).write(experiences([0], 1) + experiences([1, 2], 2)))
    assert asyncio.run(rewards(Reader(storage), min_model_version=2.0)) == [1, 2]


def test_capacity_counts_writes_and_a_timeout_takes_nothing(storage):
    storage.capacity, storage.max_read_timeout = 1, 0.2

    async def run():
        writer, reader = Writer(storage), Reader(storage)
        await writer.write(experiences(range(3), 0))
        second = asyncio.create_task(writer.write(experiences([3], 0)))
        with pytest.raises(TimeoutError):
            await reader.read(4)
        assert not second.done()
        assert await rewards(reader, batch_size=3) == [0, 1, 2]
        await second

    asyncio.run(run())


def test_two_marks_are_kept_and_what_another_run_made_is_not_discarded(storage, caplog):
    async def run():
        await Writer(storage).write(experiences(range(10), version=500))
        reader, states = Reader(storage), []
        for _ in range(4):
            await reader.read()
            states.append(reader.state_dict())
        reader.load_state_dict(states[2])
        assert await rewards(reader) == [6, 7]
        reader.load_state_dict(states[1])
        assert "no mark" in caplog.text
        assert await rewards(reader) == [8, 9]

    asyncio.run(run())


def test_the_reader_waits_for_an_explorer_that_was_killed_to_come_back(storage):
    settings = {"path": storage.path, "name": storage.name, "lease_seconds": 0.2}
    explorer = f"import os, rollstore; buffer = rollstore.open({settings}); buffer.acquire(); os._exit(0)"
    subprocess.run([sys.executable, "-c", explorer], check=True)

    async def run():
        writer = Writer(storage)
        await writer.write(experiences([0], 0))
        reading = asyncio.create_task(rewards(Reader(storage)))
        with rollstore.open(settings) as buffer:
            while buffer.stats()["stream"] != "lost":
                await asyncio.sleep(0.05)
        await asyncio.sleep(0.2)
        await writer.acquire()
        await writer.write(experiences([1], 0))
        assert await reading == [0, 1]

    asyncio.run(run())


def test_a_priority_queue_is_refused(storage):
    storage.replay_buffer.enable = True
    with pytest.raises(rollstore.ConfigError, match="replay_buffer"):
        Reader(storage)
